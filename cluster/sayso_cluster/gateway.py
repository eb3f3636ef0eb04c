"""The gateway deployment: the HTTP API in front of the replicas, one Ray call for each request."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from sayso import metrics
from sayso.api.app import create_app
from sayso.decision import Provenance, Request, Result
from sayso.errors import EngineError, OverloadedError, SaysoError, UnanswerableError, UnavailableError
from sayso.settings import Settings
from sayso_cluster import exporter
from sayso_cluster.affinity import Affinity, affinity
from sayso_cluster.ledger import Ledger, Ticket

ATTEMPTS = 3
# How long a request waits for a replica to accept it. The SDKs give up after 10 s.
PLACEMENT_SECONDS = 5.0
HEALTH_SECONDS = 5.0
_NO_REPLICA = "No replica is ready. Try again shortly."
_NO_WORK = Affinity(b"", b"", 0, 0)


class Gateway:
    def __init__(self, settings: Settings, engine: DeploymentHandle[Any]) -> None:
        self._settings = settings
        self._decide = engine.options(
            method_name="decide", request_serialization="pickle", response_serialization="pickle"
        )
        self._describe = engine.options(method_name="describe")
        self._record = exporter.recorder(settings.name)
        self._ledger = Ledger()
        self._tickets: set[Ticket] = set()
        self._stopping = False
        self._provenance: Provenance | None = None
        # Only replicas open the checkpoint, so this is what they said last.
        self._shares_prefixes = True

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self, self._settings, self._record)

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
        while True:
            self._tickets.add(ticket := Ticket(self._ledger, key))
            try:
                return await self._attempt(method, ticket, args), ticket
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

    async def _attempt(self, method: DeploymentHandle[Any], ticket: Ticket, args: tuple[object, ...]) -> Any:
        response: Any = method.remote(*args, ticket=ticket)
        timer: asyncio.Handle

        def give_up_unless_running() -> None:
            nonlocal timer
            if ticket.is_running:
                # A replica that is full may yet send it back.
                timer = call_later(PLACEMENT_SECONDS, give_up_unless_running)
            else:
                deadline.reschedule(0)

        call_later = asyncio.get_running_loop().call_later
        try:
            async with asyncio.timeout(None) as deadline:
                timer = call_later(PLACEMENT_SECONDS, give_up_unless_running)
                try:
                    reply = await response
                except asyncio.CancelledError:
                    response.cancel()
                    raise
                finally:
                    timer.cancel()
        except (TimeoutError, DeploymentUnavailableError, BackPressureError) as error:
            if isinstance(error, BackPressureError) or any(other.is_running for other in self._tickets):
                raise OverloadedError("Every replica is full. Try again shortly.") from None
            raise UnavailableError(_NO_REPLICA) from None
        if isinstance(reply, SaysoError):
            raise reply
        return reply
