"""Labelled rows, with each state counted once, and the training sets that are made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy
from numpy.typing import NDArray

from sayso.core.decision import Kind
from sayso.data.run import FEWEST_ROWS
from sayso.errors import DataError
from sayso.fitting import scores
from sayso.fitting.estimate import Estimate, Estimator, Inputs
from sayso.fitting.scores import Graded, Indices, Scores
from sayso.runtime.calibration.file import Asked, Threshold
from sayso.runtime.calibration.gate import Gate

# For the fit and the test part: each row's label, by the row's position.
Parts = dict[str, dict[int, str]]


@dataclass(frozen=True, slots=True)
class Rows:
    """Labelled rows. Several sets of them may share one matrix of inputs."""

    inputs: Inputs
    positions: Indices
    # Each row's label, as its position among the options.
    labels: Indices
    # The hash of each row's state.
    states: NDArray[numpy.object_]
    # The states of further rows that have no inputs, because the model refused them.
    failed: Sequence[str] = ()

    @classmethod
    def of(cls, inputs: Inputs, labels: dict[int, int | None], states: Sequence[str]) -> Self:
        """`labels` are by position in `inputs` and `states`. A row that failed has None."""
        pairs = [pair for pair in labels.items() if pair[1] is not None]
        positions, wanted = numpy.array(pairs, numpy.intp).reshape(-1, 2).T
        failed = [states[row] for row, label in labels.items() if label is None]
        return cls(inputs, positions, wanted, numpy.array([states[row] for row in positions], object), failed)

    def take(self, chosen: Indices | NDArray[numpy.bool]) -> "Rows":
        return Rows(self.inputs, self.positions[chosen], self.labels[chosen], self.states[chosen])

    def where(self, keeps: Callable[[str], bool]) -> "Rows":
        """Chooses by state, and so also among the rows that failed."""
        chosen = self.take(numpy.fromiter(map(keeps, self.states), bool))
        return replace(chosen, failed=list(filter(keeps, self.failed)))

    def __add__(self, other: "Rows") -> "Rows":
        """Both must have the same inputs."""
        positions, labels = numpy.append(self.positions, other.positions), numpy.append(self.labels, other.labels)
        states = numpy.append(self.states, other.states)
        return Rows(self.inputs, positions, labels, states, [*self.failed, *other.failed])

    def familiar(self, gate: Gate | None) -> NDArray[numpy.bool]:
        if not gate:
            return numpy.ones(len(self.labels), bool)
        return gate.likeness(self.inputs, self.positions) >= gate.cut

    def answers(self, estimate: Estimate) -> Indices:
        """Returns the position of each row's likeliest option."""
        pieces = (logits.argmax(axis=1) for _, logits in estimate.logits(self.inputs, self.positions))
        return numpy.concatenate([self.labels[:0], *pieces])

    def grade(self, estimate: Estimate, threshold: Threshold | None = None, gate: Gate | None = None) -> Graded:
        parts, familiar = [], self.familiar(gate)
        for piece, p in estimate.probabilities(self.inputs, self.positions):
            acts = (p.max(axis=1) >= threshold.top) & familiar[piece] if threshold else numpy.full(len(p), numpy.nan)
            widths = p.shape[1] if estimate.head else numpy.isfinite(self.inputs[self.positions[piece]]).sum(axis=1)
            parts.append(scores.grade(p, self.labels[piece], acts, widths == 2))
        return Graded.joined(parts)

    def score(self, estimate: Estimate, threshold: Threshold | None = None, gate: Gate | None = None) -> Scores:
        failed = len(self.failed)
        return scores.of_graded(self.grade(estimate, threshold, gate), len(self.labels) + failed, failed)


@dataclass(frozen=True, slots=True)
class TrainingSet:
    """The rows of one question. Without a name and a hash, they are those of every question of one type."""

    type: Kind
    question: str | None
    question_sha256: str | None
    asked: Asked | None
    options: Sequence[str]
    estimator: Estimator
    # The suite's two parts. They have the same inputs, and no state in common.
    fit: Rows
    test: Rows
    # Whether the user set the test rows apart, in which case they may be unlike the fit rows.
    has_own_split: bool = False
    # The test rows that the model has also answered without the new fit. Their inputs are those answers' logprobs.
    before: Rows | None = None
    # For rows from several suites, it is a hash of their hashes.
    suite_sha256: str | None = None
    # In a run of version 1 or 2, other hashes stand in for those of the states.
    has_states: bool = True


def drop_copies(parts: Parts, states: Sequence[object], indexes: Sequence[int]) -> int:
    """Keeps a state's first row, and the fit part goes first. Returns how many rows it has dropped.

    A fit that is tested on a copy has seen it, and ten copies that are right are no more proof than one. The row gets
    the label with the highest index in the sources, so that feedback corrects a table.
    """
    every = parts["fit"] | parts["test"]
    latest = {states[row]: every[row] for row in sorted(every, key=indexes.__getitem__)}
    for part in ("fit", "test"):
        parts[part] = {row: latest.pop(states[row]) for row in parts[part] if states[row] in latest}
    return len(every) - sum(map(len, parts.values()))


def check_rows(name: str, labels: Sequence[object], copies: int = 0) -> list[str]:
    """Refuses fit rows that nothing can be fitted on, and returns a warning if `copies` were dropped."""
    what = f"{name}, with each state counted once" if copies else name
    if len(labels) < FEWEST_ROWS:
        raise DataError(f"The fit part has {len(labels)} usable rows for {what}, and needs {FEWEST_ROWS}.")
    if len(set(labels)) == 1:
        raise DataError(f"Every fit row for {what} has the same label. Add rows with others.")
    return [f"For {name}, {copies:,} rows are left out, because an earlier row has the same state."] if copies else []
