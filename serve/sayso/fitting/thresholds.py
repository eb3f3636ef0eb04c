"""Chooses the top probability from which a model may act alone, with a promise about its errors there.

The method is fixed-sequence testing, as in Learn then Test (Angelopoulos et al., 2021), from several starting points.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy
from scipy.stats import binom

from sayso.errors import SettingsError
from sayso.fitting.scores import Column, Indices
from sayso.runtime.calibration.file import Threshold

DEFAULT_RISK = 0.1
# The tests start at these percentages of the rows. The first serves a weak model, and the last a small suite.
_STARTS = (5, 20, 50)
_PERCENTAGES = numpy.arange(1, 101)
_MOST_ESTIMATED_ROWS = 10**6
# An error rate over fewer rows is no ground for an estimate.
_FEWEST_FOR_ESTIMATE = 30


@dataclass(frozen=True, slots=True)
class Cut:
    """A threshold and the share of the rows that reach it, or the reason why there is none."""

    rows: int
    threshold: Threshold | None = None
    share: float = 0.0
    reason: str | None = None
    # If this replaces a cross-validated threshold: the share of wrong answers with which the test part refuted that.
    refuted_by: float | None = None


@dataclass(frozen=True, slots=True)
class Promise:
    """At most `max_error` of the accepted answers are wrong. `risk` is the chance that the rows were misleading."""

    max_error: float
    risk: float

    def __post_init__(self) -> None:
        for name, value in (("max_error", self.max_error), ("risk", self.risk)):
            if not 1e-6 <= value < 1:
                raise SettingsError(f"{name} is {value:g}, and should be a share between 0 and 1, such as 0.05.")

    def __str__(self) -> str:
        return f"at most {100 * self.max_error:g}% wrong (risk {100 * self.risk:g}%)"

    def choose(self, top: Column, right: Column) -> Cut:
        """The rows must be ones that the model was not fitted on."""
        if (rows := len(top)) < (fewest := self._fewest_rows(self.risk)):
            return Cut(rows, reason=f"It needs {fewest:,} rows even if all of them are right, and there are {rows}")
        order = numpy.argsort(-top)
        surest, errors_so_far = top[order], numpy.cumsum(1 - right[order])
        cuts = surest[_rows_at(rows) - 1]
        # A threshold accepts every row that ties with it.
        accepted = numpy.searchsorted(-surest, -cuts, side="right")
        errors = errors_so_far[accepted - 1]
        starts, level, best = self._starts(rows), 0.0, None
        for at, chance in enumerate(binom.cdf(errors, accepted, self.max_error)):
            # A sequence that reaches the next start hands its part of the risk on. One that fails has spent it.
            level += self.risk / len(starts) if at + 1 in starts else 0
            if level and chance <= level:
                best = at
            else:
                level = 0.0
        if best is None:
            return Cut(rows, reason=self._why_none(rows, errors, accepted))
        threshold = Threshold(top=float(cuts[best]), max_error=self.max_error, risk=self.risk)
        return Cut(rows, threshold, float(accepted[best] / rows))

    def confirm(self, cut: Cut, top: Column, right: Column) -> Cut:
        """Holds a cross-validated cut against the test rows. If it has too many errors there, they choose anew.

        Cross-validation flatters when fit rows are more like each other than new rows are, as when one person wrote
        several of them.
        """
        if not cut.threshold:
            return cut
        accepted = top >= cut.threshold.top
        count, errors = int(accepted.sum()), int((1 - right[accepted]).sum())
        if errors <= count * self.max_error:
            return cut
        return dataclasses.replace(self.choose(top, right), refuted_by=errors / count)

    def _fewest_rows(self, level: float) -> int:
        """Returns how many rows without an error pass one test."""
        return math.ceil(math.log(level) / math.log1p(-self.max_error))

    def _starts(self, rows: int) -> list[int]:
        """Leaves out those with too few rows to pass. That depends on no label, so the promise still holds."""
        counts = _rows_at(rows)
        starts = [start for start in _STARTS if counts[start - 1] >= self._fewest_rows(self.risk / len(_STARTS))]
        return starts or [int(_PERCENTAGES[counts >= self._fewest_rows(self.risk)][0])]

    def _why_none(self, rows: int, errors: Column, accepted: Indices) -> str:
        """Estimates how many rows would do, if the same shares of them were wrong."""
        needed, error_rates = rows, numpy.where(accepted >= _FEWEST_FOR_ESTIMATE, errors / accepted, 1)
        while (needed := int(float(f"{1.25 * needed + 1:.2g}"))) < _MOST_ESTIMATED_ROWS:
            starts = numpy.array(self._starts(needed)) - 1
            counts = _rows_at(needed)[starts]
            chances = binom.cdf(numpy.ceil(counts * error_rates[starts]), counts, self.max_error)
            if chances.min() <= self.risk / len(starts):
                return f"{rows:,} rows are too few to show it. At this accuracy it needs about {needed:,}"
        return "Even the surest answers are wrong too often"


def is_in_share(state_sha256: str, share: float | None) -> bool:
    """Says whether a test row is one of those that chose a threshold, whose `test_share` this is."""
    return int(state_sha256[:8], 16) < (share or 0) * 16**8


def _rows_at(rows: int) -> Indices:
    """Returns how many rows make up each percentage."""
    return -(-rows * _PERCENTAGES // 100)
