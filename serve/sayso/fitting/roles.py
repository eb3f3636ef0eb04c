"""Divides a training set into the rows to learn from, those that choose the threshold, and those that score the fit."""

from dataclasses import dataclass

import numpy

from sayso.fitting.rows import Rows, TrainingSet
from sayso.fitting.scores import Mask
from sayso.fitting.thresholds import Promise, is_in_share

# Rows that would hold so many errors at `max_error` measure it well. Further rows do more good in the estimator.
_AMPLE_ERRORS = 50


@dataclass(frozen=True, slots=True)
class Roles:
    """No row has two roles. A row that failed can only be scored, and is then wrong."""

    learned: Rows
    choosing: Rows
    scored: Rows
    # The share of the test part that is among `choosing`.
    test_share: float | None = None


def assign(rows: TrainingSet, promise: Promise | None) -> Roles:
    """Looks at no input, because the promise holds only for rows that were picked blindly."""
    spare, share = _set_aside(rows, promise) if promise else (0, None)
    is_spared = stratified(rows.fit, spare)
    choosing = rows.fit.take(is_spared) + rows.test.where(lambda state: is_in_share(state, share))
    scored = rows.test.where(lambda state: not is_in_share(state, share))
    return Roles(rows.fit.take(~is_spared).usable(), choosing.usable(), scored, share)


def _set_aside(rows: TrainingSet, promise: Promise) -> tuple[int, float | None]:
    """Returns the number of fit rows that choose the threshold, and the share of the test rows that do."""
    fit_rows, test_rows = len(rows.fit), len(rows.test)
    # So many rows can pass with an error among them. With fewer, none is left over to score the fit.
    enough = 2 * promise.fewest_rows
    if test_rows and (rows.has_own_split or test_rows // 2 > fit_rows // 3):
        return 0, 0.5 if test_rows // 2 >= enough else 1.0
    # Some of the rows that may be held out are left for cross-validation.
    most = min(fit_rows, 2 * int(rows.fit.may_be_held_out.sum())) // 3
    spare = min(most, max(round(_AMPLE_ERRORS / promise.max_error), fit_rows // 20))
    return spare, None if spare >= enough or not test_rows else 1.0


def stratified(rows: Rows, count: int) -> Mask:
    """Marks `count` rows, of which each label has its share. The lowest hashes go, so a grown suite marks them again.

    An option's only row may be marked. If it were not, the promise would overlook the options that are least known.
    """
    order = numpy.lexsort((rows.states.argsort().argsort(), rows.labels))
    labels = rows.labels[order := order[rows.may_be_held_out[order]]]
    first, end = numpy.searchsorted(labels, labels), numpy.searchsorted(labels, labels, side="right")
    marked = numpy.zeros(len(rows), bool)
    marked[order] = numpy.arange(len(order)) - first < end * count // len(order) - first * count // len(order)
    return marked
