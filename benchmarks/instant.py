"""Engines that compute nothing, so that what is measured is everything around it."""

import asyncio
from typing import Any

from cachetools import LRUCache

from benchmarks.simulate import CACHE_TOKENS
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.base import Output
from sayso.runtime.engines.completions import CompletionEngine
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.prompts import Prompt
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits

PACED_TOKENS_A_SECOND = 6000


class InstantEngine(CompletionEngine):
    """It poses as a hybrid model that needs a prefix request, which is the longest way through a replica."""

    name = "instant"
    cache_tokens = 1_000_000

    def __init__(self) -> None:
        super().__init__(max_labels=128, snapshot_unit=16)

    def footprint(self, tokens: int) -> float:
        return tokens / self.cache_tokens

    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        computed = len(prompt.suffix if self._has_prefix(prompt) else prompt)
        self.turnover += computed / self.cache_tokens
        return Output([-8.0] * len(prompt.labels), computed_tokens=computed)

    def _has_prefix(self, prompt: Prompt) -> bool:
        # A prefix request has one label.
        return len(prompt.labels) != 1

    def close(self) -> None:
        pass


class PacedEngine(InstantEngine):
    """It computes one prompt after another at a fixed speed, on a clock and not on a core. Nothing is taken back."""

    speed = PACED_TOKENS_A_SECOND
    _free_at = 0.0

    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        reply, now = await super().complete(prompt), asyncio.get_running_loop().time()
        self._free_at = max(self._free_at, now) + reply.computed_tokens / self.speed
        await asyncio.sleep(self._free_at - now)
        return reply


class CachingEngine(PacedEngine):
    """It poses as an attention-only model that keeps whole states. It is slow, so that two cores can feed sixteen."""

    speed, cache_tokens = 1500, CACHE_TOKENS

    def __init__(self) -> None:
        super().__init__()
        self.snapshot_unit = None
        self._states: LRUCache[bytes, int] = LRUCache(self.cache_tokens, getsizeof=int)

    def _has_prefix(self, prompt: Prompt) -> bool:
        had = prompt.prefix.key in self._states
        self._states[prompt.prefix.key] = len(prompt.prefix.tokens)
        return had


def replica_on(engine: InstantEngine, settings: ModelSettings, limits: Limits, *more: Any) -> Replica:
    return Replica(open_checkpoint(settings), engine, settings, limits, *more)
