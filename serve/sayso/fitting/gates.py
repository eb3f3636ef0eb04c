"""Fits the gate for unfamiliar states: the means of groups of rows, and how near to one of them a state must be."""

from collections.abc import Iterator

import numpy

from sayso.fitting.rows import FOLDS, Rows
from sayso.fitting.scores import Indices
from sayso.runtime.calibration.gate import Gate, Matrix, unit

# The share of familiar states that the gate refers.
_REFERRED = 0.02
# A mean of fewer rows would give too much of each away.
_SMALLEST_GROUP = 5
# An option may be about many things, as a noul's no is. So no group has more than this share of the rows.
_LARGEST_SHARE = 1 / 32
# So many rows are enough to place the means, if that leaves some for each option.
_ENOUGH_ROWS, _ENOUGH_FOR_EACH = 10_000, 20
# A state that is as near as the cut stays familiar, though an engine rounds its features in another way.
_ROUNDING = 1e-6


def fit(rows: Rows) -> Gate:
    """Cross-validation chooses the cut, because a row is nearer to a mean that it is part of."""
    order = numpy.argsort(rows.labels, kind="stable")
    rows = rows.take(order[:: max(1, len(order) // max(_ENOUGH_ROWS, _ENOUGH_FOR_EACH * len(set(rows.labels))))])
    directions, every = unit(rows.inputs[rows.positions].astype(numpy.float32)), numpy.arange(len(rows))
    likenesses = []
    for fold in rows.folds():
        # The smallest group shrinks with the rows, so that these gates are like the one that is kept.
        means = _means(directions, rows.labels, numpy.delete(every, fold), _SMALLEST_GROUP * (FOLDS - 1) // FOLDS)
        likenesses.append(Gate.around(means, -1).likeness(directions, fold))
    cut = float(numpy.quantile(numpy.concatenate(likenesses), _REFERRED)) - _ROUNDING
    return Gate.around(_means(directions, rows.labels, every, _SMALLEST_GROUP), min(max(cut, -1), 1))


def _means(directions: Matrix, labels: Indices, rows: Indices, smallest: int) -> Matrix:
    """Each option's rows are a group. Those of options with too few are pooled, and grouped by their likeness."""
    order = rows[numpy.argsort(labels[rows], kind="stable")]
    options = sorted(numpy.split(order, numpy.flatnonzero(numpy.diff(labels[order])) + 1), key=len, reverse=True)
    pool = rows[:0]
    while options and (len(options[-1]) < smallest or 0 < len(pool) < smallest):
        pool = numpy.append(pool, options.pop())
    largest = int(_LARGEST_SHARE * len(rows))
    groups = [group for own in options for group in _halved(directions, own, smallest, largest)]
    groups += _halved(directions, pool, smallest, smallest) if len(pool) else ()
    return numpy.array([directions[group].mean(axis=0) for group in groups])


def _halved(directions: Matrix, rows: Indices, smallest: int, largest: int) -> Iterator[Indices]:
    """Divides the rows across the axis along which they vary most, until no group is too large."""
    if len(rows) <= largest or len(rows) < 2 * smallest:
        yield rows
        return
    centred = directions[rows] - directions[rows].mean(axis=0)
    axis = centred[numpy.linalg.norm(centred, axis=1).argmax()]
    # This is power iteration. A rough axis will do.
    for _ in range(5):
        axis = unit(centred @ axis @ centred)
    places, least = centred @ axis, max(smallest, len(rows) // 4)
    for half in numpy.split(rows[numpy.argsort(places)], [numpy.clip((places < 0).sum(), least, len(rows) - least)]):
        yield from _halved(directions, half, smallest, largest)
