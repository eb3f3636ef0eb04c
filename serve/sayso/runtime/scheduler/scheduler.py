"""The only queue on a replica. `Scheduler._start_next` is the whole decision of who runs when."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sayso.core.decision import Request
from sayso.runtime.engines.base import Engine, Job, JobResult, Output
from sayso.runtime.prompts import Cost, Prompt
from sayso.runtime.scheduler import jobs
from sayso.runtime.scheduler.cache_record import CacheRecord
from sayso.runtime.scheduler.limits import Limits
from sayso.runtime.scheduler.meters import Backlog, Speed
from sayso.runtime.scheduler.quota import Quota, overloaded

# It is called when a request has stopped waiting for its turn.
OnStart = Callable[[], None] | None


class _Queue(NamedTuple):
    """A queue's name. Requests of over half the window queue apart, so that they never shut small ones out."""

    is_low: bool
    tenant: str
    is_large: bool


@dataclass(slots=True, eq=False)
class _Turn:
    """A live request, or one slice of a low-priority request, that is waiting or running."""

    queue: _Queue
    queued_at: float
    cost: Cost
    # It holds this share of the cache from its start until its first job ends. By then its state is safely in use.
    cache_share: float
    started: asyncio.Event = field(default_factory=asyncio.Event)
    # Set at its start: its uncached tokens, and what it counts as in the window.
    predicted: int = 0
    charge: int = 0


@dataclass(slots=True)
class Computed:
    """What the engine gave for a request's prompts."""

    outputs: dict[Prompt, Output] = field(default_factory=dict)
    computed_tokens: int = 0
    prefix_requests: int = 0
    waited_seconds: float = 0.0


class Scheduler:
    """Shares one engine among tenants. It hands each job to `run_job` when the job's turn has come."""

    def __init__(
        self, engine: Engine, run_job: Callable[[Job], Awaitable[JobResult]], limits: Limits, shares_prefixes: bool
    ) -> None:
        self._engine, self._run_job, self._limits, self._shares_prefixes = engine, run_job, limits, shares_prefixes
        self.speed, self.backlog = Speed(), Backlog()
        self._cache = CacheRecord(engine, limits.trusted_cache_share)
        self._requests, self._tokens = Quota(limits.max_requests), Quota(limits.max_tokens)
        self._pixels = Quota(limits.max_pixels)
        # Only queues that are not empty are here. The one that was served longest ago comes first.
        self._waiting: dict[_Queue, deque[_Turn]] = {}
        # The charges of the running turns, by their queue and by its `is_low` and `is_large`.
        self._running: defaultdict[_Queue, int] = defaultdict(int)
        self._running_by_kind: defaultdict[tuple[bool, bool], int] = defaultdict(int)
        self._cache_share = 0.0
        # Live work has been running without a break since then.
        self._live_since = 0.0

    def _start_next(self) -> bool:
        """Starts the turn that should go next, if there is room for it. Returns whether it did."""
        limits, window, running = self._limits, self._window(), self._running_by_kind
        large, low = running[False, True], running[True, False] + running[True, True]
        live = running[False, False] + large
        for queue in sorted(self._waiting, key=self._rank):
            turn = self._waiting[queue][0]
            predicted = self._cache.uncached_tokens(turn.cost)
            # No request counts as more than half of the window, so two can always run.
            charge = min(self._corrected(predicted), window // 2)
            if queue.is_low:
                is_pause_over = time.monotonic() - self._live_since >= limits.pause_seconds
                fits = (not low or low + charge <= self._slice()) and (live <= self._slice() or is_pause_over)
                fits = fits and all(other.is_low for other in self._waiting)
            elif queue.is_large and large + charge > window:
                # It waits only for other large requests, so small ones may pass it.
                continue
            else:
                # A queue with little running may go over the window, so it need not wait for another's long requests.
                extra = window // 2 if self._running[queue] + charge <= window // 2 else 0
                fits = live + charge <= window + extra
            if not fits or self._cache_share + turn.cache_share > limits.cache_share:
                return False
            self._live_since = self._live_since if live else time.monotonic()
            self._dequeue(turn)
            turn.predicted, turn.charge = predicted, charge
            self._count_as_running(turn, 1)
            turn.started.set()
            return True
        return False

    def _rank(self, queue: _Queue) -> tuple[bool, int, int]:
        """Live work goes first. Then comes the tenant that has the least running, and its queue that has the least."""
        other = _Queue(queue.is_low, queue.tenant, not queue.is_large)
        return queue.is_low, self._running[queue] + self._running[other], self._running[queue]

    def _window(self) -> int:
        return max(2, round(self.speed.tokens_per_second * self._limits.running_seconds))

    def _slice(self) -> float:
        return self.speed.tokens_per_second * self._limits.slice_seconds

    def _corrected(self, predicted: int) -> int:
        return max(1, round(predicted * self._cache.correction))

    @contextmanager
    def admitting(self, request: Request) -> Iterator[None]:
        """Holds a place for a request, or refuses it before anything is tokenized or decoded."""
        self._refuse_if_behind(request, _Queue(request.low_priority, request.tenant, is_large=False))
        pixels = sum(image.pixels for image in request.images)
        with self._requests.holding(request, 1), self._pixels.holding(request, pixels):
            yield

    def _refuse_if_behind(self, request: Request, queue: _Queue) -> None:
        waited = time.monotonic() - self._waiting[queue][0].queued_at if queue in self._waiting else 0
        if waited > self._limits.waiting_seconds / 2:
            raise overloaded(request)

    async def run(self, request: Request, prompts: list[Prompt], on_start: OnStart = None) -> Computed:
        """Computes all the prompts, or raises."""
        limits, is_low, outcome = self._limits, request.low_priority, Computed()
        uncached = self._cache.uncached_tokens(cost := Cost.of(prompts, self._shares_prefixes))
        tokens = self._corrected(uncached)
        with self.backlog.holding(tokens, is_low=is_low), self._tokens.holding(request, uncached):
            if not prompts:
                return outcome
            queue, queued_at = _Queue(is_low, request.tenant, tokens > self._window() // 2), time.monotonic()
            self._refuse_if_behind(request, queue)
            # A job is half of what a request may run, so the engine has the next one when the first ends.
            job_tokens = min(limits.request_tokens / 2, self._slice() if is_low else math.inf)
            batches = jobs.split(prompts, limits.request_prompts // 2, job_tokens, self._shares_prefixes)
            try:
                for group in [[batch] for batch in batches] if is_low else [batches]:
                    if is_low:
                        prompts, cost = group[0], Cost.of(group[0], self._shares_prefixes)
                    turn = _Turn(queue, queued_at, cost, self._footprint(prompts, cost))
                    await self._take_turn(request, turn, group, outcome, on_start)
            finally:
                self._start_all()
        return outcome

    def _footprint(self, prompts: list[Prompt], cost: Cost) -> float:
        lengths = [len(prefix.tokens) for prefix in cost.prefixes]
        lengths += [len(prompt.suffix) for prompt in prompts[: self._limits.request_prompts]]
        return min(sum(map(self._engine.footprint, lengths)), self._limits.cache_share / 2)

    async def _take_turn(
        self, request: Request, turn: _Turn, batches: list[jobs.Batch], outcome: Computed, on_start: OnStart
    ) -> None:
        # Once a slice of a request has run, its next one goes to the front, and is never refused.
        waiting, has_begun = self._waiting.setdefault(turn.queue, deque()), bool(outcome.outputs)
        waiting.insert(0 if has_begun else len(waiting), turn)
        self._start_all()
        try:
            if not turn.started.is_set():
                began, patience = time.monotonic(), 0 if request.is_overflow else self._limits.waiting_seconds
                try:
                    async with asyncio.timeout(None if has_begun or patience == math.inf else patience):
                        await turn.started.wait()
                except TimeoutError:
                    raise overloaded(request) from None
                outcome.waited_seconds += time.monotonic() - began
            if on_start:
                on_start()
            run = partial(self._run_batch, request, turn)
            results = await jobs.feed(batches, run, self._limits, self._shares_prefixes)
        finally:
            if turn.started.is_set():
                self._count_as_running(turn, -1)
            else:
                self._dequeue(turn)
        self._cache.correct(turn.predicted, sum(result.computed_tokens for result in results))
        for batch, result in zip(batches, results, strict=True):
            outcome.outputs.update(zip(batch, result.outputs, strict=request.operation != "warm"))
            outcome.computed_tokens += result.computed_tokens
            outcome.prefix_requests += result.prefix_requests

    async def _run_batch(self, request: Request, turn: _Turn, batch: jobs.Batch) -> JobResult:
        prefix, tokens, computed = batch[0].prefix, Cost.of(batch, self._shares_prefixes).tokens(), 0
        self.speed.start_job()
        try:
            result = await self._run_job(Job(batch, self._cache.is_cached(prefix), request.operation == "warm", tokens))
            computed = result.computed_tokens
        finally:
            self.speed.end_job(computed)
        self._cache.update(prefix, result.is_cached and self._shares_prefixes)
        if not turn.queue.is_low:
            self.backlog.computed_tokens += computed
            self._cache_share, turn.cache_share = self._cache_share - turn.cache_share, 0.0
            self._start_all()
        return result

    def _start_all(self) -> None:
        while self._start_next():
            pass

    def _dequeue(self, turn: _Turn) -> None:
        waiting = self._waiting.pop(turn.queue)
        waiting.remove(turn)
        if waiting:
            self._waiting[turn.queue] = waiting

    def _count_as_running(self, turn: _Turn, sign: int) -> None:
        """`sign` is 1 at the turn's start, and -1 at its end."""
        self._running[turn.queue] += sign * turn.charge
        self._running_by_kind[turn.queue.is_low, turn.queue.is_large] += sign * turn.charge
        self._cache_share += sign * turn.cache_share
        for prefix in turn.cost.prefixes:
            self._cache.count_use(prefix, sign)
