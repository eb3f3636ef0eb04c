"""A row's decision or error, as the cells that CSV, Parquet and frames share, or as a line of JSON."""

from collections import Counter
from typing import Any

from pydantic_core import to_json

from sayso.core import documents
from sayso.core.answers import Decision, SetAnswer, top_probability
from sayso.core.decision import as_text
from sayso.core.questions import parse_questions
from sayso.data.jobs import PinnedDecider, origins, probabilities
from sayso.data.tables.writers import Types, finite
from sayso.errors import DataError

_HASH_DIGITS = 16
_ANSWER_TYPES = {"score": "int64", "set": "strings"}
_LINE_KEYS = ("answers", "error", "x_estimated_options", "x_origin")


class Columns:
    """The columns of the output. Those that are `kept` are passed through from the input."""

    def __init__(self, questions: dict[str, Any], kept: Types, pinned: PinnedDecider | None = None) -> None:
        self.questions, self.kept = parse_questions(questions), kept
        self.with_model = bool(pinned and not pinned.origin)
        # Nothing says beforehand whether a route's models have thresholds, so its answers always get room for them.
        self.with_act = self.with_model or bool(pinned and any(fit.get("threshold") for fit in pinned.identity.fits))
        # The name and the type of each column that is added.
        self.own: list[tuple[str, str]] = []
        for q in self.questions:
            self.own.append((q.name, _ANSWER_TYPES.get(q.kind, "string")))
            self.own += [(f"{q.name}.level", "string")] if q.kind == "score" else []
            self.own += [(f"{q.name}.act", "bool"), (f"{q.name}.refer", "string")] if self.with_act else []
            self.own += [(f"{q.name}.model", "string")] if self.with_model else []
            self.own += [(f"{q.name}.probability", "double"), *((f"{q.name}[{o}]", "double") for o in q.options)]
        self.own += [("x_origin", "string"), ("estimated", "string"), ("error", "string")]

    def types(self, *, as_lines: bool = False) -> dict[str, str]:
        """Puts the kept columns first, or else the row's number. Raises if a name would stand twice."""
        own = [(key, "string") for key in _LINE_KEYS] if as_lines else self.own
        every = [*(self.kept or {"row": "int64"}).items(), *own]
        [(name, count)] = Counter(name for name, _ in every).most_common(1)
        if count > 1:
            raise DataError(f"The output would have two columns named {name!r}. Rename the question or the column.")
        return dict(every)

    def cells(self, kept: dict[str, Any], decision: Decision | str) -> list[Any]:
        """An `act` is never empty, because a filter on it and one on its opposite would then both lose the row."""
        cells = list(kept.values())
        if isinstance(decision, str):
            return [*cells, *(False if kind == "bool" else None for _, kind in self.own[:-1]), decision]
        for question in self.questions:
            p = probabilities(answer := decision.answers[question.name])
            best = max(p, key=p.__getitem__)
            if question.kind == "score":
                cells += [int(best), as_text(question.options[best] or "")]
            else:
                cells.append(answer.set if isinstance(answer, SetAnswer) else best)
            cells += [bool(answer.x_act), answer.x_refer] if self.with_act else []
            cells += [answer.x_model or decision.model] if self.with_model else []
            cells += [top_probability(question.kind, list(p.values())), *p.values()]
        return [*cells, _origin_text(decision), decision.estimated_options or None, None]

    def line(self, kept: dict[str, Any], decision: Decision | str) -> bytes:
        if isinstance(decision, str):
            return documents.line(finite(kept) | {"error": decision})
        answers = decision.answers
        if self.with_model:
            answers = {
                name: a.model_copy(update={"x_model": a.x_model or decision.model}) for name, a in answers.items()
            }
        own = {"answers": answers, "x_estimated_options": decision.estimated_options, "x_origin": decision.origin}
        # pydantic writes numbers several times faster than json does, but refuses a kept cell's lone surrogate.
        written = to_json({name: value for name, value in own.items() if value})
        return b"%b, %b\n" % (documents.line(finite(kept)).removesuffix(b"}\n"), written.removeprefix(b"{"))


def _origin_text(decision: Decision) -> str:
    """Returns each model's name, and the first digits of its hash and of its fits'."""
    return ", ".join(
        " ".join([each.model, *(h[:_HASH_DIGITS] for h in (each.model_sha256, each.calibration_sha256) if h)])
        for each in origins(decision)
    )
