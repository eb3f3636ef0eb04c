"""One model's replicas, as a gateway sees them. Each request is one Ray call."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from sayso.core.decision import Outcome, Provenance, Request
from sayso.core.saved import SavedQuestion
from sayso.errors import EngineError, OverloadedError, SaysoError, UnavailableError
from sayso.operation.metrics import Recorder
from sayso.server.backend import Health
from sayso_cluster.gateway import batches
from sayso_cluster.gateway.dispatch import ALL_FULL, NO_REPLICA, Dispatcher, ReplicaDiedError
from sayso_cluster.gateway.ledger import Ticket

HEALTH_SECONDS = 5.0


class Replicas:
    """The API's `Backend` in a cluster. `engine_name` is what /health says until a replica has been heard from."""

    def __init__(self, engine: DeploymentHandle[Any], engine_name: str, record: Recorder) -> None:
        self._deployment, self._engine_name = engine.deployment_id, engine_name
        self._methods = {
            name: engine.options(method_name=name, request_serialization="pickle", response_serialization="pickle")
            for name in ("decide", "describe", "questions", "health")
        }
        self._dispatcher = Dispatcher(self._deployment, self._send, record)
        self._provenance: Provenance | None = None

    async def decide(self, requests: Sequence[Request], seconds: float) -> list[Outcome]:
        return await batches.decide(self._dispatcher, requests, seconds)

    async def provenance(self) -> Provenance:
        """A replica is asked each time if there is one, because another revision may have replaced it."""
        try:
            if self._dispatcher.roster.offered or not self._provenance:
                return await self._describe()
        except (OverloadedError, UnavailableError):
            if not self._provenance:
                raise
        return self._provenance

    async def questions(self) -> list[SavedQuestion]:
        found: list[SavedQuestion] = await self._ask_any("questions")
        return found

    async def health(self) -> Health:
        # Any call to the replicas would wake a cluster that has scaled to zero.
        if not self._dispatcher.roster.offered and not await self._wants_replicas():
            return Health(status="idle", backend=self._provenance.engine if self._provenance else self._engine_name)
        try:
            return Health(status="ok", backend=(await self._describe()).engine)
        except OverloadedError:
            if self._provenance:
                return Health(status="ok", backend=self._provenance.engine)
            raise UnavailableError(NO_REPLICA) from None

    async def _wants_replicas(self) -> bool:
        """Only Serve's controller can tell a model that has scaled to zero from one whose replicas have died."""
        try:
            status = await asyncio.wait_for(asyncio.to_thread(serve.status), HEALTH_SECONDS)
            engine = status.applications[self._deployment.app_name].deployments[self._deployment.name]
        except (TimeoutError, KeyError, RayError):
            raise UnavailableError(NO_REPLICA) from None
        return engine.status not in ("HEALTHY", "DOWNSCALING") or any(s != "STOPPING" for s in engine.replica_states)

    async def _describe(self) -> Provenance:
        provenance: Provenance = await self._ask_any("describe")
        self._provenance, self._dispatcher.shares_prefixes = provenance, provenance.shares_prefixes
        return provenance

    async def _ask_any(self, method: str) -> Any:
        try:
            return (await asyncio.wait_for(self._dispatcher.call(method), HEALTH_SECONDS))[0]
        except (TimeoutError, EngineError):
            raise UnavailableError(NO_REPLICA) from None

    async def _send(self, ticket: Ticket, method: str, *arguments: object) -> Any:
        """Makes the Ray call, and turns Ray's errors into Sayso's."""
        try:
            response: Any = self._methods[method].remote(*arguments, ticket=ticket)
            try:
                reply = await response
            except asyncio.CancelledError:
                response.cancel()
                raise
        except RayActorError:
            # Ray itself sends a call elsewhere if its replica was dead before it arrived.
            raise ReplicaDiedError(NO_REPLICA) from None
        except BackPressureError:
            raise OverloadedError(ALL_FULL) from None
        except DeploymentUnavailableError:
            raise UnavailableError(NO_REPLICA) from None
        if isinstance(reply, SaysoError):
            raise reply
        return reply
