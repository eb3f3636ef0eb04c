"""A pipeline as one named replica that reports its work, in a cluster or alone."""

import asyncio
import dataclasses

from sayso import metrics
from sayso.decision import Provenance, Request, Result
from sayso.pipeline import Pipeline


class Service:
    def __init__(self, pipeline: Pipeline, replica: str, model: str, record: metrics.Recorder) -> None:
        self.pipeline = pipeline
        self._replica, self._model, self._record = replica, model, record
        self._gauges = asyncio.create_task(self._keep_gauges())

    async def decide(self, request: Request) -> Result:
        result = dataclasses.replace(await self.pipeline.decide(request), replica=self._replica, model=self._model)
        metrics.record_work(self._record, result)
        return result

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
        self._gauges.cancel()
        self.pipeline.engine.close()
