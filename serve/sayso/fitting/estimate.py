"""What the two estimators have in common. Each is a function from inputs and labels to an `Estimate`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy
from scipy.special import softmax

from sayso.fitting.scores import Column, Indices
from sayso.runtime.calibration.file import Head, Matrix

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 100.0
FOLDS = 5
_ROWS_AT_ONCE = 1024

# A row for each state: its features, or its logprobs. An option that a row's question lacks has -inf.
Inputs = Matrix | Column


@dataclass(frozen=True, slots=True)
class Estimate:
    """The probabilities are softmax(head(inputs) / temperature + biases). The defaults leave logprobs as they are."""

    temperature: float = 1.0
    biases: Sequence[float] = ()
    # It is as stored, with its rounded weights.
    head: Head | None = None
    # Whatever else cross-validation chose.
    settings: dict[str, float] = field(default_factory=dict)

    def logits(self, inputs: Inputs, rows: Indices) -> Iterator[tuple[slice, Column]]:
        """Yields some of the rows at a time, as a slice of `rows` and their logits."""
        head = self.head and (self.head.matrix().T, numpy.array(self.head.intercepts))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            chosen = inputs[rows[piece := slice(start, start + _ROWS_AT_ONCE)]]
            logits = chosen @ head[0] + head[1] if head else chosen
            yield piece, logits / self.temperature + numpy.array(self.biases or 0)

    def probabilities(self, inputs: Inputs, rows: Indices) -> Iterator[tuple[slice, Column]]:
        return ((piece, softmax(logits, axis=1)) for piece, logits in self.logits(inputs, rows))


# It takes the inputs, the positions of the rows to fit on, and those rows' labels.
Estimator = Callable[[Inputs, Indices, Indices], Estimate]


def folds(labels: Indices) -> list[Indices]:
    """Returns the rows of each fold of a cross-validation. Sorting by label gives each its share of every option."""
    order = numpy.argsort(labels, kind="stable")
    return [order[fold::FOLDS] for fold in range(FOLDS)]


def smoothing(rows: int) -> float:
    """Returns Platt's share of each label that goes to all options. Without it, right rows drive a temperature to 0."""
    return 1 / (rows + 2)
