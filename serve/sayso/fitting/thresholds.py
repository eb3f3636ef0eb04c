"""Chooses the top probability from which a model may act alone, with a promise about its errors there.

The method is fixed-sequence testing, as in Learn then Test (Angelopoulos et al., 2021), from several starting points.
"""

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

    threshold: Threshold | None = None
    share: float = 0.0
    reason: str | None = None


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
        return self.about(None)

    def about(self, teacher: str | None) -> str:
        """Where a teacher gave the labels, nothing is known of the truth."""
        error = f"different from those of the teacher {teacher}, right or wrong" if teacher else "wrong"
        return f"at most {100 * self.max_error:g}% {error} (risk {100 * self.risk:g}%)"

    @property
    def fewest_rows(self) -> int:
        return self._fewest_rows(self.risk)

    def too_few(self, rows: int) -> Cut | None:
        """Returns the lack of a threshold, if so many rows could not give one whatever their answers."""
        reason = f"It needs {self.fewest_rows:,} held-out rows even if all of them are right, and there are {rows}"
        return Cut(reason=reason) if rows < self.fewest_rows else None

    def choose(self, top: Column, right: Column) -> Cut:
        """The rows must be of different states, which the model was not fitted on."""
        if too_few := self.too_few(rows := len(top)):
            return too_few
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
            return Cut(reason=self._why_none(rows, errors, accepted))
        threshold = Threshold(top=float(cuts[best]), max_error=self.max_error, risk=self.risk)
        return Cut(threshold, float(accepted[best] / rows))

    def _fewest_rows(self, level: float) -> int:
        """Returns how many rows without an error pass one test."""
        return math.ceil(math.log(level) / math.log1p(-self.max_error))

    def _starts(self, rows: int) -> list[int]:
        """Leaves out those with too few rows to pass. That depends on no label, so the promise still holds."""
        counts = _rows_at(rows)
        starts = [start for start in _STARTS if counts[start - 1] >= self._fewest_rows(self.risk / len(_STARTS))]
        return starts or [int(_PERCENTAGES[counts >= self.fewest_rows][0])]

    def _why_none(self, rows: int, errors: Column, accepted: Indices) -> str:
        """Estimates how many rows would do, if the same shares of them were wrong."""
        needed, error_rates = rows, numpy.where(accepted >= _FEWEST_FOR_ESTIMATE, errors / accepted, 1)
        while (needed := int(float(f"{1.25 * needed + 1:.2g}"))) < _MOST_ESTIMATED_ROWS:
            starts = numpy.array(self._starts(needed)) - 1
            counts = _rows_at(needed)[starts]
            chances = binom.cdf(numpy.ceil(counts * error_rates[starts]), counts, self.max_error)
            if chances.min() <= self.risk / len(starts):
                return f"{rows:,} held-out rows are too few to show it. At this accuracy it needs about {needed:,}"
        return "Even the surest answers are wrong too often"


def is_in_share(state_sha256: str, share: float | None) -> bool:
    """Says whether a test row is one of those that chose a threshold, whose `test_share` this is."""
    return int(state_sha256[:8], 16) < (share or 0) * 16**8


def _rows_at(rows: int) -> Indices:
    """Returns how many rows make up each percentage."""
    return -(-rows * _PERCENTAGES // 100)
