"""What a replica does when its engine fails: it finds out whether the cache, the input or the engine is to blame."""

import asyncio
import dataclasses
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

from cachetools import LRUCache

from sayso import metrics
from sayso.core.prompts import Prefix, Prompt
from sayso.errors import BadReplyError, EngineError, UnanswerableError

T = TypeVar("T")
_REMEMBERED_STATES = 4096


class Quarantine:
    def __init__(self, probe: Callable[[], Awaitable[object]], record: metrics.Recorder) -> None:
        """`probe` asks a question that is known to be good, past every cache."""
        self._probe, self._record = probe, record
        self._reason: str | None = None
        self._has_failed_probe = False
        self._probing: asyncio.Task[EngineError | None] | None = None
        # The states that were answered only under a new salt. Their old entries may be poisoned.
        self._salts: LRUCache[bytes, str] = LRUCache(_REMEMBERED_STATES)

    def check(self) -> None:
        if self._reason:
            raise EngineError(f"This replica is quarantined. {self._reason}")

    async def recheck(self) -> None:
        """An engine that gave the last probe no reply is unwell until it answers one."""
        if self._has_failed_probe and (failure := await self._shared_probe()):
            raise EngineError(str(failure))

    async def run(self, prompts: list[Prompt], compute: Callable[[list[Prompt]], Awaitable[T]]) -> T:
        try:
            return await compute(salted(prompts, lambda key: self._salts.get(key)) if self._salts else prompts)
        except EngineError as error:
            first = error
        self.check()
        salt = secrets.token_hex(16)
        try:
            result = await compute(salted(prompts, lambda _: salt))
        except EngineError:
            raise await self._blame(first) from None
        self._salts.update((prompt.prefix.key, salt) for prompt in prompts)
        self._note("recovered", first)
        return result

    async def _blame(self, first: EngineError) -> EngineError:
        failure = await self._shared_probe()
        if failure is None:
            self._note("input", first)
            return UnanswerableError(f"{first} The engine fails on this request, and answers others.")
        if isinstance(failure, BadReplyError) and not self._reason:
            self._reason = str(first if isinstance(first, BadReplyError) else failure)
            self._note("quarantined", first)
        # An engine that gave no reply at all may be back in a moment.
        return first

    async def _shared_probe(self) -> EngineError | None:
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe_failure())
        return await asyncio.shield(self._probing)

    async def _probe_failure(self) -> EngineError | None:
        try:
            await self._probe()
        except EngineError as error:
            self._has_failed_probe = True
            return error
        self._has_failed_probe = False
        return None

    def _note(self, outcome: str, error: EngineError) -> None:
        self._record(metrics.ENGINE_FAULTS, 1, outcome)
        logging.getLogger("sayso").warning("Engine fault (%s): %s", outcome, error)


def salted(prompts: list[Prompt], salt: Callable[[bytes], str | None]) -> list[Prompt]:
    """`salt` takes a prefix's key, and returns None to leave it as it is."""
    prefixes: dict[Prefix, Prefix] = {}
    for prefix in {prompt.prefix for prompt in prompts}:
        prefixes[prefix] = dataclasses.replace(prefix, salt=new) if (new := salt(prefix.key)) else prefix
    return [dataclasses.replace(prompt, prefix=prefixes[prompt.prefix]) for prompt in prompts]
