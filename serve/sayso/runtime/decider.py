"""The library's entry point: one model in this process, without Ray."""

import asyncio
import atexit
import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sayso.client.background import BackgroundLoop
from sayso.client.base import BaseDecider, Images
from sayso.core.answers import Decision, answers, decision_of
from sayso.core.decision import Provenance, Request, Result
from sayso.core.image_sources import read_sources
from sayso.errors import SaysoError
from sayso.operation.settings import DeciderSettings


class Decider(BaseDecider):
    """Loads a checkpoint and answers questions about states.

    `model` is a hub name, a folder or an s3:// URL. `settings` are the model settings of docs/settings.md, such as
    `engine`, `revision` and `dtype`. A call has no deadline unless `deadline_seconds` is given.
    One Decider serves any number of threads and event loops, but not a forked process.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        from sayso.runtime.replica.replica import Replica
        from sayso.runtime.scheduler.limits import Limits

        parsed = DeciderSettings.parse({"model": os.fspath(model), **settings})
        self._deadline = parsed.deadline_seconds
        self._background = BackgroundLoop(self, survives_fork=False)
        self._replica = self._background.first(partial(Replica.load, parsed, Limits()))
        atexit.register(self.close)

    @property
    def provenance(self) -> Provenance:
        return self._replica.provenance

    async def _decide_many(self, requests: list[Request | SaysoError]) -> list[Decision | SaysoError]:
        asked = [request for request in requests if isinstance(request, Request)]
        found = await self._replica.decide_many(asked, self._deadline) if asked else []
        decided = (self._decision(r, o) if isinstance(o, Result) else o for r, o in zip(asked, found, strict=True))
        return [next(decided) if isinstance(request, Request) else request for request in requests]

    def _decision(self, request: Request, result: Result) -> Decision:
        return decision_of(self.provenance.model, request, result, answers(request, result))

    async def _decide(self, request: Request, images: Images) -> Decision:
        if not isinstance(images, list | tuple | Mapping | None) or images:
            files = await asyncio.to_thread(read_sources, images, self.provenance.max_images)
            request = dataclasses.replace(request, images=files)
        return self._decision(request, await self._result(request))

    async def _result(self, request: Request) -> Result:
        async with self._within_deadline():
            return await self._replica.decide(request)

    async def _release(self) -> None:
        self._replica.close()


async def read_features(decider: Decider, request: Request) -> Sequence[float]:
    """Returns what a learned fit reads of a request's state. It is for `sayso learn`, and is not public."""
    request = dataclasses.replace(request, questions=(), wants_features=True)
    return (await decider._background.arun(partial(decider._result, request))).features
