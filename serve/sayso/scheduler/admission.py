"""Lets in only as many states as the cache can hold until their questions run.

In a burst, prefix requests would otherwise evict each other, and every question would compute its state again.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

# Shares of the engine's cache: for all who are waiting for a first answer, and the most that one of them is charged.
ROOM = 0.75
LARGEST = 0.375


class Admission:
    def __init__(self) -> None:
        self._taken = 0.0
        # First come, first served: only the head of the queue waits for room.
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, share: float) -> AsyncIterator[Callable[[], None]]:
        """Waits for room. Yields a function that gives it back early."""
        share = min(share, LARGEST)
        if share:
            async with self._queue:
                while self._taken + share > ROOM:
                    self._freed.clear()
                    await self._freed.wait()
                self._taken += share

        def release() -> None:
            nonlocal share
            self._taken, share = self._taken - share, 0.0
            self._freed.set()

        try:
            yield release
        finally:
            release()
