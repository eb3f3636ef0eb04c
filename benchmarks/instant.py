"""Engines that compute nothing, so that what is measured is everything around it."""

import asyncio
from typing import Any

from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.base import Output
from sayso.runtime.engines.completions import CompletionEngine
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.prompts import Prompt
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits

_CACHE_TOKENS = 1_000_000
PACED_TOKENS_A_SECOND = 6000


class InstantEngine(CompletionEngine):
    """It poses as a hybrid model that needs a prefix request, which is the longest way through a replica."""

    name = "instant"

    def __init__(self) -> None:
        super().__init__(max_labels=128, snapshot_unit=16)

    def footprint(self, tokens: int) -> float:
        return tokens / _CACHE_TOKENS

    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        # A prefix request has one label.
        computed = len(prompt if len(prompt.labels) == 1 else prompt.suffix)
        self.turnover += computed / _CACHE_TOKENS
        return Output([-8.0] * len(prompt.labels), computed_tokens=computed)

    def close(self) -> None:
        pass


class PacedEngine(InstantEngine):
    """It computes one prompt after another at a fixed speed, on a clock and not on a core. Nothing is taken back."""

    _free_at = 0.0

    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        reply, now = await super().complete(prompt), asyncio.get_running_loop().time()
        self._free_at = max(self._free_at, now) + reply.computed_tokens / PACED_TOKENS_A_SECOND
        await asyncio.sleep(self._free_at - now)
        return reply


def replica_on(engine: InstantEngine, settings: ModelSettings, limits: Limits, *more: Any) -> Replica:
    return Replica(open_checkpoint(settings), engine, settings, limits, *more)
