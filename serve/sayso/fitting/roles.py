"""Divides a training set into the rows to learn from, those that choose the threshold, and those that score the fit."""

from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from sayso.fitting.rows import Rows, TrainingSet
from sayso.fitting.thresholds import Promise, is_in_share

# Rows that would hold so many errors at `max_error` measure it well. Further rows do more good in the estimator.
_AMPLE_ERRORS = 50


@dataclass(frozen=True, slots=True)
class Roles:
    """No row has two roles."""

    learned: Rows
    choosing: Rows
    scored: Rows
    # The share of the test part that is among `choosing`.
    test_share: float | None = None

    @property
    def held_out(self) -> Rows:
        return self.choosing + self.scored


def without_threshold(rows: TrainingSet) -> Roles:
    return Roles(rows.fit, rows.fit.take(numpy.arange(0)), rows.test)


def with_threshold(rows: TrainingSet, promise: Promise) -> Roles:
    """Looks at no answer, because the promise holds only for rows that were picked blindly."""
    fit_rows, test_rows = len(rows.fit.labels), len(rows.test.labels)
    spare = min(fit_rows // 3, max(round(_AMPLE_ERRORS / promise.max_error), fit_rows // 20))
    # So many rows can pass with an error among them. With fewer, none is left over to score the fit.
    enough = 2 * promise.fewest_rows
    share: float | None
    if test_rows and (rows.has_own_split or test_rows // 2 > fit_rows // 3):
        spare, share = 0, 0.5 if test_rows // 2 >= enough else 1.0
    else:
        share = None if spare >= enough or not test_rows else 1.0
    is_spared = _stratified(rows.fit, spare)
    choosing = rows.fit.take(is_spared) + rows.test.where(lambda state: is_in_share(state, share))
    return Roles(rows.fit.take(~is_spared), choosing, rows.test.where(lambda s: not is_in_share(s, share)), share)


def _stratified(rows: Rows, count: int) -> NDArray[numpy.bool]:
    """Marks `count` rows, of which each label has its share. The lowest hashes go, so a grown suite marks them again.

    An option's only row may be marked. If it were not, the promise would overlook the options that are least known.
    """
    order = numpy.lexsort((rows.states.argsort().argsort(), rows.labels))
    labels = rows.labels[order]
    first, end = numpy.searchsorted(labels, labels), numpy.searchsorted(labels, labels, side="right")
    marked = numpy.zeros(len(order), bool)
    marked[order] = numpy.arange(len(order)) - first < end * count // len(order) - first * count // len(order)
    return marked
