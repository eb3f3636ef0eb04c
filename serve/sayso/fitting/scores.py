"""Measures how good answers are. The *top probability* is that of an answer's likeliest option."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy
from numpy.typing import NDArray
from scipy.stats import binomtest

from sayso.data.run import AnswerRecord, RowRecord, Run

BINS = 10
# As in scikit-learn, so that a probability of 0 has a finite loss.
EPSILON = float(numpy.finfo(float).eps)

Column = NDArray[numpy.float64]
Indices = NDArray[numpy.intp]


def answers_of(outcomes: Iterable[RowRecord], part: str = "all") -> list[AnswerRecord]:
    return [answer for outcome in outcomes if part in ("all", outcome.part) for answer in outcome.answers]


def unseen_part(run: Run) -> str:
    """Returns the part that no served fit can have learned from. For a route, only the answers show its fits."""
    has_fits = run.header.target.has_fits or any(answer.fit for answer in answers_of(run.outcomes))
    return "test" if has_fits else "all"


def likeliest(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


@dataclass(frozen=True, slots=True)
class Graded:
    """A column for each measure of the answers that have both a label and probabilities."""

    top: Column
    right: Column
    log_loss: Column
    brier: Column
    # This is `x_act`, or NaN for an answer without it.
    acts: Column

    @classmethod
    def of(cls, answers: Iterable[AnswerRecord]) -> Self:
        graded = (answer for answer in answers if answer.label is not None and answer.probabilities)
        parts = []
        for width, group in itertools.groupby(graded, lambda answer: len(answer.probabilities or ())):
            rows = [(answer.probabilities or {}, answer) for answer in group]
            labels = numpy.array([list(p).index(answer.label or "") for p, answer in rows])
            acts = numpy.array([answer.act for _, answer in rows], dtype=float)
            parts.append(grade(numpy.array([list(p.values()) for p, _ in rows]), labels, acts, width == 2))
        return cls.joined(parts)

    @classmethod
    def joined(cls, parts: Sequence[Column]) -> Self:
        """Each part is from `grade`."""
        return cls(*numpy.concatenate([numpy.empty((5, 0)), *parts], axis=1))


def grade(p: Column, labels: Indices, acts: Column, is_binary: bool | NDArray[numpy.bool]) -> Column:
    """Returns the columns of `Graded`, for rows of probabilities and the position of each row's label among them."""
    given = p[numpy.arange(len(p)), labels]
    squares = (p**2).sum(axis=1) - given**2 + (1 - given) ** 2
    # With two options, the usual Brier score counts only one of them.
    brier = numpy.where(is_binary, squares / 2, squares)
    loss = -numpy.log(given.clip(EPSILON, 1 - EPSILON))
    return numpy.array([p.max(axis=1), p.argmax(axis=1) == labels, loss, brier, acts], dtype=float)


@dataclass(frozen=True, slots=True)
class Bin:
    top: float
    accuracy: float
    rows: int


@dataclass(frozen=True, slots=True)
class Scores:
    rows: int
    failed: int
    # A row that failed counts as wrong, and as not acted on. The other measures are over the rest.
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    log_loss: float | None = None
    brier_score: float | None = None
    calibration_error: float | None = None
    # If the answers have `x_act`: the share of the rows where it is true, and the share of those that are wrong.
    acts_on: float | None = None
    wrong_when_acting: float | None = None

    def is_worse_than(self, other: "Scores") -> bool:
        return (self.log_loss or 0) > (other.log_loss or 0)


@dataclass(frozen=True, slots=True)
class OptionScores:
    option: str
    # The rows that have it as their label.
    rows: int
    # Precision is None if no answer chose it, and recall if no row has it.
    precision: float | None
    recall: float | None


def score(answers: Sequence[AnswerRecord]) -> Scores:
    """If some of the answers have labels, only those count."""
    answers = [answer for answer in answers if answer.label is not None] or answers
    failed = sum(answer.probabilities is None for answer in answers)
    return of_graded(Graded.of(answers), len(answers), failed)


def of_graded(graded: Graded, count: int, failed: int) -> Scores:
    if not len(graded.top):
        return Scores(count, failed)
    acting = graded.acts == 1
    return Scores(
        count,
        failed,
        float(graded.right.sum() / count),
        wilson(int(graded.right.sum()), count),
        float(graded.log_loss.mean()),
        float(graded.brier.mean()),
        calibration_error(graded.top, graded.right),
        None if numpy.isnan(graded.acts).all() else float(acting.sum() / count),
        float(1 - graded.right[acting].mean()) if acting.any() else None,
    )


def by_option(answers: Sequence[AnswerRecord]) -> list[OptionScores]:
    """The answers are to one question. A row that failed lowers its label's recall."""
    pairs = [(answer.label, likeliest(answer.probabilities) if answer.probabilities else None) for answer in answers]
    labelled, chosen = map(Counter, zip(*pairs, strict=True))
    right = Counter(label for label, given in pairs if label == given)
    return [
        OptionScores(
            option,
            labelled[option],
            right[option] / chosen[option] if chosen[option] else None,
            right[option] / labelled[option] if labelled[option] else None,
        )
        for option in next((answer.probabilities for answer in answers if answer.probabilities), ())
    ]


def wilson(right: int, count: int) -> tuple[float, float]:
    low, high = binomtest(right, count).proportion_ci(method="wilson")
    return float(low), float(high)


def _bins(top: Column) -> Indices:
    return numpy.searchsorted(numpy.linspace(0, 1, BINS + 1)[1:-1], top)


def calibration_error(top: Column, right: Column) -> float:
    """Returns the mean gap between top probability and accuracy over the bins, weighted by their rows."""
    return float(numpy.abs(numpy.bincount(_bins(top), top - right)).sum() / len(top))


def reliability(graded: Graded) -> list[Bin]:
    bins = _bins(graded.top)
    masks = (bins == at for at in numpy.unique(bins))
    return [Bin(float(graded.top[m].mean()), float(graded.right[m].mean()), int(m.sum())) for m in masks]


def coverage_curve(graded: Graded) -> tuple[Column, Column]:
    """For each distinct top probability, highest first, returns how many rows reach it and their accuracy."""
    _, group = numpy.unique(-graded.top, return_inverse=True)
    covered = numpy.bincount(group).cumsum().astype(float)
    return covered, numpy.bincount(group, graded.right).cumsum() / covered


def _is_wrong(answer: AnswerRecord) -> bool:
    return answer.probabilities is not None and answer.label not in (None, likeliest(answer.probabilities))


def wrong_answers(outcomes: Iterable[RowRecord]) -> list[tuple[RowRecord, AnswerRecord]]:
    """Returns each wrong answer with its row, and one of a state's copies. The highest top probability comes first."""
    wrong = {
        (row.state_sha256 or row.index, answer.question, answer.question_sha256, answer.label): (row, answer)
        for row in outcomes
        for answer in row.answers
        if _is_wrong(answer)
    }
    return sorted(wrong.values(), key=lambda pair: -max((pair[1].probabilities or {}).values()))


def commonest_confusions(answers: Iterable[AnswerRecord], most: int) -> list[dict[str, Any]]:
    """Counts the wrong answers by their question, its wording, the label and the answer."""
    fields = ("question", "question_sha256", "label", "answer")
    counts = Counter(
        (a.question, a.question_sha256, a.label, likeliest(a.probabilities or {})) for a in answers if _is_wrong(a)
    )
    return [dict(zip(fields, key, strict=True), rows=count) for key, count in counts.most_common(most)]
