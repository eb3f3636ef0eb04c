"""A benchmark: warm up, then measure once or search for the highest rate."""

import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sayso.bench.load import Target, closed_loop, open_loop
from sayso.bench.report import Report, Ruler, summarise
from sayso.bench.workloads import Shape, generate
from sayso.errors import SaysoError

# Called with a stage's name and its number of requests; returns what to call as each one ends.
Progress = Callable[[str, int], Callable[[], None]]

_RULER_WORDS = (50, 250)
_RULER_QUESTIONS = 8
# The search ends when the rates that passed and failed are this close.
SEARCH_PRECISION = 1.1
SEARCH_RUNS = 10


@dataclass(frozen=True, slots=True)
class Plan:
    workload: str
    shape: Shape
    requests: int
    seed: int


async def measure_ruler(target: Target) -> Ruler | None:
    """Learns how words become tokens on a server, from two requests of known length."""
    lengths = []
    for words in _RULER_WORDS:
        [item] = generate("unique", Shape(_RULER_QUESTIONS, 1, words, words), f"ruler {words}", 1)
        sample = await target.send(item)
        if sample.error:
            raise SaysoError(sample.reason)
        if sample.computed_tokens is None or not sample.cached_tokens or sample.input_tokens is None:
            return None
        # The headers count the prefix for every question, and the usage counts it once.
        extra = sample.computed_tokens + sample.cached_tokens - sample.input_tokens
        lengths.append(extra / (_RULER_QUESTIONS - 1))
    per_word = (lengths[1] - lengths[0]) / (_RULER_WORDS[1] - _RULER_WORDS[0])
    return Ruler(lengths[0] - per_word * _RULER_WORDS[0], per_word)


class Benchmark:
    def __init__(self, target: Target, plan: Plan, progress: Progress) -> None:
        self._target = target
        self._plan = plan
        self._progress = progress
        self._ruler: Ruler | None = None
        # Every run has states of its own, or it would find the last run's in the caches.
        self._seeds = (f"{plan.seed} {run}" for run in itertools.count())

    async def warm_up(self, requests: int, concurrency: int) -> None:
        """Fails at once, with the server's own reason, if it cannot answer."""
        self._ruler = await measure_ruler(self._target)
        plan = self._plan
        items = generate(plan.workload, plan.shape, f"{plan.seed} warm-up", requests)
        samples = await closed_loop(self._target, items, concurrency, self._progress("Warming up", requests))
        if samples and all(sample.error for sample in samples):
            raise SaysoError(samples[0].reason)

    async def run(self, *, rate: float | None = None, concurrency: int | None = None) -> Report:
        plan, seed = self._plan, next(self._seeds)
        items = generate(plan.workload, plan.shape, seed, plan.requests)
        tick = self._progress(f"{rate:.3g} requests/s" if rate else f"{concurrency} at a time", plan.requests)
        began = time.perf_counter()
        if rate:
            samples = await open_loop(self._target, items, rate, seed, tick)
        else:
            samples = await closed_loop(self._target, items, concurrency or 1, tick)
        return summarise(samples, time.perf_counter() - began, self._ruler, rate=rate, concurrency=concurrency)


async def search(
    run_at: Callable[[float], Awaitable[Report]], capacity: float, p99_ms: float
) -> tuple[float | None, list[Report]]:
    """The highest rate that met `p99_ms` with no error, if any did, and every run that was made.

    It never tries more than `capacity`: a short run above it can pass before its queue has grown.
    """
    passed, failed, rate = 0.0, capacity, capacity
    reports: list[Report] = []
    while len(reports) < SEARCH_RUNS and failed > passed * SEARCH_PRECISION:
        reports.append(report := await run_at(rate))
        if not report.errors and report.p99_ms is not None and report.p99_ms <= p99_ms:
            passed = rate
        else:
            failed = rate
        rate = (passed + failed) / 2
        # Each halving doubles a run's length, and at a sixteenth of its capacity a server is all but idle.
        if not passed and rate < capacity / 16:
            break
    return passed or None, reports
