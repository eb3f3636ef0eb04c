"""Sends rows that have the same questions through a server's batch route, if it has one."""

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from sayso.core import documents
from sayso.tools import client

# Several bundles are in flight at once, so the server has work while one bundle's rows are being written.
MOST_STATES = 32
_MOST_ANSWERS = 1024
_MOST_BYTES = 2**20
# How long the first row waits for others.
_WAIT_SECONDS = 0.002

# A row's System One response, and the replicas that answered its bundle.
Answered = tuple[Any, list[str]]


@dataclass(slots=True, eq=False)
class _Bundle:
    states: list[Any] = field(default_factory=list)
    size: int = 0
    replies: list[asyncio.Future[Answered | None]] = field(default_factory=list)


class Bundler:
    """It never retries or blames. A row that gets no answer here is sent alone, and that request names the cause."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._has_route = True
        # By the JSON of all that its rows have in common, the bundle that is being filled.
        self._open: dict[bytes, _Bundle] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def ask(self, request: dict[str, Any]) -> Answered | None:
        if not self._has_route or request.keys() != {"model", "state", "questions"}:
            return None
        common = {"model": request["model"], "questions": request["questions"]}
        if (key := documents.line(common)) not in self._open:
            self._open[key] = _Bundle()
            self._tasks.add(task := asyncio.create_task(self._send(key, self._open[key], common)))
            task.add_done_callback(self._tasks.discard)
        bundle = self._open[key]
        bundle.states.append(request["state"])
        reply: asyncio.Future[Answered | None] = asyncio.get_running_loop().create_future()
        bundle.replies.append(reply)
        bundle.size += len(documents.line(request["state"]))
        if (
            len(bundle.states) >= min(MOST_STATES, _MOST_ANSWERS / len(request["questions"]))
            or bundle.size > _MOST_BYTES
        ):
            del self._open[key]
        return await reply

    async def _send(self, key: bytes, bundle: _Bundle, common: dict[str, Any]) -> None:
        await asyncio.sleep(_WAIT_SECONDS)
        if self._open.get(key) is bundle:
            del self._open[key]
        answered: list[Answered | None] = [None] * len(bundle.states)
        try:
            if len(bundle.states) > 1 and self._has_route:
                answered = await self._post(common, bundle.states) or answered
        finally:
            for reply, each in zip(bundle.replies, answered, strict=True):
                if not reply.done():
                    reply.set_result(each)

    async def _post(self, common: dict[str, Any], states: list[Any]) -> list[Answered | None] | None:
        body = documents.line(common | {"states": states})
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as reply:
                content = await reply.read()
        except aiohttp.ClientError:
            return None
        except TimeoutError:
            # The same rows may well be answered in time when each has the whole timeout.
            self._has_route = False
            return None
        if reply.status in (*client.BUSY, *client.REQUEST_AT_FAULT) or reply.status >= 500:
            return None
        try:
            results = json.loads(content)["results"] if reply.status == 200 else []
            replicas = reply.headers.get("x-sayso-replica", "").split(",")
            return [
                (result, replicas) if isinstance(result.get("answers"), dict) else None
                for result, _ in zip(results, states, strict=True)
            ]
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            # The server has no such route, or has one of another shape.
            self._has_route = False
            return None

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
