"""A run's scores, as JSON and as the cells of a table."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from sayso.data.run import AnswerRecord, Run
from sayso.fitting import scores
from sayso.fitting.scores import Graded, OptionScores, Scores
from sayso.fitting.thresholds import Promise

_COMMONEST = 10
# Logged requests may ask thousands of different questions.
_MOST_QUESTIONS = 256


@dataclass(frozen=True, slots=True)
class QuestionSummary:
    """One question's scores, on the rows that no served fit can have been fitted on."""

    question: str
    question_sha256: str
    part: str
    scores: Scores
    options: list[OptionScores]
    # The top probability from which the summary's promise holds, and the share of the answers that reach it.
    safe_threshold: float | None
    safe_coverage: float
    no_threshold_because: str | None
    # That of the fit which answered, if it has one. It has the fields top, max_error and risk.
    served_threshold: dict[str, float] | None

    @classmethod
    def of(cls, run: Run, answers: Sequence[AnswerRecord], part: str, promise: Promise) -> Self:
        graded = Graded.of(answers)
        cut = promise.choose(graded.top, graded.right)
        top = cut.threshold.top if cut.threshold else None
        scored = scores.score(answers)
        names = {answer.fit for answer in answers}
        fits = [fit for fit in run.header.target.fits if fit["name"] in names]
        # Fits for different questions may have one name.
        own = [fit for fit in fits if fit.get("question_sha256") == answers[0].question_sha256]
        served = next((fit.get("threshold") for fit in own or fits), None)
        options = scores.by_option(answers)
        name, digest = answers[0].question, answers[0].question_sha256
        return cls(name, digest, part, scored, options, top, cut.share, cut.reason, served)

    def advice(self, promise: Promise) -> str:
        if served := self.served_threshold:
            found = f"{self.scores.wrong_when_acting:.1%}" if self.scores.acts_on else "none"
            return (
                f"{self.question}: its fit sets x_act from a top probability of {rounded_up(served['top'])}, and "
                f"promises {Promise(served['max_error'], served['risk'])}. Of those test rows, {found} were wrong."
            )
        if self.safe_threshold is None:
            return f"{self.question}: no threshold can promise {promise}. {self.no_threshold_because}."
        return (
            f"{self.question}: from a top probability of {rounded_up(self.safe_threshold)}, answers are {promise}. "
            f"That is {self.safe_coverage:.1%} of {'all' if self.part == 'all' else 'the test'} rows."
        )


@dataclass(frozen=True, slots=True)
class Summary:
    model: str
    suite_sha256: str
    precision: float
    # The keys are "all", "fit" and "test". A part without rows is left out.
    parts: dict[str, Scores]
    confusions: list[dict[str, Any]]
    failures: list[dict[str, Any]]
    estimated: int
    promise: Promise
    # The commonest questions that have labels.
    questions: list[QuestionSummary]

    @classmethod
    def of(cls, run: Run, precision: float, promise: Promise) -> Self:
        parts = {part: scores.answers_of(run.outcomes, part) for part in ("all", "fit", "test")}
        reasons = Counter(outcome.error for outcome in run.outcomes if outcome.error).most_common(_COMMONEST)
        unseen = scores.unseen_part(run)
        groups: dict[tuple[str, str], list[AnswerRecord]] = {}
        for answer in (answer for answer in parts[unseen] if answer.label is not None):
            groups.setdefault((answer.question, answer.question_sha256), []).append(answer)
        commonest = sorted(groups.values(), key=lambda answers: -len(answers))[:_MOST_QUESTIONS]
        return cls(
            run.header.target.model,
            run.header.suite_sha256,
            precision,
            {part: scores.score(answers) for part, answers in parts.items() if answers},
            scores.commonest_confusions(parts[unseen], _COMMONEST),
            [{"reason": reason, "rows": count} for reason, count in reasons],
            sum(answer.estimated for answer in parts["all"]),
            promise,
            [QuestionSummary.of(run, answers, unseen, promise) for answers in commonest],
        )


def rounded_up(threshold: float) -> float:
    """A copied threshold must accept no row that the exact one refers."""
    return math.ceil(threshold * 1e6) / 1e6


def table(columns: Mapping[str, Scores]) -> list[list[str]]:
    """Returns a heading row, and a row for each measure that any column has."""
    names = {
        "rows": ("rows", "{:,}"),
        "failed": ("failed", "{:,}"),
        "accuracy": ("accuracy", "{:.1%}"),
        "accuracy_interval": ("95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
        "log_loss": ("log loss", "{:.3f}"),
        "brier_score": ("Brier score", "{:.3f}"),
        "calibration_error": ("calibration error", "{:.3f}"),
        "acts_on": ("acts on", "{:.1%}"),
        "wrong_when_acting": ("wrong among those", "{:.1%}"),
    }
    rows = [["", *columns]]
    for field, (name, form) in names.items():
        values = [getattr(column, field) for column in columns.values()]
        if any(value is not None for value in values):
            rows.append([name, *("-" if value is None else form.format(value) for value in values)])
    return rows


def by_question(questions: Sequence[QuestionSummary]) -> list[list[str]]:
    """Returns the same table with a row for each question."""
    turned = zip(*table({str(at): each.scores for at, each in enumerate(questions)}), strict=True)
    names = ["question", *(each.question for each in questions)]
    return [[name, *cells[1:]] for name, cells in zip(names, turned, strict=True)]
