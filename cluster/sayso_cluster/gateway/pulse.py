"""Tells a replica that is stuck from one that is slow. Ray's health checks take longer than clients wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from cachetools import LRUCache

from sayso_cluster.gateway.ledger import Ledger

# A replica that has answered nothing for this long is asked whether it is getting on, and has this long to say so.
QUIET_SECONDS = 1.0
REPLY_SECONDS = 2.0


class Pulses:
    def __init__(self, ledger: Ledger, ask: Callable[[str], Awaitable[bool]]) -> None:
        """`ask` returns whether the replica's engine is late."""
        self._ledger, self._ask = ledger, ask
        self._heard_at: LRUCache[str, float] = LRUCache(4096)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._stuck: set[str] = set()

    def heard(self, replica: str) -> None:
        self._heard_at[replica] = time.monotonic()

    def is_stuck(self, replica: str) -> bool:
        """The last finding. A call also starts to find out anew, so a waiting request keeps calling."""
        if not self._ledger.knows(replica):
            # Ray has withdrawn it, so it cannot be asked.
            return True
        if replica not in self._tasks and time.monotonic() - self._heard_at.get(replica, 0) > QUIET_SECONDS:
            self._tasks[replica] = asyncio.create_task(self._examine(replica))
        return replica in self._stuck

    async def _examine(self, replica: str) -> None:
        """It stays shunned until it is well or gone."""
        try:
            while self._ledger.knows(replica) and await self._is_late(replica):
                self._stuck.add(replica)
                self._ledger.shun(replica)
                await asyncio.sleep(QUIET_SECONDS)
            if replica in self._stuck:
                self._ledger.pardon(replica)
            self.heard(replica)
        finally:
            self._stuck.discard(replica)
            del self._tasks[replica]

    async def _is_late(self, replica: str) -> bool:
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                return await self._ask(replica)
        except Exception:
            # Ray's errors for an actor that cannot be reached are of several classes.
            return True
