"""Labelled rows, with each state counted once, and the training sets that are made of them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.special import expit, softmax

from sayso.data.run import FEWEST_ROWS
from sayso.data.suites.suite import Part
from sayso.data.tables.cells import Label
from sayso.errors import DataError
from sayso.fitting import scores
from sayso.fitting.scores import Column, Graded, Indices, Mask, OptionScores, Scores
from sayso.runtime.calibration.file import Fit, Matrix

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 100.0
FOLDS = 5
# It leaves logprobs as they are.
UNFITTED = Fit(type="choice", temperature=1, rows=0)
_ROWS_AT_ONCE = 1024
_COLUMNS = ("positions", "labels", "states", "may_be_held_out", "sets")

# A label, as the positions of the options that it names. Only a set's may have none, or several.
Members = tuple[int, ...]


class Example(NamedTuple):
    """One labelled row of a suite or a run."""

    # This is its row of the inputs.
    position: int
    part: Part
    # This is its position in the suite's sources.
    place: int
    state: str
    label: Label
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
    # Each row's label, as its position among the options. For a set it is the rarest option, and only groups the rows.
    labels: Indices
    # The hash of each row's state.
    states: NDArray[numpy.object_]
    # The other rows are always learned from. They validate no fold, and choose no threshold.
    may_be_held_out: Mask
    # The positions that have no inputs, because the model refused their states.
    failures: Collection[int] = ()
    # For each position: a teacher's probabilities, of which the label is the likeliest.
    taught: csr_array | None = None
    # For a set: whether each row's label has each option. Logprobs are then each option's own log-odds.
    sets: Mask | None = None

    @classmethod
    def of(
        cls,
        inputs: Matrix | Column,
        labels: Mapping[int, int | Members],
        states: Sequence[str] | Mapping[int, str],
        set_width: int = 0,
    ) -> Self:
        """`labels` are by position in `inputs` and `states`. `set_width` is the number of options, if they are sets."""
        positions, hashes = numpy.array(list(labels), numpy.intp), numpy.array([states[row] for row in labels], object)
        if not set_width:
            wanted = numpy.array(list(labels.values()), numpy.intp).reshape(-1)
            return cls(inputs, positions, wanted, hashes, numpy.ones(len(labels), bool))
        sets = numpy.zeros((len(labels), set_width), bool)
        for row, label in enumerate(labels.values()):
            sets[row, label] = True
        by_rarity = numpy.argsort(sets.sum(axis=0), kind="stable")
        rarest = numpy.where(sets.any(axis=1), by_rarity[sets[:, by_rarity].argmax(axis=1)], set_width)
        return cls(inputs, positions, rarest, hashes, numpy.ones(len(labels), bool), sets=sets)

    @classmethod
    def parts(cls, examples: Sequence[Example], label_of: Callable[[Example], Members], set_width: int) -> list[Self]:
        """Returns the fit part and the test part, without inputs."""
        states = {each.position: each.state for each in examples}
        labels = ({each.position: label_of(each) for each in examples if each.part == part} for part in ("fit", "test"))
        return [cls.of(numpy.empty(0), each, states, set_width) for each in labels]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Indices | Mask) -> Self:
        return replace(self, **{name: getattr(self, name)[chosen] for name in self._columns})

    def __add__(self, other: Self) -> Self:
        """Both must have the same inputs."""
        joined = {name: numpy.concatenate([getattr(self, name), getattr(other, name)]) for name in self._columns}
        return replace(self, **joined)

    @property
    def _columns(self) -> list[str]:
        return [name for name in _COLUMNS if getattr(self, name) is not None]

    @property
    def width(self) -> int:
        """The number of options that its labels need."""
        return int(self.labels.max()) + 1 if self.sets is None else self.sets.shape[1]

    def members(self) -> list[Members]:
        """Returns each row's whole label."""
        if self.sets is None:
            return [(label,) for label in self.labels.tolist()]
        return [tuple(numpy.flatnonzero(row).tolist()) for row in self.sets]

    def counts(self, options: int) -> Indices:
        """Returns how many rows' labels name each option."""
        return numpy.bincount(self.labels, minlength=options) if self.sets is None else self.sets.sum(axis=0)

    def where(self, keeps: Callable[[str], bool]) -> Self:
        """Chooses by state."""
        return self.take(numpy.fromiter(map(keeps, self.states), bool))

    def usable(self) -> Self:
        return self.take(~numpy.isin(self.positions, list(self.failures)))

    def targets(self) -> coo_array:
        """Returns the probabilities that a head is to learn for each row."""
        if self.sets is not None:
            return coo_array(self.sets, dtype=numpy.float32)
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
        parts = []
        for piece, logits in self._logits(fit):
            acts, is_binary = numpy.full(len(logits), numpy.nan), numpy.isfinite(logits).sum(axis=1) == 2
            if self.sets is None:
                parts.append(scores.grade(softmax(logits, axis=1), self.labels[piece], acts, is_binary))
            else:
                parts.append(scores.grade_sets(expit(logits), self.sets[piece], acts))
        graded = Graded.joined(parts)
        if not fit.threshold:
            return graded
        return replace(graded, acts=((graded.top >= fit.threshold.top) & self.familiar(fit)).astype(float))

    def by_option(self, fit: Fit, options: Sequence[str]) -> list[OptionScores]:
        """All of the rows must be usable, and of one set."""
        names, given = numpy.array(options, object), (row > 0 for _, logits in self._logits(fit) for row in logits)
        pairs = [(names[list(label)], names[answer]) for label, answer in zip(self.members(), given, strict=True)]
        return scores.of_options(options, pairs)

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
