"""The engine deployment: one pipeline for each GPU, each share of the cores, or each remote server."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from typing import TYPE_CHECKING

from ray import serve

from sayso import metrics
from sayso.core.decision import Provenance, Request, Result
from sayso.errors import SaysoError
from sayso.settings import Settings
from sayso_cluster import exporter
from sayso_cluster.worker.leases import lease
from sayso_cluster.worker.sharing import take_share, turn_to_load

if TYPE_CHECKING:
    from sayso.replica.pipeline import Pipeline


@contextmanager
def keeping_log_files() -> Iterator[None]:
    """Importing vLLM closes every log handler. A restarted controller stops each replica whose handler has no file."""
    handlers = logging.getLogger("ray.serve").handlers
    targets = {handler: handler.target for handler in handlers if isinstance(handler, MemoryHandler)}
    try:
        yield
    finally:
        for handler, target in targets.items():
            handler.setTarget(target)


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        from sayso.replica.service import Service

        context, record = serve.get_replica_context(), exporter.recorder(settings.name)
        with keeping_log_files():
            pipeline = await self._load_pipeline(settings, context.rank.local_rank if context.rank else 0, record)
        self._service = Service(pipeline, context.replica_id.unique_id, settings, record)
        self._read_load = pipeline.backlog.meter()

    async def _load_pipeline(self, settings: Settings, rank: int, record: metrics.Recorder) -> "Pipeline":
        from sayso.engines.base import Export
        from sayso.replica.pipeline import Pipeline

        if settings.is_remote:
            mine = settings.model_copy(update={"engine_url": [await lease(settings.engine_url)]})
            return await Pipeline.load(mine, record=record)
        async with turn_to_load(settings):
            return await Pipeline.load(take_share(settings, rank), Export(settings.name, through_ray=True), record)

    async def decide(self, request: Request, ticket: None = None) -> Result | SaysoError:
        """`ticket` is for the router. Errors are returned, since Ray logs raised ones as faults."""
        try:
            return await self._service.decide(request)
        except SaysoError as error:
            return error

    async def describe(self, ticket: None = None) -> Provenance | SaysoError:
        try:
            return await self._service.describe()
        except SaysoError as error:
            return error

    async def is_late(self, ticket: None = None) -> bool:
        return self._service.is_late()

    async def check_health(self) -> None:
        await self._service.describe()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return dataclasses.asdict(self._read_load())

    async def close(self) -> None:
        self.__del__()

    def __del__(self) -> None:
        # Ray calls this itself, and then again when the object is collected.
        if service := self.__dict__.pop("_service", None):
            service.close()
