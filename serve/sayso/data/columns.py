"""A decided row, as the cells that CSV, Parquet and frames share, or as a line of JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from sayso.core import documents
from sayso.core.answers import Decision
from sayso.core.decision import Question, as_text
from sayso.data.jobs import origins, probabilities
from sayso.data.tables.writers import Types, finite
from sayso.errors import DataError

_HASH_DIGITS = 16
_LINE_KEYS = ("answers", "error", "x_estimated_options", "x_origin")


@dataclass(frozen=True, slots=True)
class Decided:
    """A row, with its decision or its error."""

    # Rows count from 1.
    number: int
    # The cells that are passed through from the input.
    kept: dict[str, Any]
    decision: Decision | None = None
    error: str | None = None


@dataclass(frozen=True)
class Columns:
    questions: Sequence[Question]
    # The columns that are passed through.
    kept: Types
    with_act: bool = False
    with_model: bool = False

    @cached_property
    def own(self) -> list[tuple[str, str]]:
        """The name and the type of each column that is added."""
        own = []
        for q in self.questions:
            own.append((q.name, "int64" if q.kind == "score" else "string"))
            own += [(f"{q.name}.level", "string")] if q.kind == "score" else []
            own += [(f"{q.name}.act", "bool"), (f"{q.name}.refer", "string")] if self.with_act else []
            own += [(f"{q.name}.model", "string")] if self.with_model else []
            own += [(f"{q.name}.probability", "double"), *((f"{q.name}[{o}]", "double") for o in q.options)]
        return [*own, ("x_origin", "string"), ("estimated", "string"), ("error", "string")]

    def types(self, *, as_lines: bool = False) -> dict[str, str]:
        """Puts the kept columns first, or else the row's number. Raises if a name would stand twice."""
        own = [(key, "string") for key in _LINE_KEYS] if as_lines else self.own
        every = [*(self.kept or {"row": "int64"}).items(), *own]
        [(name, count)] = Counter(name for name, _ in every).most_common(1)
        if count > 1:
            raise DataError(f"The output would have two columns named {name!r}. Rename the question or the column.")
        return dict(every)

    def cells(self, decided: Decided) -> list[Any]:
        """An `act` is never empty, because a filter on it and one on its opposite would then both lose the row."""
        cells = list(decided.kept.values()) or [decided.number]
        if not (decision := decided.decision):
            return [*cells, *(False if kind == "bool" else None for _, kind in self.own[:-1]), decided.error]
        for question in self.questions:
            p = probabilities(answer := decision.answers[question.name])
            best = max(p, key=p.__getitem__)
            cells += [int(best), as_text(question.options[best] or "")] if question.kind == "score" else [best]
            cells += [bool(answer.x_act), answer.x_refer] if self.with_act else []
            cells += [answer.x_model or decision.model] if self.with_model else []
            cells += [p[best], *p.values()]
        return [*cells, _origin_text(decision), decision.estimated_options or None, None]

    def line(self, decided: Decided) -> bytes:
        fields = finite(decided.kept) if decided.kept else {"row": decided.number}
        if not (decision := decided.decision):
            return documents.line(fields | {"error": decided.error})
        answers = decision.answers
        if self.with_model:
            answers = {
                name: a.model_copy(update={"x_model": a.x_model or decision.model}) for name, a in answers.items()
            }
        own = {"answers": answers, "x_estimated_options": decision.estimated_options, "x_origin": decision.origin}
        # pydantic writes numbers several times faster than json does, but refuses a kept cell's lone surrogate.
        written = to_json({name: value for name, value in own.items() if value})
        return b"%b, %b\n" % (documents.line(fields).removesuffix(b"}\n"), written.removeprefix(b"{"))


def _origin_text(decision: Decision) -> str:
    """Returns each model's name, and the first digits of its hash and of its fits'."""
    return ", ".join(
        " ".join([each.model, *(h[:_HASH_DIGITS] for h in (each.model_sha256, each.calibration_sha256) if h)])
        for each in origins(decision)
    )
