"""Labelled rows, with each state counted once, and the training sets that are made of them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.special import softmax

from sayso.data.run import FEWEST_ROWS
from sayso.data.suites.suite import Part
from sayso.errors import DataError
from sayso.fitting import scores
from sayso.fitting.scores import Column, Graded, Indices, Scores
from sayso.runtime.calibration.file import Fit, Matrix

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 100.0
FOLDS = 5
# It leaves logprobs as they are.
UNFITTED = Fit(type="choice", temperature=1, rows=0)
_ROWS_AT_ONCE = 1024
_COLUMNS = ("positions", "labels", "states", "may_be_held_out")

Mask = NDArray[numpy.bool]


class Example(NamedTuple):
    """One labelled row of a suite or a run."""

    # This is its row of the inputs.
    position: int
    part: Part
    # This is its position in the suite's sources.
    place: int
    state: str
    label: str
    # Where the examples are of several questions, it is the hash of this one's.
    question: str = ""
    # A teacher's probabilities, if that is where the label is from.
    shares: Mapping[str, float] | None = None


def without_copies(examples: Sequence[Example]) -> list[Example]:
    """Keeps a state's first row, and the fit part goes first.

    A fit that is tested on a copy has seen it, and ten copies that are right are no more proof than one. The row gets
    the label that comes last in the sources, so that feedback corrects a table.
    """
    latest = {(each.state, each.question): each.label for each in sorted(examples, key=lambda each: each.place)}
    in_order = sorted(examples, key=lambda each: each.part)
    return [each._replace(label=latest.pop(key)) for each in in_order if (key := (each.state, each.question)) in latest]


def check_rows(name: str, labels: Sequence[object], copies: int = 0) -> list[str]:
    """Refuses fit rows that nothing can be fitted on, and returns a warning if `copies` were dropped."""
    what = f"{name}, with each state counted once" if copies else name
    if len(labels) < FEWEST_ROWS:
        raise DataError(f"The fit part has {len(labels)} usable rows for {what}, and needs {FEWEST_ROWS}.")
    if len(set(labels)) == 1:
        raise DataError(f"Every fit row for {what} has the same label. Add rows with others.")
    return [f"For {name}, {copies:,} rows are left out, because an earlier row has the same state."] if copies else []


def smoothing(rows: int) -> float:
    """Returns Platt's share of each label that goes to all options. Without it, right rows drive a temperature to 0."""
    return 1 / (rows + 2)


@dataclass(frozen=True, slots=True)
class Rows:
    """Labelled rows. Several sets of them may share one matrix of inputs."""

    # A row for each state: its features, or its logprobs. An option that a row's question lacks has -inf.
    inputs: Matrix | Column
    positions: Indices
    # Each row's label, as its position among the options.
    labels: Indices
    # The hash of each row's state.
    states: NDArray[numpy.object_]
    # The other rows are always learned from. They validate no fold, and choose no threshold.
    may_be_held_out: Mask
    # The positions that have no inputs, because the model refused their states.
    failures: Collection[int] = ()
    # For each position: a teacher's probabilities, of which the label is the likeliest.
    taught: csr_array | None = None

    @classmethod
    def of(cls, inputs: Matrix | Column, labels: Mapping[int, int], states: Sequence[str] | Mapping[int, str]) -> Self:
        """`labels` are by position in `inputs` and `states`."""
        positions, wanted = numpy.array(list(labels.items()), numpy.intp).reshape(-1, 2).T
        hashes = numpy.array([states[row] for row in labels], object)
        return cls(inputs, positions, wanted, hashes, numpy.ones(len(labels), bool))

    @classmethod
    def parts(cls, examples: Sequence[Example], label_of: Callable[[Example], int]) -> list[Self]:
        """Returns the fit part and the test part, without inputs."""
        states = {each.position: each.state for each in examples}
        labels = ({each.position: label_of(each) for each in examples if each.part == part} for part in ("fit", "test"))
        return [cls.of(numpy.empty(0), each, states) for each in labels]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Indices | Mask) -> Self:
        return replace(self, **{name: getattr(self, name)[chosen] for name in _COLUMNS})

    def __add__(self, other: Self) -> Self:
        """Both must have the same inputs."""
        return replace(self, **{name: numpy.append(getattr(self, name), getattr(other, name)) for name in _COLUMNS})

    def where(self, keeps: Callable[[str], bool]) -> Self:
        """Chooses by state."""
        return self.take(numpy.fromiter(map(keeps, self.states), bool))

    def usable(self) -> Self:
        return self.take(~numpy.isin(self.positions, list(self.failures)))

    def targets(self) -> coo_array:
        """Returns the probabilities that a head is to learn for each row."""
        if self.taught is not None:
            return self.taught[self.positions].tocoo()
        return coo_array((numpy.ones(len(self), numpy.float32), (numpy.arange(len(self)), self.labels)))

    def folds(self) -> list[Indices]:
        """Returns the rows that each fold of a cross-validation holds out. Each has its share of every option."""
        order = numpy.argsort(self.labels, kind="stable")
        return [order[self.may_be_held_out[order]][fold::FOLDS] for fold in range(FOLDS)]

    def familiar(self, fit: Fit) -> Mask:
        if not fit.gate:
            return numpy.ones(len(self), bool)
        return fit.gate.likeness(self.inputs, self.positions) >= fit.gate.cut

    def answers(self, fit: Fit) -> Indices:
        """Returns the position of each row's likeliest option."""
        return numpy.concatenate([self.labels[:0], *(logits.argmax(axis=1) for _, logits in self._logits(fit))])

    def grade(self, fit: Fit) -> Graded:
        """All of the rows must be usable."""
        parts, familiar = [], self.familiar(fit)
        for piece, logits in self._logits(fit):
            p, acts = softmax(logits, axis=1), numpy.full(len(logits), numpy.nan)
            if fit.threshold:
                acts = (p.max(axis=1) >= fit.threshold.top) & familiar[piece]
            parts.append(scores.grade(p, self.labels[piece], acts, numpy.isfinite(logits).sum(axis=1) == 2))
        return Graded.joined(parts)

    def score(self, fit: Fit) -> Scores:
        return scores.of_graded(self.usable().grade(fit), len(self), len(self) - len(self.usable()))

    def _logits(self, fit: Fit) -> Iterator[tuple[slice, Column]]:
        """Yields some of the rows at a time, as a slice and their logits."""
        head = fit.head and (fit.head.matrix().T, numpy.array(fit.head.intercepts))
        for start in range(0, len(self), _ROWS_AT_ONCE):
            chosen = self.inputs[self.positions[piece := slice(start, start + _ROWS_AT_ONCE)]]
            logits = chosen @ head[0] + head[1] if head else chosen
            yield piece, logits / fit.temperature + numpy.array(fit.biases or 0)


# It takes a blank fit and rows. It returns the fit with its numbers, and whatever else cross-validation chose.
Estimator = Callable[[Fit, Rows], tuple[Fit, dict[str, float]]]


@dataclass(frozen=True, slots=True)
class TrainingSet:
    """The rows of one question, or of every question of one type."""

    # It says what the fit is for and which suite it is from, and changes no answer.
    blank: Fit
    options: Sequence[str]
    estimator: Estimator
    # The suite's two parts. They have the same inputs, and no state in common.
    fit: Rows
    test: Rows
    # Whether the user set the test rows apart, in which case they may be unlike the fit rows.
    has_own_split: bool = False
    # The test rows that the model has also answered without the new fit. Their inputs are those answers' logprobs.
    before: Rows | None = None
    # In a run of version 1 or 2, other hashes stand in for those of the states.
    has_states: bool = True

    def reading(self, inputs: Matrix | Column, failures: Collection[int]) -> Self:
        """Returns the set with its inputs. Its rows have their roles even without them."""
        fit, test = (replace(rows, inputs=inputs, failures=failures) for rows in (self.fit, self.test))
        return replace(self, fit=fit, test=test)
