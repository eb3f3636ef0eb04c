"""A pipeline as one named replica that queues, watches and reports its work, in a cluster or alone."""

import asyncio
import dataclasses
import logging
from functools import partial

from sayso import metrics
from sayso.core.decision import Provenance, Request, Result
from sayso.replica.pipeline import Pipeline
from sayso.scheduler.intake import WAITING_SHARE, Intake
from sayso.settings import Settings

# An engine is stalled once it has been silent for so many deadlines, and at least this long.
STALL_DEADLINES = 1.5
STALL_SECONDS = 15.0


class Service:
    def __init__(self, pipeline: Pipeline, replica: str, settings: Settings, record: metrics.Recorder) -> None:
        self.pipeline = pipeline
        self._replica, self._model, self._deadline, self._record = replica, settings.name, settings.deadline, record
        self._intake = Intake(self._deadline)
        stall = max(STALL_SECONDS, STALL_DEADLINES * self._deadline)
        watching = pipeline.watchdog.watch(stall, pipeline.probe, self._note_stall)
        self._tasks = [asyncio.create_task(self._keep_gauges()), asyncio.create_task(watching)]

    async def decide(self, request: Request) -> Result:
        turn = partial(self._intake.turn, request, shares_prefixes=self.pipeline.provenance.shares_prefixes)
        with self._intake.room(request):
            result = await self.pipeline.decide(request, turn)
        result = dataclasses.replace(result, replica=self._replica, model=self._model)
        metrics.record_work(self._record, result)
        return result

    def is_late(self) -> bool:
        return self.pipeline.watchdog.is_late(WAITING_SHARE * self._deadline)

    def _note_stall(self) -> None:
        self._record(metrics.ENGINE_FAULTS, 1, "stalled")
        logging.getLogger("sayso").warning("Engine fault (stalled): it has work, and answers none of it.")

    async def describe(self) -> Provenance:
        """Only a replica that can answer does."""
        await self.pipeline.check()
        return self.pipeline.provenance

    async def _keep_gauges(self) -> None:
        read_load, model = self.pipeline.backlog.meter(), self.pipeline.provenance
        revision = model.revision or model.release_id or "none"
        while True:
            self._record(metrics.MODEL_INFO, 1, self._replica, revision, model.format, model.engine)
            self._record(metrics.TOKENS_IN_FLIGHT, read_load().tokens, self._replica)
            await asyncio.sleep(metrics.GAUGE_SECONDS)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.pipeline.engine.close()
