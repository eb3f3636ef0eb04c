import httpx
import pytest

from sayso.operation import metrics
from sayso.operation.settings import Settings
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from sayso.server.app import create_app
from sayso.server.backend import Health, Served
from sayso.server.catalog.catalog import Catalog


class Local:
    """One replica behind the API. Setting `error` makes every call raise it."""

    def __init__(self, replica):
        self.replica = replica
        self.error = None

    async def decide(self, requests, seconds):
        if self.error and len(requests) > 1:
            return [self.error] * len(requests)
        await self.provenance()
        return await self.replica.decide(requests, seconds)

    async def provenance(self):
        if self.error:
            raise self.error
        return self.replica.provenance

    async def questions(self):
        await self.provenance()
        return self.replica.questions()

    async def health(self):
        return Health(status="ok", backend=(await self.provenance()).engine)


def app_for(backend, settings, record=metrics.discard, **more):
    return create_app(Catalog({settings.name: Served(backend, record)}, settings, record), settings, record, **more)


@pytest.fixture
async def backend(checkpoint):
    from sayso.runtime.engines.transformers.engine import TransformersEngine

    settings = Settings(model="example/jade")
    engine = TransformersEngine(checkpoint.weights, settings, "cpu")
    yield (local := Local(Replica(checkpoint, engine, settings, Limits())))
    local.replica.close()


@pytest.fixture
def settings():
    return {}


@pytest.fixture
async def client(backend, settings):
    app = app_for(backend, Settings(model="example/jade", **settings))
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://sayso") as client:
        yield client


@pytest.fixture
def ask(client):
    def ask(questions, state="The parcel was late.", **fields):
        return client.post(
            "/v1/systemone", json={"model": "jev-latest", "state": state, "questions": questions, **fields}
        )

    return ask
