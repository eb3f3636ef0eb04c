"""The Serve applications of benchmarks/variants.py."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import fastapi
from ray import serve

from sayso.core.decision import Outcome, Request
from sayso.errors import SaysoError
from sayso.operation.settings import Settings
from sayso_cluster import app, names
from sayso_cluster.app import REQUESTS_PER_GATEWAY, REQUESTS_PER_REPLICA
from sayso_cluster.gateway.deployment import Gateway
from sayso_cluster.gateway.replicas import Replicas
from sayso_cluster.worker.deployment import Worker


class InstantWorker(Worker):
    engine = "InstantEngine"

    async def _load(self, settings: Settings, rank: int, *arguments: Any) -> Any:
        from benchmarks import instant

        return instant.replica_on(getattr(instant, self.engine)(), settings, *arguments)


class PacedWorker(InstantWorker):
    engine = "PacedEngine"


class CachingWorker(InstantWorker):
    engine = "CachingEngine"


class UnroutedReplicas(Replicas):
    """Leaves the choice of replica to Ray."""

    async def decide(self, requests: Sequence[Request], seconds: float | None) -> list[Outcome]:
        reply = await self._methods["decide"].remote(requests, seconds)
        if isinstance(reply, SaysoError):
            raise reply
        return reply

    async def _wants_replicas(self) -> bool:
        return True


class UnroutedGateway(Gateway):
    replicas_class = UnroutedReplicas


class EmptyReplica:
    async def __call__(self, body: bytes) -> bytes:
        return b"{}"


class EmptyGateway:
    def __init__(self, replica: Any) -> None:
        self._replica = replica

    def __serve_build_asgi_app__(self) -> fastapi.FastAPI:
        api = fastapi.FastAPI()

        @api.post("/v1/systemone")
        async def forward(request: fastapi.Request) -> fastapi.Response:
            return fastapi.Response(await self._replica.remote(await request.body()))

        return api


def empty(settings: Settings) -> serve.Application:
    replica = serve.deployment(num_replicas=settings.replicas, max_ongoing_requests=REQUESTS_PER_REPLICA)
    gateway = serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=REQUESTS_PER_GATEWAY)
    return gateway(serve.ingress()(EmptyGateway)).bind(replica(EmptyReplica).bind())


def swapped(settings: Settings, **parts: Any) -> serve.Application:
    with mock.patch.multiple(app, **parts):
        return app.build(settings.model_dump())


@mock.patch.object(app, "Worker", PacedWorker)
def paced_catalog(settings: Settings) -> dict[str, serve.Application]:
    models = {names.application(name): app.assemble_model(own) for name, own in settings.catalog.items()}
    return models | {names.APPLICATION: app.assemble_gateways(settings)}


def by_name(variant: str, settings: Settings) -> dict[str, serve.Application]:
    return paced_catalog(settings) if settings.models else {names.APPLICATION: APPLICATIONS[variant](settings)}


APPLICATIONS = {
    "sayso": partial(swapped, Worker=Worker),
    "ray-router": partial(swapped, Gateway=UnroutedGateway, _ROUTER={}),
    "instant": partial(swapped, Worker=InstantWorker),
    "paced": partial(swapped, Worker=PacedWorker),
    "caching": partial(swapped, Worker=CachingWorker),
    "empty": empty,
}
