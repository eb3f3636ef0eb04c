"""The library's entry point: one model in this process, without Ray."""

import asyncio
import atexit
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

import uvloop

from sayso.client.background import BackgroundLoop
from sayso.client.base import BaseDecider, Found, Images, RowResult, probe
from sayso.client.pacing import Pace
from sayso.core.answers import Decision, Features, decision_of
from sayso.core.decision import Provenance, Request, Result
from sayso.core.image_sources import InlineImages, read_sources
from sayso.core.requests import StateRequest, SystemOneRequest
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
        self._background = BackgroundLoop(self, uvloop.new_event_loop, survives_fork=False)
        self._replica = self._background.first(partial(Replica.load, parsed, Limits()))
        atexit.register(self.close)

    @property
    def provenance(self) -> Provenance:
        return self._replica.provenance

    def questions(self) -> list[SavedQuestion]:
        return self._replica.questions()

    async def _decide(self, query: SystemOneRequest, images: Images) -> Decision:
        return cast(Decision, await self._read(query, images))

    async def _decide_many(self, requests: list[Request]) -> list[Decision | SaysoError]:
        return cast(list[Decision | SaysoError], await self._results(requests))

    async def _together(self, queries: list[StateRequest], pace: Pace) -> Found:
        found: Found = {}
        with suppress(RequestError):
            async with pace.turn(len(queries)):
                results = await self._results([query.to_request() for query in queries])
            found = {id(q): each for q, each in zip(queries, results, strict=True) if not isinstance(each, SaysoError)}
        for _ in found:
            pace.answered(None)
        return found

    async def _alone(self, query: StateRequest, pace: Pace) -> RowResult:
        try:
            async with pace.turn():
                result = await self._read(query)
        except RequestError as error:
            return error
        except EngineError as error:
            # If this probe fails too, the row is not to blame.
            await self._read(probe(has_questions="noul" in self.provenance.supported_types))
            return error
        pace.answered(None)
        return result

    async def _read(self, query: StateRequest, images: Images = ()) -> Decision | Features:
        request = await query.with_images(InlineImages(self.provenance.max_images), {})
        if not isinstance(images, list | tuple | Mapping | None) or images:
            request = request.changed(images=await asyncio.to_thread(read_sources, images, self.provenance.max_images))
        [result] = await self._results([request])
        if isinstance(result, SaysoError):
            raise result
        return result

    async def _results(self, requests: list[Request]) -> list[RowResult]:
        outcomes = await self._replica.decide(requests, self.settings.deadline_seconds)
        return [self._result(r, o) if isinstance(o, Result) else o for r, o in zip(requests, outcomes, strict=True)]

    def _result(self, request: Request, result: Result) -> Decision | Features:
        if not request.questions:
            return Features(result.features, result.origin)
        return decision_of(self.provenance.model, request, result)

    async def _release(self) -> None:
        self._replica.close()
