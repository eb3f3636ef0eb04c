"""Prefix first, single flight.

A hybrid model resumes only from a checkpoint of its recurrent layers, and a request leaves one only
near its own end. So a cold state goes through the engine alone before any question about it.
"""

import asyncio
import dataclasses
from collections import OrderedDict
from dataclasses import dataclass

from sayso.core.prompts import Prefix, Prompt
from sayso.engines.base import Engine

# A prefix request costs an engine step, so it must stand to save at least this many tokens.
MIN_SAVING = 128
# A state is trusted to be cached until this share of the cache may have been written, or used by other states, since
# its last use. Doubting it costs an engine step; trusting it wrongly costs the whole state for every question.
TRUSTED_SHARE = 0.5


@dataclass(slots=True)
class _Flight:
    task: asyncio.Task[int]
    callers: int = 0
    charged: bool = False


@dataclass(frozen=True, slots=True)
class _Sighting:
    turnover: float
    footprint: float


class Prefixes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._flights: dict[bytes, _Flight] = {}
        # The states that are trusted, the longest unused first, and the sum of their footprints.
        self._seen: OrderedDict[bytes, _Sighting] = OrderedDict()
        self._held = 0.0

    async def ensure(self, prompt: Prompt, questions: int) -> int:
        """Returns once the prompt's state is cached, with the tokens computed on this caller's account."""
        key, length = prompt.prefix.key, self._checkpoint(prompt.prefix)
        if key not in self._flights and (length * max(questions - 1, 1) < MIN_SAVING or self._is_warm(key)):
            return 0
        return await self._join(prompt, length)

    async def warm(self, prompt: Prompt) -> int:
        """As `ensure`, on any engine and whatever is believed of the state."""
        length = self._checkpoint(prompt.prefix) if self._engine.snapshot_unit else len(prompt.prefix.tokens)
        return await self._join(prompt, length) if length else 0

    async def _join(self, prompt: Prompt, length: int) -> int:
        if (key := prompt.prefix.key) not in self._flights:
            self._flights[key] = _Flight(asyncio.create_task(self._compute(prompt, length)))
        flight = self._flights[key]
        flight.callers += 1
        try:
            computed = await asyncio.shield(flight.task)
        finally:
            flight.callers -= 1
            if not flight.callers:
                # Only the last caller's leaving drops the work.
                flight.task.cancel()
                del self._flights[key]
        charged, flight.charged = flight.charged, True
        return 0 if charged else computed

    def observe(self, prefix: Prefix, cached_tokens: int) -> None:
        """Corrects the hint by what the engine reported for a question."""
        if length := self._checkpoint(prefix):
            if cached_tokens < length:
                self._forget(prefix.key)
            elif prefix.key in self._seen:
                # Only then: a later chunk or a repeat can hit a longer checkpoint, not the state's.
                self._remember(prefix)

    def _checkpoint(self, prefix: Prefix) -> int:
        unit = self._engine.snapshot_unit
        return len(prefix.tokens) // unit * unit if unit else 0

    def _is_warm(self, key: bytes) -> bool:
        self._forget_doubtful()
        return key in self._seen

    def _remember(self, prefix: Prefix) -> None:
        self._forget(prefix.key)
        self._seen[prefix.key] = sighting = _Sighting(self._engine.turnover, self._engine.footprint(len(prefix.tokens)))
        self._held += sighting.footprint
        # So the hints are bounded by the size of the engine's cache.
        self._forget_doubtful()

    def _forget(self, key: bytes) -> None:
        if sighting := self._seen.pop(key, None):
            self._held -= sighting.footprint

    def _forget_doubtful(self) -> None:
        while self._seen:
            key, oldest = next(iter(self._seen.items()))
            if self._held - oldest.footprint + self._engine.turnover - oldest.turnover < TRUSTED_SHARE:
                return
            self._forget(key)

    async def _compute(self, prompt: Prompt, length: int) -> int:
        # One token past the checkpoint is the least that leaves it behind.
        images = prompt.prefix.images
        # An image cannot be cut, and it ends less than a unit later.
        last = max(length, len(images.tokens) - 1) if images else length
        state = dataclasses.replace(prompt.prefix, tokens=prompt.prefix.tokens[:last])
        request = Prompt(state, [prompt.tokens[last]], prompt.labels[:1])
        reply = await self._engine.score(request, request.labels, keep=True)
        if self._engine.snapshot_unit:
            self._remember(prompt.prefix)
        return len(request) - reply.cached_tokens
