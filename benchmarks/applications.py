"""The Serve applications of benchmarks/variants.py."""

from functools import partial
from typing import Any

import fastapi
from ray import serve

from sayso.core.decision import Request, Result
from sayso.errors import SaysoError
from sayso.settings import Settings
from sayso_cluster.app import REQUESTS_PER_GATEWAY, REQUESTS_PER_REPLICA, assemble
from sayso_cluster.gateway.deployment import Gateway
from sayso_cluster.worker.deployment import Worker


class InstantWorker(Worker):
    engine = "InstantEngine"

    async def _load(self, settings: Settings, rank: int, *arguments: Any) -> Any:
        from benchmarks import instant

        return instant.replica_on(getattr(instant, self.engine)(), settings, *arguments)


class PacedWorker(InstantWorker):
    engine = "PacedEngine"


class UnroutedGateway(Gateway):
    """Leaves the choice of replica to Ray."""

    async def decide(self, request: Request) -> Result:
        reply = await self._methods["decide"].remote(request)
        if isinstance(reply, SaysoError):
            raise reply
        return reply

    async def _wants_replicas(self) -> bool:
        return True


class EmptyReplica:
    async def __call__(self, body: bytes) -> bytes:
        return b"{}"


class EmptyGateway:
    def __init__(self, replica: Any) -> None:
        self._replica = replica

    def __serve_build_asgi_app__(self) -> fastapi.FastAPI:
        app = fastapi.FastAPI()

        @app.post("/v1/systemone")
        async def forward(request: fastapi.Request) -> fastapi.Response:
            return fastapi.Response(await self._replica.remote(await request.body()))

        return app


def empty(settings: Settings) -> serve.Application:
    replica = serve.deployment(num_replicas=settings.replicas, max_ongoing_requests=REQUESTS_PER_REPLICA)
    gateway = serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=REQUESTS_PER_GATEWAY)
    return gateway(serve.ingress()(EmptyGateway)).bind(replica(EmptyReplica).bind())


APPLICATIONS = {
    "sayso": assemble,
    "ray-router": partial(assemble, front=UnroutedGateway, by_state=False),
    "instant": partial(assemble, worker=InstantWorker),
    "paced": partial(assemble, worker=PacedWorker),
    "empty": empty,
}
