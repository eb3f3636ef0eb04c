"""Measures how many times faster one way is than others, to a known precision, on a machine whose speed drifts."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from scipy import stats

from benchmarks.setup import log

RUN_SECONDS = 10
# The rounds go on until the 95% interval is within this share of the ratio.
PRECISION = 0.05
FEWEST_ROUNDS = 3
METHOD = "in turns"

# It does the piece of work with this number. It returns the number of requests, and the seconds that they took.
Way = Callable[[int], tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Pace:
    """How long each way runs in a round, and after how many rounds an interval is left as wide as it is."""

    seconds: float
    most_rounds: int


THOROUGH = Pace(RUN_SECONDS, most_rounds=30)


@dataclass(slots=True)
class Total:
    """What one way did in one round."""

    requests: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Ratio:
    """The geometric mean of the rounds' ratios. The true ratio is within a factor of `margin` of it."""

    value: float
    margin: float
    # Each of the two ways answered at least so many.
    requests: int
    # These are in requests a second.
    ours: float
    theirs: float

    @classmethod
    def of(cls, rounds: Sequence[tuple[Total, Total]]) -> "Ratio":
        logs = [math.log(a.requests / a.seconds / (b.requests / b.seconds)) for a, b in rounds]
        margin = math.exp(stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs))
        sides = list(zip(*rounds, strict=True))
        requests = min(sum(run.requests for run in side) for side in sides)
        return cls(math.exp(statistics.fmean(logs)), margin, requests, *map(_rate, sides))

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, self.margin, self.requests, self.theirs, self.ours)

    def __str__(self) -> str:
        return f"{self.value:.2f}× ({self.value / self.margin:.2f}–{self.value * self.margin:.2f})"  # noqa: RUF001


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(ours: Way, *rivals: Way, pace: Pace = THOROUGH) -> list[Ratio]:
    """Returns our speed over each rival's. A rival sits out the rounds after its ratio has become precise enough.

    Pieces are numbered from 1, so a caller can warm up with piece 0.
    """
    pieces, found = itertools.count(1), {}
    rounds: dict[Way, list[tuple[Total, Total]]] = {rival: [] for rival in rivals}
    while unsettled := [rival for rival in rivals if rival not in found]:
        own, *others = _round([ours, *unsettled], pieces, pace.seconds)
        log("  requests a second: " + ", ".join(f"{run.requests / run.seconds:.3f}" for run in (own, *others)))
        for rival, other in zip(unsettled, others, strict=True):
            rounds[rival].append((own, other))
            if (count := len(rounds[rival])) >= FEWEST_ROUNDS:
                ratio = Ratio.of(rounds[rival])
                if ratio.margin <= 1 + PRECISION or count == pace.most_rounds:
                    found[rival] = ratio
    return [found[rival] for rival in rivals]


def rates(*ways: Way, pace: Pace = THOROUGH) -> list[float]:
    """Returns each way's requests a second over the fewest rounds, for figures that need no interval."""
    pieces = itertools.count(1)
    return [
        _rate(runs) for runs in zip(*(_round(ways, pieces, pace.seconds) for _ in range(FEWEST_ROUNDS)), strict=True)
    ]


def _rate(runs: Sequence[Total]) -> float:
    return sum(run.requests for run in runs) / sum(run.seconds for run in runs)


def _round(ways: Sequence[Way], pieces: Iterator[int], seconds_each: float) -> list[Total]:
    """The ways take turns at the same pieces. One that has run long enough leaves the rest to go on alone."""
    runs = {way: Total() for way in ways}
    while short := [way for way in ways if runs[way].seconds < seconds_each]:
        piece = next(pieces)
        # Every other piece goes in reverse order, so that a steady drift favours nobody.
        for way in short if piece % 2 else reversed(short):
            requests, seconds = way(piece)
            runs[way].requests += requests
            runs[way].seconds += seconds
    return list(runs.values())
