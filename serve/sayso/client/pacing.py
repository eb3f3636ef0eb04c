"""Keeps a server busy without flooding it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

R = TypeVar("R")

INITIAL_LIMIT = 4
PER_REPLICA = 64
# A fast model needs a longer queue, from which it can fill its batches with rows of like length.
QUICK_PER_REPLICA, _QUICK_SECONDS = 256, 0.5
MAX_LIMIT = 1024
# Rows that are read ahead, for each one in flight, so that a slow row does not idle the replicas.
AHEAD = 4
# Several batches are in flight at once, so the server has work while one batch's rows are being written.
MAX_BATCH = 32
# More requests in flight only lengthen a queue that is already this long, and more work is lost on a stop.
_SLOW_SECONDS = 5.0


class Pace:
    """Limits one call's rows in flight. The limit grows by one with each quick answer, and halves on a busy reply."""

    def __init__(self, max_limit: int | None) -> None:
        self._max_limit = max_limit
        self.limit = max_limit or INITIAL_LIMIT
        self.answered_at: float | None = None
        # This is false once the server has shown that it has no usable batch route.
        self.sends_batches = True
        self._replicas: set[str] = set()
        self._in_flight = self._halvings = 0
        self._last_seconds = 0.0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @property
    def batch_size(self) -> int:
        return max(1, min(MAX_BATCH, self.limit // 2)) if self.sends_batches else 1

    @asynccontextmanager
    async def turn(self, rows: int = 1) -> AsyncIterator[Callable[[], None]]:
        """Waits until there is room for these rows, and yields a function to call if the server was busy."""
        async with self._queue:
            while self._in_flight and self._in_flight + rows > self.limit:
                self._freed.clear()
                await self._freed.wait()
        self._in_flight += rows
        loop, halvings = asyncio.get_running_loop(), self._halvings
        began = loop.time()

        def slow_down() -> None:
            # Requests that were sent together halve the limit only once.
            if halvings == self._halvings:
                self.limit, self._halvings = max(1, self.limit // 2), halvings + 1

        try:
            yield slow_down
        finally:
            self._last_seconds = loop.time() - began
            self._in_flight -= rows
            self._freed.set()

    def answered(self, replicas: str | None) -> None:
        """`replicas` names those that answered, with commas between them."""
        self.answered_at = time.monotonic()
        if len(self._replicas) < MAX_LIMIT:
            self._replicas.update((replicas or "").split(","))
        if self._last_seconds < _SLOW_SECONDS or self.limit < INITIAL_LIMIT * len(self._replicas):
            each = QUICK_PER_REPLICA if self.sends_batches and self._last_seconds < _QUICK_SECONDS else PER_REPLICA
            self.limit = min(self.limit + 1, self._max_limit or min(MAX_LIMIT, each * len(self._replicas)))


async def all_or_none(calls: Iterable[Awaitable[R]]) -> list[R]:
    """It is `asyncio.gather`, except that the first failure cancels the other calls."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
