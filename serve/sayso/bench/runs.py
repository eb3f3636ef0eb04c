"""A benchmark: warm up, then measure once or search for the highest rate."""

import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from sayso.bench.load import ServerUnderLoad, closed_loop, open_loop
from sayso.bench.report import Report, Ruler, summarise
from sayso.bench.workloads import Shape, generate
from sayso.client.transport import REQUEST_AT_FAULT
from sayso.errors import SaysoError

_RULER_WORDS = (50, 250)
_RULER_QUESTIONS = 8
# The search ends when the rates that passed and failed are this close.
SEARCH_PRECISION = 1.1
SEARCH_RUNS = 10
# A queue near its capacity grows too slowly for any run to show, so the search stays below this share of it.
HIGHEST_LOAD = 0.9
MOST_CONCURRENCY = 4096
# A queue takes time to build, so a run of the search lasts this many times the p99 that is allowed, up to a minute.
_RUN_LENGTH = 100
_LONGEST_RUN_SECONDS = 60


async def measure_ruler(target: ServerUnderLoad) -> Ruler | None:
    """Learns how words become tokens on a server, from two requests of known length."""
    lengths = []
    for words in _RULER_WORDS:
        [item] = generate("unique", Shape(_RULER_QUESTIONS, 1, words, words), f"ruler {words}", 1)
        sample = await target.send(item, waits_if_busy=True)
        if sample.error in set(map(str, REQUEST_AT_FAULT)):
            # The server may still take the workload's own requests.
            return None
        if sample.error:
            raise SaysoError(sample.reason)
        if sample.computed_tokens is None or not sample.cached_tokens or sample.input_tokens is None:
            return None
        # The headers count the prefix for every question, and the usage counts it once.
        extra = sample.computed_tokens + sample.cached_tokens - sample.input_tokens
        lengths.append(extra / (_RULER_QUESTIONS - 1))
    per_word = (lengths[1] - lengths[0]) / (_RULER_WORDS[1] - _RULER_WORDS[0])
    return Ruler(lengths[0] - per_word * _RULER_WORDS[0], per_word)


@dataclass
class Benchmark:
    """Runs a workload against one server, and keeps a report of each run that has ended."""

    target: ServerUnderLoad
    workload: str
    shape: Shape
    requests: int
    seed: int
    # It is called with a run's name, the requests that have ended, and all of them.
    progress: Callable[[str, int, int], None]
    reports: list[Report] = field(default_factory=list)
    ruler: Ruler | None = None

    async def warm_up(self, requests: int, concurrency: int) -> None:
        """Fails at once, with the server's own reason, if it cannot answer."""
        self.ruler = await measure_ruler(self.target)
        if requests:
            items = generate(self.workload, self.shape, f"{self.seed} warm-up", requests)
            samples = await closed_loop(self.target, items, concurrency, self._begin("Warming up", requests))
            if all(sample.error for sample in samples):
                raise SaysoError(samples[0].reason)

    async def run(self, *, rate: float | None = None, concurrency: int | None = None, at_least: int = 0) -> Report:
        # Every run has states of its own, or it would find the last run's in the caches.
        seed, count = f"{self.seed} {len(self.reports)}", max(self.requests, at_least)
        items = generate(self.workload, self.shape, seed, count)
        concurrency = concurrency and min(concurrency, count)
        tick = self._begin(f"{rate:.3g} requests/s" if rate else f"{concurrency} at a time", count)
        began = time.perf_counter()
        if rate:
            samples = await open_loop(self.target, items, rate, seed, tick)
        else:
            samples = await closed_loop(self.target, items, concurrency or 1, tick)
        report = summarise(samples, time.perf_counter() - began, self.ruler, rate=rate, concurrency=concurrency)
        self.reports.append(report)
        return report

    def _begin(self, step: str, count: int) -> Callable[[], None]:
        self.progress(step, 0, count)
        done = itertools.count(1)
        return lambda: self.progress(step, next(done), count)


async def search(run: Callable[..., Awaitable[Report]], concurrency: int, p99_ms: float) -> float | None:
    """Returns the highest rate that met `p99_ms` with no error, if any did. `run` is `Benchmark.run`."""
    capacity = await _saturate(run, concurrency)
    seconds = min(_RUN_LENGTH * p99_ms / 1000, _LONGEST_RUN_SECONDS)
    passed = 0.0
    failed = rate = HIGHEST_LOAD * capacity
    for _ in range(SEARCH_RUNS):
        # Each halving may double a run's length, and at a sixteenth of its capacity a server is all but idle.
        if failed <= passed * SEARCH_PRECISION or (not passed and rate < capacity / 16):
            break
        report = await run(rate=rate, at_least=round(rate * seconds))
        if not report.errors and report.p99_ms is not None and report.p99_ms <= p99_ms:
            passed = rate
        else:
            failed = rate
        rate = (passed + failed) / 2
    return passed or None


async def _saturate(run: Callable[..., Awaitable[Report]], concurrency: int) -> float:
    """Doubles the requests in flight until that no longer raises the throughput, and returns the highest seen."""
    best = 0.0
    while True:
        report = await run(concurrency=concurrency, at_least=4 * concurrency)
        if report.errors or report.requests_per_second < best * SEARCH_PRECISION or concurrency >= MOST_CONCURRENCY:
            return max(best, report.requests_per_second)
        best, concurrency = report.requests_per_second, 2 * concurrency
