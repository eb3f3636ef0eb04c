"""What the report quotes from a suite, because a run does not hold it."""

from dataclasses import dataclass, field
from typing import Self

from sayso.core.decision import Content, as_text
from sayso.data.run import Run
from sayso.data.suites.suite import Suite
from sayso.fitting import scores

MOST_WRONG_ROWS = 100
MOST_CHARACTERS = 500


@dataclass(frozen=True, slots=True)
class Excerpts:
    # By a row's index, the start of its state. Only the wrong rows that the report lists are here.
    texts: dict[int, str] = field(default_factory=dict)
    # By the hash of a score question, its levels.
    levels: dict[str, dict[str, Content | None]] = field(default_factory=dict)

    @classmethod
    def of(cls, suite: Suite, run: Run, *, texts: bool) -> Self:
        listed = {row.index for row, _ in scores.wrong_answers(run.outcomes)[:MOST_WRONG_ROWS]} if texts else set()
        found = cls()
        for case in suite.cases():
            if case.index in listed:
                found.texts[case.index] = shortened(case.request["state"])
            for question, digest in zip(case.questions, case.wordings, strict=True):
                if question.kind == "score" and question.name in case.labels:
                    found.levels[digest] = question.options
        return found


def shortened(content: Content) -> str:
    text = as_text(content)
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…"
