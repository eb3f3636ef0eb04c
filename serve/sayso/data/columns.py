"""The columns of a decided table, with one value in each cell. CSV, Parquet and frames share them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sayso.core.answers import Decision
from sayso.core.decision import Question, as_text
from sayso.data.jobs import origins, probabilities
from sayso.errors import DataError

_HASH_DIGITS = 16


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
    kept: Sequence[str]
    with_act: bool = False
    with_model: bool = False

    @cached_property
    def types(self) -> dict[str, str | None]:
        """Returns each column's type in Arrow. It is None for one that is passed through, and for the row's number."""
        own = []
        for q in self.questions:
            own.append((q.name, "int64" if q.kind == "score" else "string"))
            own += [(f"{q.name}.level", "string")] if q.kind == "score" else []
            own += [(f"{q.name}.act", "bool"), (f"{q.name}.refer", "string")] if self.with_act else []
            own += [(f"{q.name}.model", "string")] if self.with_model else []
            own += [(f"{q.name}.probability", "double"), *((f"{q.name}[{o}]", "double") for o in q.options)]
        own += [("x_origin", "string"), ("estimated", "string"), ("error", "string")]
        return dict.fromkeys(self.names([name for name, _ in own])) | dict(own)

    def names(self, own: Sequence[str]) -> list[str]:
        """Puts the kept columns first. If there are none, the first is the row's number."""
        names = [*(self.kept or ["row"]), *own]
        [(commonest, count)] = Counter(names).most_common(1)
        if count > 1:
            raise DataError(
                f"The output would have two columns named {commonest!r}. Rename the question or the column."
            )
        return names

    def cells(self, decided: Decided) -> list[Any]:
        """An `act` is never empty, because a filter on it and one on its opposite would then both lose the row."""
        cells = list(decided.kept.values()) or [decided.number]
        if not (decision := decided.decision):
            own = list(self.types.values())[len(cells) : -1]
            return [*cells, *(False if kind == "bool" else None for kind in own), decided.error]
        for question in self.questions:
            p = probabilities(answer := decision.answers[question.name])
            best = max(p, key=p.__getitem__)
            cells += [int(best), as_text(question.options[best] or "")] if question.kind == "score" else [best]
            cells += [bool(answer.x_act), answer.x_refer] if self.with_act else []
            cells += [answer.x_model or decision.model] if self.with_model else []
            cells += [p[best], *p.values()]
        return [*cells, _origin_text(decision), decision.estimated_options or None, None]


def _origin_text(decision: Decision) -> str:
    """Returns each model's name, and the first digits of its hash and of its fits'."""
    return ", ".join(
        " ".join([each.model, *(h[:_HASH_DIGITS] for h in (each.model_sha256, each.calibration_sha256) if h)])
        for each in origins(decision)
    )
