"""Measures how good answers are. The *top probability* is that of an answer's likeliest option."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy
from numpy.typing import NDArray
from scipy.stats import binomtest

from sayso.tools.evaluation.run import Answer, Outcome

BINS = 10
# As in scikit-learn, so that a probability of 0 has a finite loss.
EPSILON = float(numpy.finfo(float).eps)

Column = NDArray[numpy.float64]


def answers_of(outcomes: Iterable[Outcome], part: str = "all") -> list[Answer]:
    return [answer for outcome in outcomes if part in ("all", outcome.part) for answer in outcome.answers]


def likeliest(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


@dataclass(frozen=True, slots=True)
class Graded:
    """A column for each measure of the answers that have both a label and probabilities."""

    top: Column
    right: Column
    log_loss: Column
    brier: Column

    @classmethod
    def of(cls, answers: Iterable[Answer]) -> Self:
        rows = []
        for answer in answers:
            if answer.label is not None and (p := answer.probabilities):
                squares = sum((value - (option == answer.label)) ** 2 for option, value in p.items())
                loss = -numpy.log(numpy.clip(p[answer.label], EPSILON, 1 - EPSILON))
                # With two options, the usual Brier score counts only one of them.
                brier = squares / 2 if len(p) == 2 else squares
                rows.append((max(p.values()), likeliest(p) == answer.label, loss, brier))
        return cls(*numpy.array(rows, dtype=float).reshape(-1, 4).T)


@dataclass(frozen=True, slots=True)
class Bin:
    top: float
    accuracy: float
    rows: int


@dataclass(frozen=True, slots=True)
class Scores:
    rows: int
    failed: int
    # A row that failed counts as wrong, and as not covered. The other measures are over the rest.
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    log_loss: float | None = None
    brier_score: float | None = None
    calibration_error: float | None = None
    coverage: float | None = None
    threshold: float | None = None


def score(answers: Sequence[Answer], precision: float) -> Scores:
    graded, count = Graded.of(answers), len(answers)
    failed = sum(answer.probabilities is None for answer in answers)
    if not len(graded.top):
        return Scores(count, failed)
    thresholds, covered, accuracies = coverage_curve(graded)
    enough = numpy.flatnonzero(accuracies >= precision)
    return Scores(
        count,
        failed,
        float(graded.right.sum() / count),
        wilson(int(graded.right.sum()), count),
        float(graded.log_loss.mean()),
        float(graded.brier.mean()),
        calibration_error(graded.top, graded.right),
        float(covered[enough[-1]] / count) if len(enough) else 0.0,
        float(thresholds[enough[-1]]) if len(enough) else None,
    )


def wilson(right: int, count: int) -> tuple[float, float]:
    low, high = binomtest(right, count).proportion_ci(method="wilson")
    return float(low), float(high)


def _bins(top: Column) -> NDArray[numpy.intp]:
    return numpy.searchsorted(numpy.linspace(0, 1, BINS + 1)[1:-1], top)


def calibration_error(top: Column, right: Column) -> float:
    """Returns the mean gap between top probability and accuracy over the bins, weighted by their rows."""
    return float(numpy.abs(numpy.bincount(_bins(top), top - right)).sum() / len(top))


def reliability(graded: Graded) -> list[Bin]:
    bins = _bins(graded.top)
    masks = (bins == at for at in numpy.unique(bins))
    return [Bin(float(graded.top[m].mean()), float(graded.right[m].mean()), int(m.sum())) for m in masks]


def coverage_curve(graded: Graded) -> tuple[Column, Column, Column]:
    """Returns the distinct top probabilities, highest first, with the rows that reach each and their accuracy."""
    negated, group = numpy.unique(-graded.top, return_inverse=True)
    covered = numpy.bincount(group).cumsum().astype(float)
    return -negated, covered, numpy.bincount(group, graded.right).cumsum() / covered


def confusions(answers: Iterable[Answer]) -> Counter[tuple[str, str]]:
    """Counts the wrong answers by (label, answer)."""
    pairs = ((a.label, likeliest(a.probabilities)) for a in answers if a.label is not None and a.probabilities)
    return Counter((label, given) for label, given in pairs if label != given)
