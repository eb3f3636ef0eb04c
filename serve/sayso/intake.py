"""A replica's queue. It starts only as much work as will end well within the deadline, and refuses what waits long.

So all that an overloaded engine computes is still wanted when it is done.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from cachetools import LRUCache

from sayso.decision import Request
from sayso.engines.protocol import Prompt
from sayso.errors import OverloadedError
from sayso.images import MAX_REQUEST_PIXELS

# Shares of the deadline: the work that runs at once, and the longest wait for a start.
RUNNING_SHARE = 1 / 8
WAITING_SHARE = 1 / 4
# The low-priority work that runs at once, which is what a live request can find ahead of it.
LOW_SECONDS = 0.1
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
        self._live, self._low = _Lane(), _Lane()
        self._recent_tokens = self._recent_seconds = 0.0
        self._states: LRUCache[bytes, bool] = LRUCache(1024)

    @contextmanager
    def room(self, request: Request) -> Iterator[None]:
        """Refuses at once, before anything is tokenized or decoded."""
        lane, pixels = self._lane(request), sum(image.pixels for image in request.images)
        is_behind = lane.waiting and time.monotonic() - lane.waiting[0].since > self._waiting_seconds / 2
        is_full = lane.requests >= MAX_REQUESTS or lane.waiting_tokens > MAX_WAITING_TOKENS
        if is_behind or is_full or lane.pixels + pixels > MAX_PIXELS:
            raise _overloaded(request)
        lane.requests, lane.pixels = lane.requests + 1, lane.pixels + pixels
        try:
            yield
        finally:
            lane.requests, lane.pixels = lane.requests - 1, lane.pixels - pixels

    @asynccontextmanager
    async def turn(self, request: Request, prompts: list[Prompt], *, shares_prefixes: bool) -> AsyncIterator[None]:
        if not prompts:
            yield
            return
        lane, job = self._lane(request), _Job(self._cost(prompts, shares_prefixes), time.monotonic())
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
            yield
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

    def _learn(self, job: _Job) -> None:
        self._recent_tokens = _MEMORY * self._recent_tokens + job.ahead + job.tokens
        self._recent_seconds = _MEMORY * self._recent_seconds + time.monotonic() - job.since

    def _start_some(self) -> None:
        rate = self._recent_tokens / self._recent_seconds if self._recent_seconds else None
        self._start(self._live, rate * self._running_seconds if rate else FIRST_TOKENS, at_least=2)
        if not self._live.running:
            self._start(self._low, (rate or 0) * LOW_SECONDS, at_least=1)

    def _start(self, lane: _Lane, window: float, at_least: int) -> None:
        while lane.waiting and lane.running < MAX_RUNNING:
            job = lane.waiting[0]
            # A huge request takes its turns in the engine in parts, so others may run beside it.
            charge = min(job.tokens, window / at_least)
            if lane.running >= at_least and (not window or lane.running_tokens + charge > window):
                return
            lane.waiting.popleft()
            job.charge, job.ahead, job.since = charge, lane.running_tokens, time.monotonic()
            lane.waiting_tokens -= job.tokens
            lane.running, lane.running_tokens = lane.running + 1, lane.running_tokens + charge
            job.started.set()


def _overloaded(request: Request) -> OverloadedError:
    why = "has no time to spare for a low-priority key" if request.low_priority else "is full"
    return OverloadedError(f"The server {why}. Try again shortly.")
