"""Sends rows that have the same questions through a server's batch route, if it has one."""

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from sayso.client import transport as client
from sayso.core import documents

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
    # It is called if the server is too busy for any of the rows.
    slow_down: Callable[[], None]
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

    async def ask(self, request: dict[str, Any], slow_down: Callable[[], None]) -> Answered | None:
        if not self._has_route or request.keys() != {"model", "state", "questions"}:
            return None
        common = {"model": request["model"], "questions": request["questions"]}
        if (key := documents.line(common)) not in self._open:
            self._open[key] = _Bundle(slow_down)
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
                answered = await self._post(common, bundle) or answered
        finally:
            for reply, each in zip(bundle.replies, answered, strict=True):
                if not reply.done():
                    reply.set_result(each)

    async def _post(self, common: dict[str, Any], bundle: _Bundle) -> list[Answered | None] | None:
        body = documents.line(common | {"states": bundle.states})
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as reply:
                content = await reply.read()
        except aiohttp.ClientError:
            return None
        except TimeoutError:
            # The same rows may well be answered in time when each has the whole timeout.
            bundle.slow_down()
            self._give_up(logging.WARNING, "The server did not answer a batch in time")
            return None
        if reply.status in client.BUSY:
            bundle.slow_down()
        if reply.status in (*client.BUSY, *client.REQUEST_AT_FAULT) or reply.status >= 500:
            return None
        try:
            results = json.loads(content)["results"] if reply.status == 200 else []
            replicas = reply.headers.get("x-sayso-replica", "").split(",")
            if any(isinstance(r.get("error"), dict) and r["error"].get("status") in client.BUSY for r in results):
                bundle.slow_down()
            return [
                (result, replicas) if isinstance(result.get("answers"), dict) else None
                for result, _ in zip(results, bundle.states, strict=True)
            ]
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            self._give_up(logging.INFO, "The server has no batch route of Sayso's shape")
            return None

    def _give_up(self, level: int, reason: str) -> None:
        if self._has_route:
            logging.getLogger("sayso").log(level, "%s, so each row is sent alone from now on.", reason)
        self._has_route = False

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
