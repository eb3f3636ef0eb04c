"""Measures how good answers are. The *top probability* is that of an answer's likeliest option, or of a whole set."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy
from numpy.typing import NDArray
from scipy.stats import binomtest

from sayso.core.answers import chosen, top_probability
from sayso.data.run import AnswerRecord, RowRecord, Run
from sayso.data.tables.cells import Label, members

BINS = 10
# As in scikit-learn, so that a probability of 0 has a finite loss.
EPSILON = float(numpy.finfo(float).eps)

Column = NDArray[numpy.float64]
Indices = NDArray[numpy.intp]
Mask = NDArray[numpy.bool]


def answers_of(outcomes: Iterable[RowRecord], part: str = "all") -> list[AnswerRecord]:
    return [answer for outcome in outcomes if part in ("all", outcome.part) for answer in outcome.answers]


def unseen_part(run: Run) -> str:
    """Returns the part that no served fit can have learned from. For a route, only the answers show its fits."""
    has_fits = run.header.target.has_fits or any(answer.fit for answer in answers_of(run.outcomes))
    return "test" if has_fits else "all"


def likeliest(answer: AnswerRecord) -> Label | None:
    """Returns what was answered, in the form of a label. It is None if the row failed."""
    if not (p := answer.probabilities):
        return None
    return tuple(sorted(chosen(p))) if answer.type == "set" else max(p, key=p.__getitem__)


def top_of(answer: AnswerRecord) -> float:
    """The row must not have failed."""
    return top_probability(answer.type, list((answer.probabilities or {}).values()))


@dataclass(frozen=True, slots=True)
class Graded:
    """A column for each measure of the answers that have both a label and probabilities."""

    top: Column
    right: Column
    log_loss: Column
    brier: Column
    # This is `x_act`, or NaN for an answer without it.
    acts: Column
    # For a set: the options that it rightly has, and those that it wrongly has or lacks. Other answers have 0.
    hits: Column
    mistakes: Column

    @classmethod
    def of(cls, answers: Iterable[AnswerRecord]) -> Self:
        graded = (answer for answer in answers if answer.label is not None and answer.probabilities)
        parts = []
        for (kind, width), group in itertools.groupby(graded, lambda a: (a.type, len(a.probabilities or ()))):
            rows = [(answer.probabilities or {}, answer) for answer in group]
            given = numpy.array([list(p.values()) for p, _ in rows])
            acts = numpy.array([answer.act for _, answer in rows], dtype=float)
            if kind == "set":
                wanted = numpy.array([[option in (answer.label or ()) for option in p] for p, answer in rows])
                parts.append(grade_sets(given, wanted, acts))
            else:
                labels = numpy.array([list(p).index(str(answer.label)) for p, answer in rows])
                parts.append(grade(given, labels, acts, width == 2))
        return cls.joined(parts)

    @classmethod
    def joined(cls, parts: Sequence[Column]) -> Self:
        """Each part is from `grade` or `grade_sets`."""
        return cls(*numpy.concatenate([numpy.empty((7, 0)), *parts], axis=1))


def grade(p: Column, labels: Indices, acts: Column, is_binary: bool | Mask) -> Column:
    """Returns the columns of `Graded`, for rows of probabilities and the position of each row's label among them."""
    given = p[numpy.arange(len(p)), labels]
    squares = (p**2).sum(axis=1) - given**2 + (1 - given) ** 2
    # With two options, the usual Brier score counts only one of them.
    brier = numpy.where(is_binary, squares / 2, squares)
    loss = -numpy.log(given.clip(EPSILON, 1 - EPSILON))
    return numpy.array([p.max(axis=1), p.argmax(axis=1) == labels, loss, brier, acts, *numpy.zeros((2, len(p)))], float)


def grade_sets(p: Column, wanted: Mask, acts: Column) -> Column:
    """A set is right only if each of its options is. Its log loss and Brier score are the sums of theirs."""
    given, is_wrong = numpy.where(wanted, p, 1 - p), (p > 0.5) != wanted
    top, loss = numpy.maximum(p, 1 - p).prod(axis=1), -numpy.log(given.clip(EPSILON, 1 - EPSILON))
    loss, brier, hits, mistakes = (each.sum(axis=1) for each in (loss, (1 - given) ** 2, wanted & ~is_wrong, is_wrong))
    return numpy.array([top, mistakes == 0, loss, brier, acts, hits, mistakes], float)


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
    # For sets, whose accuracy is that of the whole: F1 over every option of every row.
    micro_f1: float | None = None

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

    @property
    def f1(self) -> float:
        return 2 / (1 / self.precision + 1 / self.recall) if self.precision and self.recall else 0.0


def score(answers: Sequence[AnswerRecord]) -> Scores:
    """If some of the answers have labels, only those count."""
    answers = [answer for answer in answers if answer.label is not None] or answers
    failed = sum(answer.probabilities is None for answer in answers)
    return of_graded(Graded.of(answers), len(answers), failed)


def of_graded(graded: Graded, count: int, failed: int) -> Scores:
    if not len(graded.top):
        return Scores(count, failed)
    acting, hits, mistakes = graded.acts == 1, graded.hits.sum(), graded.mistakes.sum()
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
        float(2 * hits / (2 * hits + mistakes)) if hits or mistakes else None,
    )


def by_option(answers: Sequence[AnswerRecord]) -> list[OptionScores]:
    """The answers are to one question. A row that failed lowers its label's recall."""
    pairs = [[() if each is None else members(each) for each in (a.label, likeliest(a))] for a in answers]
    return of_options(next((answer.probabilities for answer in answers if answer.probabilities), ()), pairs)


def of_options(options: Iterable[str], pairs: Sequence[Sequence[Collection[str]]]) -> list[OptionScores]:
    """Each pair has the options of a row's label, and those of its answer."""
    labelled, answered = (Counter(option for pair in pairs for option in pair[side]) for side in (0, 1))
    right = Counter(option for label, given in pairs for option in label if option in given)
    return [
        OptionScores(
            option,
            labelled[option],
            right[option] / answered[option] if answered[option] else None,
            right[option] / labelled[option] if labelled[option] else None,
        )
        for option in options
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
    return answer.probabilities is not None and answer.label not in (None, likeliest(answer))


def wrong_answers(outcomes: Iterable[RowRecord]) -> list[tuple[RowRecord, AnswerRecord]]:
    """Returns each wrong answer with its row, and one of a state's copies. The highest top probability comes first."""
    wrong = {
        (row.state_sha256 or row.index, answer.question, answer.question_sha256, answer.label): (row, answer)
        for row in outcomes
        for answer in row.answers
        if _is_wrong(answer)
    }
    return sorted(wrong.values(), key=lambda pair: -top_of(pair[1]))


def commonest_confusions(answers: Iterable[AnswerRecord], most: int) -> list[dict[str, Any]]:
    """Counts the wrong answers by their question, its wording, the label and the answer."""
    fields = ("question", "question_sha256", "label", "answer")
    counts = Counter((a.question, a.question_sha256, a.label, likeliest(a)) for a in answers if _is_wrong(a))
    return [dict(zip(fields, key, strict=True), rows=count) for key, count in counts.most_common(most)]
