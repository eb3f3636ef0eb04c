"""The engine deployment: one replica for each GPU, each share of the cores, or each remote server."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import serve

from sayso.core.decision import Outcome, Provenance, Request
from sayso.core.saved import SavedQuestion
from sayso.errors import SaysoError
from sayso.operation.metrics import Recorder
from sayso.operation.settings import Settings
from sayso.runtime.calibration.file import Calibration
from sayso.runtime.calibration.source import followed_file, open_fits
from sayso.runtime.engines.base import Export
from sayso.runtime.health import HealthState
from sayso.runtime.scheduler.limits import Limits
from sayso_cluster import exporter
from sayso_cluster.copies import Copy
from sayso_cluster.following import follow, last_good
from sayso_cluster.head import Head
from sayso_cluster.worker.leases import lease
from sayso_cluster.worker.sharing import take_share, turn_to_load

if TYPE_CHECKING:
    from sayso.runtime.replica.replica import Replica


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


class Worker:
    """In each method, `ticket` is for the router. Errors are returned, because Ray logs raised ones as faults."""

    async def __init__(self, settings: Settings, fits_file: Path | None, first_core: int) -> None:  # type: ignore[misc]
        self._first_core = first_core
        context, record = serve.get_replica_context(), exporter.recorder(settings.name)
        rank, limits = context.rank.local_rank if context.rank else 0, Limits.for_server(settings.deadline)
        self._fits = Copy(settings.head, fits_file) if settings.head and fits_file else None
        # Ray hands `user_config` over only after this call, and the model's precision cannot change by then.
        configured = (context._deployment_config.user_config or {}).get("calibration")
        if not settings.calibration and (later := fits_file or followed_file(configured) or configured):
            settings = await _in_precision_of(later, self._fits, settings)
        with keeping_log_files():
            self._replica = await self._load(settings, rank, limits, context.replica_id.unique_id, record)
        if settings.head:
            await asyncio.to_thread(Head(settings.head).check_model, settings.name, self._replica.checkpoint)
        if fits_file:
            await follow(self._replica.reloader, self._fits or fits_file, has_fallback=bool(settings.calibration))
        self._replica.start_reports(settings.traces_url)
        self._read_load = self._replica.scheduler.backlog.meter()

    async def _load(self, settings: Settings, rank: int, limits: Limits, name: str, record: Recorder) -> "Replica":
        from sayso.runtime.replica.replica import Replica

        if settings.is_remote:
            mine = settings.model_copy(update={"engine_url": [await lease(settings.engine_url)]})
            return await Replica.load(mine, limits, name, record)
        async with turn_to_load(settings):
            export = Export(settings.name, through_ray=True)
            return await Replica.load(take_share(settings, rank, self._first_core), limits, name, record, export)

    async def reconfigure(self, config: Mapping[str, Any]) -> None:
        """Ray calls this with the deployment's `user_config`, before the first request and after each change."""
        setting = config.get("calibration")
        await follow(self._replica.reloader, followed_file(setting) or setting)

    async def decide(
        self, requests: Sequence[Request], seconds: float | None, ticket: None = None
    ) -> list[Outcome] | SaysoError:
        if self._fits:
            await self._fits.catch_up(self._replica.reloader.apply)
        try:
            return await self._replica.decide(requests, seconds)
        except SaysoError as error:
            return error

    async def describe(self, ticket: None = None) -> Provenance | SaysoError:
        try:
            return await self._replica.describe()
        except SaysoError as error:
            return error

    async def questions(self, ticket: None = None) -> list[SavedQuestion]:
        return self._replica.questions()

    async def health(self, ticket: None = None) -> HealthState:
        return self._replica.health

    async def check_health(self) -> None:
        await self._replica.describe()
        # The chart's startup probe waits for this file. Ray first calls this once the model and its fits have loaded.
        if file := os.environ.get("SAYSO_READY_FILE"):
            Path(file).touch()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return dataclasses.asdict(self._read_load())

    async def close(self) -> None:
        self.__del__()

    def __del__(self) -> None:
        # Ray calls this itself, and then again when the object is collected.
        if replica := self.__dict__.pop("_replica", None):
            replica.close()


async def _in_precision_of(fits: Path | str, copy: Copy | None, settings: Settings) -> Settings:
    """These fits are applied once the model has loaded. The version that the running replicas use comes first."""
    from sayso.runtime.replica.precision import dtype_of

    kept, place = await last_good("fits", fits), str(copy.path if copy else fits)
    file = Calibration.parse(kept, place) if kept else (await asyncio.to_thread(open_fits, place)).file
    return settings.model_copy(update={"dtype": dtype_of(file, settings)})
