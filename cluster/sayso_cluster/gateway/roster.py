"""A gateway's view of the replicas' health. Ray's own health checks take longer than clients wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Hashable

from cachetools import LRUCache

from sayso.runtime.health import HealthState

# A replica that has answered nothing for this long is asked for its state, and has this long to reply.
QUIET_SECONDS = 1.0
REPLY_SECONDS = 2.0
# A replica that has failed a request is out for this long.
EJECTION_SECONDS = 10.0
_REMEMBERED_REPLICAS = 4096

_offered: dict[Hashable, frozenset[str]] = {}


def offer(deployment: Hashable, replicas: Collection[str]) -> None:
    """The router calls this. Ray builds the router, so it cannot be handed a roster."""
    _offered[deployment] = frozenset(replicas)


class Roster:
    """`ask` returns the state that a replica reports for itself."""

    def __init__(self, deployment: Hashable, ask: Callable[[str], Awaitable[HealthState]]) -> None:
        self._deployment, self._ask = deployment, ask
        self._heard_at: LRUCache[str, float] = LRUCache(_REMEMBERED_REPLICAS)
        # Ray may run the router in another thread, so what it reads is replaced whole, and never changed in place.
        self._ejected_until: dict[str, float] = {}
        self._suspects: frozenset[str] = frozenset()
        self._checks: dict[str, asyncio.Task[None]] = {}

    @property
    def offered(self) -> frozenset[str]:
        """The replicas to which Ray sends new requests."""
        return _offered.get(self._deployment, frozenset())

    def state(self, replica: str) -> HealthState:
        if replica in self._suspects:
            return HealthState.SUSPECT
        if self._ejected_until.get(replica, 0) > time.monotonic():
            return HealthState.OUT
        return HealthState.READY if replica in self.offered else HealthState.DRAINING

    def ready(self, tried: Collection[str]) -> list[str]:
        return [r for r in self.offered if r not in tried and self.state(r) is HealthState.READY]

    def candidates(self, tried: Collection[str], replicas: Collection[str]) -> Collection[str]:
        """Returns those of `replicas` that a request may go to. A replica that may be unwell is better than none."""
        return [r for r in self.ready(tried) if r in replicas] or [r for r in replicas if r not in tried] or replicas

    def eject(self, replica: str) -> None:
        now = time.monotonic()
        others = {other: until for other, until in self._ejected_until.items() if until > now}
        self._ejected_until = others | {replica: now + EJECTION_SECONDS}

    def heard(self, replica: str) -> None:
        self._heard_at[replica] = time.monotonic()

    def check_if_quiet(self, replica: str) -> None:
        if replica not in self._checks and time.monotonic() - self._heard_at.get(replica, 0) > QUIET_SECONDS:
            self._checks[replica] = asyncio.create_task(self._check(replica))

    async def _check(self, replica: str) -> None:
        """Asks until the replica is ready, or until Ray withdraws it, after which it cannot be asked."""
        try:
            while replica in self.offered and not await self._is_ready(replica):
                self._suspects |= {replica}
                await asyncio.sleep(QUIET_SECONDS)
            self.heard(replica)
        finally:
            self._suspects -= {replica}
            del self._checks[replica]

    async def _is_ready(self, replica: str) -> bool:
        try:
            return await asyncio.wait_for(self._ask(replica), REPLY_SECONDS) is HealthState.READY
        except Exception:
            # Ray and gRPC have errors of several classes for a replica that cannot be reached.
            return False
