"""A replica's queue. It starts only as much work as will end well within the deadline, and refuses what waits long.

So all that an overloaded engine computes is still wanted when it is done.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial

from cachetools import LRUCache

from sayso.core.decision import Request
from sayso.core.images import MAX_REQUEST_PIXELS
from sayso.core.prompts import Prompt
from sayso.errors import OverloadedError
from sayso.scheduler.share import Budget

# Shares of the deadline: the work that runs at once, and the longest wait for a start.
RUNNING_SHARE = 1 / 8
WAITING_SHARE = 1 / 4
# The low-priority work that runs at once, which is what a live request can find ahead of it.
LOW_SECONDS = 0.1
# Requests of over half the running work have a lane of their own, so that they never shut small ones out.
LARGE_AT_ONCE = 2
# For each priority, waiting or running.
MAX_REQUESTS = 768
MAX_RUNNING = 256
MAX_PIXELS = 2 * MAX_REQUEST_PIXELS
MAX_WAITING_TOKENS = 2**22
# What runs at once until the first answer has shown the engine's speed.
FIRST_TOKENS = 16_384
# The weight that the past keeps with each answer.
_MEMORY = 0.9


@dataclass(slots=True, eq=False)
class _Job:
    tokens: int
    since: float
    started: asyncio.Event = field(default_factory=asyncio.Event)
    # What it counts as while it runs, and the tokens that were running when it started.
    charge: float = 0.0
    ahead: float = 0.0
    has_paused: bool = False


@dataclass(slots=True)
class _Lane:
    requests: int = 0
    pixels: int = 0
    waiting: deque[_Job] = field(default_factory=deque)
    waiting_tokens: int = 0
    running: int = 0
    running_tokens: float = 0.0


class Intake:
    def __init__(self, deadline: float) -> None:
        self._running_seconds, self._waiting_seconds = RUNNING_SHARE * deadline, WAITING_SHARE * deadline
        self._live, self._large, self._low = _Lane(), _Lane(), _Lane()
        self._idle = asyncio.Event()
        self._recent_tokens = self._recent_seconds = 0.0
        self._states: LRUCache[bytes, bool] = LRUCache(1024)

    @contextmanager
    def room(self, request: Request) -> Iterator[None]:
        """Refuses at once, before anything is tokenized or decoded."""
        lane, pixels = self._lane(request), sum(image.pixels for image in request.images)
        if self._is_behind(lane) or lane.requests >= MAX_REQUESTS or lane.pixels + pixels > MAX_PIXELS:
            raise _overloaded(request)
        lane.requests, lane.pixels = lane.requests + 1, lane.pixels + pixels
        try:
            yield
        finally:
            lane.requests, lane.pixels = lane.requests - 1, lane.pixels - pixels

    @asynccontextmanager
    async def turn(
        self, request: Request, prompts: list[Prompt], *, shares_prefixes: bool
    ) -> AsyncIterator[Budget | None]:
        if not prompts:
            yield None
            return
        lane, job = self._lane(request), _Job(self._cost(prompts, shares_prefixes), time.monotonic())
        if lane is self._live and job.tokens > self._window() / 2:
            lane = self._large
            if self._is_behind(lane):
                raise _overloaded(request)
        lane.waiting.append(job)
        lane.waiting_tokens += job.tokens
        self._start_some()
        try:
            if not job.started.is_set():
                try:
                    await asyncio.wait_for(job.started.wait(), self._waiting_seconds)
                except TimeoutError:
                    raise _overloaded(request) from None
            self._states.update((prefix.key, True) for prefix in {prompt.prefix for prompt in prompts})
            yield partial(self._spare_tokens, job) if request.low_priority else None
            self._learn(job)
        except asyncio.CancelledError:
            if job.started.is_set() and time.monotonic() - job.since > self._running_seconds:
                # It would have taken longer still.
                self._learn(job)
            raise
        finally:
            if job.started.is_set():
                lane.running, lane.running_tokens = lane.running - 1, lane.running_tokens - job.charge
            else:
                lane.waiting.remove(job)
                lane.waiting_tokens -= job.tokens
            self._start_some()

    def _lane(self, request: Request) -> _Lane:
        return self._low if request.low_priority else self._live

    def _cost(self, prompts: list[Prompt], shares_prefixes: bool) -> int:
        """A guess. The speed is measured in the same guesses, which makes up for a steady error."""
        if not shares_prefixes:
            return sum(map(len, prompts))
        cold = [prefix for prefix in {prompt.prefix for prompt in prompts} if prefix.key not in self._states]
        return sum(len(prefix.tokens) for prefix in cold) + sum(len(prompt.suffix) for prompt in prompts)

    def _is_behind(self, lane: _Lane) -> bool:
        waited = time.monotonic() - lane.waiting[0].since if lane.waiting else 0
        return waited > self._waiting_seconds / 2 or lane.waiting_tokens > MAX_WAITING_TOKENS

    def _learn(self, job: _Job) -> None:
        if not job.has_paused:
            self._recent_tokens = _MEMORY * self._recent_tokens + job.ahead + job.tokens
            self._recent_seconds = _MEMORY * self._recent_seconds + time.monotonic() - job.since

    def _rate(self) -> float:
        return self._recent_tokens / self._recent_seconds if self._recent_seconds else 0.0

    def _window(self) -> float:
        return self._rate() * self._running_seconds or FIRST_TOKENS

    async def _spare_tokens(self, job: _Job) -> float:
        while not self._idle.is_set():
            job.has_paused = True
            await self._idle.wait()
        return self._rate() * LOW_SECONDS

    def _start_some(self) -> None:
        self._start(self._live, self._window(), at_least=2)
        self._start(self._large, self._window(), at_least=LARGE_AT_ONCE)
        if self._live.running or self._large.running:
            self._idle.clear()
        else:
            self._idle.set()
            self._start(self._low, self._rate() * LOW_SECONDS, at_least=1)

    def _start(self, lane: _Lane, window: float, at_least: int) -> None:
        while lane.waiting and lane.running < (at_least if lane is self._large else MAX_RUNNING):
            job = lane.waiting[0]
            # A large request takes its turns in the engine in parts, so only some of it is ever ahead of another.
            charge = min(job.tokens, window / at_least)
            if lane.running >= at_least and (not window or lane.running_tokens + charge > window):
                return
            lane.waiting.popleft()
            ahead = self._live.running_tokens + self._large.running_tokens + self._low.running_tokens
            job.charge, job.ahead, job.since = charge, ahead, time.monotonic()
            lane.waiting_tokens -= job.tokens
            lane.running, lane.running_tokens = lane.running + 1, lane.running_tokens + charge
            job.started.set()


def _overloaded(request: Request) -> OverloadedError:
    why = "has no time to spare for a low-priority key" if request.low_priority else "is full"
    return OverloadedError(f"The server {why}. Try again shortly.")
