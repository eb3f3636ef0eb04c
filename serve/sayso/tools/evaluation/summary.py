"""A run's scores, as JSON and as the cells of a table."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from sayso.tools.evaluation import scores
from sayso.tools.evaluation.run import Run
from sayso.tools.evaluation.scores import Scores

_COMMONEST = 10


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

    @classmethod
    def of(cls, run: Run, precision: float) -> Self:
        parts = {part: scores.answers_of(run.outcomes, part) for part in ("all", "fit", "test")}
        wrong = scores.confusions(parts["all"]).most_common(_COMMONEST)
        reasons = Counter(outcome.error for outcome in run.outcomes if outcome.error).most_common(_COMMONEST)
        return cls(
            run.header.target.model,
            run.header.suite_sha256,
            precision,
            {part: scores.score(answers, precision) for part, answers in parts.items() if answers},
            [{"label": label, "answer": answer, "rows": count} for (label, answer), count in wrong],
            [{"reason": reason, "rows": count} for reason, count in reasons],
            sum(answer.estimated for answer in parts["all"]),
        )


def table(columns: Mapping[str, Scores], precision: float) -> list[list[str]]:
    """Returns a heading row, and a row for each measure that any column has."""
    names = {
        "rows": ("rows", "{:,}"),
        "failed": ("failed", "{:,}"),
        "accuracy": ("accuracy", "{:.1%}"),
        "accuracy_interval": ("95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
        "log_loss": ("log loss", "{:.3f}"),
        "brier_score": ("Brier score", "{:.3f}"),
        "calibration_error": ("calibration error", "{:.3f}"),
        "coverage": (f"coverage at {100 * precision:g}% precision", "{:.1%}"),
        "threshold": ("its threshold", "{}"),
    }
    rows = [["", *columns]]
    for field, (name, form) in names.items():
        values = [getattr(column, field) for column in columns.values()]
        if field == "threshold":
            # It is rounded down, so that a copied threshold covers the same rows.
            values = [value and math.floor(value * 1e6) / 1e6 for value in values]
        if any(value is not None for value in values):
            rows.append([name, *("-" if value is None else form.format(value) for value in values)])
    return rows
