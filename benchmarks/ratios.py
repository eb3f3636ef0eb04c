"""Measures how many times faster one way is than another, to a known precision, on a machine whose speed drifts."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from scipy import stats

from benchmarks.setup import log

RUN_SECONDS = 10
# The rounds go on until the 95% interval is within this share of the ratio.
PRECISION = 0.05
FEWEST_ROUNDS, MOST_ROUNDS = 4, 30
HEADINGS = ("ratio", "95% interval", "requests")
METHOD = f"runs of at least {RUN_SECONDS} s in turn"

# It does the piece of work with this number. It returns the number of requests, and the seconds that they took.
Way = Callable[[int], tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Ratio:
    """The geometric mean of the rounds' ratios. The true ratio is within a factor of `margin` of it."""

    value: float
    margin: float
    # Each of the two ways answered at least so many.
    requests: int

    def cells(self) -> tuple[str, str, str]:
        interval = f"{self.value / self.margin:.2f} to {self.value * self.margin:.2f}"
        return f"{self.value:.2f}×", interval, f"{self.requests:,}"


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(ours: Way, theirs: Way) -> Ratio:
    """In a round, the two take turns at the same pieces of work, until each has run for `RUN_SECONDS`."""
    ours(0), theirs(0)
    pieces, logs, requests = itertools.count(1), [], 0
    while True:
        seconds, counts = {ours: 0.0, theirs: 0.0}, {ours: 0, theirs: 0}
        while min(seconds.values()) < RUN_SECONDS:
            piece = next(pieces)
            # The faster way goes on alone, so the slower one does not run for many times as long.
            for way in [way for way in (ours, theirs)[:: 1 if piece % 2 else -1] if seconds[way] < RUN_SECONDS]:
                count, took = way(piece)
                counts[way], seconds[way] = counts[way] + count, seconds[way] + took
        logs.append(math.log(counts[ours] / seconds[ours] / (counts[theirs] / seconds[theirs])))
        requests += min(counts.values())
        log(f"  {math.exp(logs[-1]):.3f}×, with {counts[ours] / seconds[ours]:.1f} requests a second")
        if (rounds := len(logs)) >= FEWEST_ROUNDS:
            margin = math.exp(stats.t.ppf(0.975, rounds - 1) * stats.sem(logs))
            if margin <= 1 + PRECISION or rounds == MOST_ROUNDS:
                return Ratio(math.exp(statistics.fmean(logs)), margin, requests)
