"""The engine deployment: one pipeline for each GPU, or for each share of the cores."""

import asyncio
import dataclasses
from typing import TYPE_CHECKING

from ray import serve

from sayso import metrics
from sayso.decision import Provenance, Request, Result
from sayso.errors import SaysoError
from sayso.settings import Settings
from sayso_cluster import exporter
from sayso_cluster.sharing import take_share, turn_to_load

if TYPE_CHECKING:
    from sayso.pipeline import Pipeline


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        self._name = settings.name
        self._pipeline = await self._load_pipeline(settings, context.rank.local_rank if context.rank else 0)
        self._record = exporter.recorder(settings.name)
        self._read_load = self._pipeline.backlog.meter()
        self._gauges = asyncio.create_task(self._keep_gauges())

    async def _load_pipeline(self, settings: Settings, rank: int) -> "Pipeline":
        from sayso.pipeline import Pipeline

        async with turn_to_load(settings):
            return await Pipeline.load(take_share(settings, rank), export_as=settings.name)

    async def decide(self, request: Request, ticket: None = None) -> Result | SaysoError:
        """`ticket` is for the router. Errors are returned, since Ray logs raised ones as faults."""
        try:
            result = dataclasses.replace(await self._pipeline.decide(request), replica=self._id, model=self._name)
        except SaysoError as error:
            return error
        metrics.record_work(self._record, result)
        return result

    async def describe(self, ticket: None = None) -> Provenance | SaysoError:
        try:
            self._pipeline.engine.check()
        except SaysoError as error:
            return error
        return self._pipeline.provenance

    async def check_health(self) -> None:
        self._pipeline.engine.check()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return dataclasses.asdict(self._read_load())

    async def _keep_gauges(self) -> None:
        read_load, model = self._pipeline.backlog.meter(), self._pipeline.provenance
        revision = model.revision or model.release_id or "none"
        while hasattr(self, "_pipeline"):
            self._record(metrics.MODEL_INFO, 1, self._id, revision, model.format, model.engine)
            self._record(metrics.TOKENS_IN_FLIGHT, read_load().tokens, self._id)
            await asyncio.sleep(exporter.GAUGE_SECONDS)

    async def close(self) -> None:
        self.__del__()

    def __del__(self) -> None:
        # Ray calls this itself, and then again when the object is collected.
        if pipeline := self.__dict__.pop("_pipeline", None):
            pipeline.engine.close()
