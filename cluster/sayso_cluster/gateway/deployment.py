"""The gateway deployment: the HTTP API in front of the replicas, one Ray call for each request."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from fastapi import FastAPI
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from sayso import metrics
from sayso.api.app import create_app
from sayso.api.keys import Key
from sayso.core.decision import Provenance, Request, Result
from sayso.errors import EngineError, OverloadedError, SaysoError, UnanswerableError, UnavailableError
from sayso.settings import Settings
from sayso_cluster import exporter
from sayso_cluster.gateway.affinity import Affinity, affinity
from sayso_cluster.gateway.ledger import Ledger, Ticket
from sayso_cluster.gateway.pulse import QUIET_SECONDS, Pulses

ATTEMPTS = 3
# How long a request waits for a replica to accept it. The SDKs give up after 10 s.
PLACEMENT_SECONDS = 5.0
HEALTH_SECONDS = 5.0
_LOOK_SECONDS = 0.25
_NO_REPLICA = "No replica is ready. Try again shortly."
_NO_WORK = Affinity(b"", b"", 0, 0)


class _StuckError(Exception):
    """The request's replica is stuck, and another is not."""


class Gateway:
    def __init__(self, settings: Settings, engine: DeploymentHandle[Any], keys: Sequence[Key] = ()) -> None:
        self._settings, self._keys = settings, keys
        self._decide = engine.options(
            method_name="decide", request_serialization="pickle", response_serialization="pickle"
        )
        self._describe = engine.options(method_name="describe")
        self._is_late = engine.options(method_name="is_late")
        self._record = exporter.recorder(settings.name)
        self._ledger = Ledger()
        self._pulses = Pulses(self._ledger, self._take_pulse)
        self._tickets: set[Ticket] = set()
        self._stopping = False
        self._provenance: Provenance | None = None
        # Only replicas open the checkpoint, so this is what they said last.
        self._shares_prefixes = True

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self, self._settings, self._record, fixed_keys=self._keys)

    async def decide(self, request: Request) -> Result:
        began = time.perf_counter()
        key = affinity(request, shares_prefixes=self._shares_prefixes)
        reply: tuple[Result, Ticket] = await self._call(self._decide, key, request)
        result, ticket = reply
        self._shares_prefixes = result.shares_prefixes
        to = "by_load" if key.by_load else "home" if ticket.is_home else "spilled"
        metrics.record_routing(self._record, result, time.perf_counter() - began, to)
        return result

    async def provenance(self) -> Provenance:
        # Asked anew each time, since the replicas can be replaced by another revision.
        try:
            return await self._ask_any_replica()
        except (OverloadedError, UnavailableError):
            if self._provenance:
                return self._provenance
            raise

    async def health(self) -> str:
        try:
            return (await self._ask_any_replica()).engine
        except OverloadedError:
            if self._provenance:
                return self._provenance.engine
            raise UnavailableError(_NO_REPLICA) from None

    async def drain(self) -> None:
        """Refuses new requests, and returns once those in flight are answered."""
        self._stopping = True
        while self._tickets:
            await asyncio.sleep(0.05)

    async def _ask_any_replica(self) -> Provenance:
        try:
            async with asyncio.timeout(HEALTH_SECONDS):
                provenance: Provenance = (await self._call(self._describe, _NO_WORK))[0]
        except (TimeoutError, EngineError):
            raise UnavailableError(_NO_REPLICA) from None
        self._provenance, self._shares_prefixes = provenance, provenance.shares_prefixes
        return provenance

    async def _call(self, method: DeploymentHandle[Any], key: Affinity, *args: object) -> tuple[Any, Ticket]:
        """Decisions have no side effects, so a replica that fails is shunned and the next one is asked."""
        if self._stopping:
            raise UnavailableError("The server is stopping.")
        failed: list[str | None] = []
        moves = 0
        while True:
            self._tickets.add(ticket := Ticket(self._ledger, key))
            try:
                # A suspicion may be wrong, so it never fails a request: after its last move, that waits.
                return await self._attempt(method, ticket, args, may_move=moves < ATTEMPTS - 1), ticket
            except _StuckError:
                moves += 1
                self._record(metrics.ENGINE_FAULTS, 1, "moved")
            except UnanswerableError:
                raise
            except (EngineError, RayActorError) as error:
                if ticket.replica:
                    self._ledger.shun(ticket.replica)
                if ticket.replica in failed or len(failed) + 1 == ATTEMPTS:
                    raise (error if isinstance(error, EngineError) else UnavailableError(_NO_REPLICA)) from None
                failed.append(ticket.replica)
            finally:
                self._tickets.remove(ticket)
                ticket.close()

    async def _attempt(
        self, method: DeploymentHandle[Any], ticket: Ticket, args: tuple[object, ...], *, may_move: bool
    ) -> Any:
        loop, is_stuck = asyncio.get_running_loop(), False
        timer: asyncio.Handle

        def look(unplaced_since: float) -> None:
            nonlocal timer, is_stuck
            # A replica that is full may yet send it back.
            unplaced_since = loop.time() if ticket.is_running else unplaced_since
            if may_move and (replica := ticket.replica) and self._ledger.has_other(replica):
                is_stuck = self._pulses.is_stuck(replica)
            if is_stuck or loop.time() - unplaced_since > PLACEMENT_SECONDS:
                patience.reschedule(0)
            else:
                timer = loop.call_later(_LOOK_SECONDS, look, unplaced_since)

        try:
            async with asyncio.timeout(None) as patience:
                timer = loop.call_later(QUIET_SECONDS, look, loop.time())
                try:
                    reply = await _send(method, ticket, args)
                finally:
                    timer.cancel()
        except (TimeoutError, DeploymentUnavailableError, BackPressureError) as error:
            if is_stuck:
                raise _StuckError from None
            if isinstance(error, BackPressureError) or any(other.is_running for other in self._tickets):
                raise OverloadedError("Every replica is full. Try again shortly.") from None
            raise UnavailableError(_NO_REPLICA) from None
        if isinstance(reply, SaysoError):
            raise reply
        # Only the engine's own work shows that it runs.
        if isinstance(reply, Result) and reply.usage.computed_tokens:
            self._pulses.heard(reply.replica)
        return reply

    async def _take_pulse(self, replica: str) -> bool:
        with closing(Ticket(self._ledger, _NO_WORK, only=replica)) as ticket:
            return bool(await _send(self._is_late, ticket, ()))


async def _send(method: DeploymentHandle[Any], ticket: Ticket, args: tuple[object, ...]) -> Any:
    response: Any = method.remote(*args, ticket=ticket)
    try:
        return await response
    except asyncio.CancelledError:
        response.cancel()
        raise
