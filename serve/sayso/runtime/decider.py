"""The library's entry point: one model in this process, without Ray."""

import asyncio
import atexit
import dataclasses
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from sayso.client.background import BackgroundLoop
from sayso.client.base import BaseDecider, Images, RowResult, probe
from sayso.client.pacing import Pace
from sayso.core.answers import Decision, Features, answers, decision_of
from sayso.core.decision import Provenance, Request, Result
from sayso.core.image_sources import InlineImages, read_sources
from sayso.core.requests import StateRequest
from sayso.core.saved import SavedQuestion
from sayso.errors import EngineError, RequestError, SaysoError
from sayso.operation.settings import DeciderSettings


class Decider(BaseDecider):
    """Loads a checkpoint and answers questions about states.

    `model` is a hub name, a folder or an s3:// URL. `settings` are the model settings of docs/settings.md, such as
    `engine`, `revision` and `dtype`. A call has no deadline unless `deadline_seconds` is given.
    One Decider serves any number of threads and event loops, but not a forked process.

        with Decider("Mapika/decider-0.8b") as decider:
            decision = decider.decide("It arrived broken.", {"refund": Noul(instructions="Is a refund due?")})
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        from sayso.runtime.replica.replica import Replica
        from sayso.runtime.scheduler.limits import Limits

        self.settings = parsed = DeciderSettings.parse({"model": os.fspath(model), **settings})
        self._deadline = parsed.deadline_seconds
        self._background = BackgroundLoop(self, survives_fork=False)
        self._replica = self._background.first(partial(Replica.load, parsed, Limits()))
        atexit.register(self.close)

    @property
    def provenance(self) -> Provenance:
        return self._replica.provenance

    def questions(self) -> list[SavedQuestion]:
        return self._replica.questions()

    async def _decide_many(self, requests: list[Request]) -> list[Decision | SaysoError]:
        found = await self._replica.decide(requests, self._deadline)
        return [self._decision(r, o) if isinstance(o, Result) else o for r, o in zip(requests, found, strict=True)]

    async def _answer(self, query: StateRequest, pace: Pace) -> RowResult:
        try:
            async with pace.turn():
                result = await self._read(query)
        except RequestError as error:
            return error
        except EngineError as error:
            # If this probe fails too, the row is not to blame.
            await self._read(probe(has_questions=bool(self.provenance.max_options)))
            return error
        pace.answered(None)
        return result

    async def _read(self, query: StateRequest) -> Decision | Features:
        request = await query.with_images(InlineImages(self.provenance.max_images), {})
        if request.questions:
            return self._decision(request, await self._result(request))
        result = await self._result(dataclasses.replace(request, operation="features"))
        return Features(result.features, result.origin)

    def _decision(self, request: Request, result: Result) -> Decision:
        return decision_of(self.provenance.model, request, result, answers(request, result))

    async def _decide(self, request: Request, images: Images) -> Decision:
        if not isinstance(images, list | tuple | Mapping | None) or images:
            files = await asyncio.to_thread(read_sources, images, self.provenance.max_images)
            request = dataclasses.replace(request, images=files)
        return self._decision(request, await self._result(request))

    async def _result(self, request: Request) -> Result:
        async with self._within_deadline():
            [result] = await self._replica.decide([request])
        if isinstance(result, SaysoError):
            raise result
        return result

    async def _release(self) -> None:
        self._replica.close()
