"""Notices an engine that has work and makes no progress. vLLM's own check sees only a dead process."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from sayso.core.prompts import Prompt, distinct_tokens
from sayso.engines.base import Engine, Reply
from sayso.errors import EngineError

TICK_SECONDS = 0.5
# An engine is late when it has been silent so many times longer than its next answer should take, and this long.
LATENESS = 3
LATE_SECONDS = 2.0
# The most that an engine computes in a step, beyond one long prompt.
_BATCH_TOKENS = 16_384
_MEMORY_SECONDS = 30.0


class Watchdog:
    """It stands in for the engine, and so sees every call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pending: dict[object, Prompt] = {}
        # Since the last answer, if work was pending then or has come since. A caller's leaving does not end it.
        self._silent_since: float | None = None
        self._silent_ticks = 0
        self._is_late = self._is_stalled = False
        self._recent_seconds = self._recent_tokens = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def score(self, prompt: Prompt, labels: Sequence[int], *, keep: bool = False) -> Reply:
        self._pending[call := object()] = prompt
        self._silent_since = self._silent_since or time.monotonic()
        try:
            reply = await self._engine.score(prompt, labels, keep=keep)
            self._heard(len(prompt) - reply.cached_tokens)
            return reply
        except Exception:
            self._heard(0)
            raise
        finally:
            del self._pending[call]

    def _heard(self, tokens: int) -> None:
        now = time.monotonic()
        if tokens:
            seconds = now - (self._silent_since or now)
            kept = math.exp(-seconds / _MEMORY_SECONDS)
            self._recent_seconds = kept * self._recent_seconds + seconds
            self._recent_tokens = kept * self._recent_tokens + tokens
        self._silent_since = now if len(self._pending) > 1 else None
        self._silent_ticks, self._is_late, self._is_stalled = 0, False, False

    def is_late(self, at_most: float) -> bool:
        """A suspicion, which only sends requests elsewhere. After `at_most` seconds any silence is late."""
        if self._silent_since is None:
            return False
        allowed, prompts = at_most, list(self._pending.values())
        if self._recent_tokens and prompts:
            tokens = min(distinct_tokens(prompts), max(map(len, prompts)) + _BATCH_TOKENS)
            allowed = min(at_most, LATENESS * tokens * self._recent_seconds / self._recent_tokens)
        # It stays so when its callers leave, until it answers.
        self._is_late |= time.monotonic() - self._silent_since > max(LATE_SECONDS, allowed)
        return self._is_late

    def raise_if_stalled(self) -> None:
        if self._is_stalled:
            raise EngineError(f"The engine has had work and no answer for {self._silent_ticks * TICK_SECONDS:.0f} s.")

    async def watch(self, seconds: float, probe: Callable[[], Awaitable[object]], on_stall: Callable[[], None]) -> None:
        """Runs until it is cancelled. It counts its own ticks, so a machine's sleep is no stall."""
        # The start's probe paid for warming the engine up.
        self._recent_seconds = self._recent_tokens = 0.0

        async def ask() -> None:
            with suppress(EngineError):
                await probe()

        probing: asyncio.Task[None] | None = None
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                if self._silent_since is None:
                    continue
                self._silent_ticks += 1
                if not self._pending and (probing is None or probing.done()):
                    # Its callers left unanswered. Only an answer can tell an idle engine from a frozen one.
                    self._silent_since, probing = time.monotonic(), asyncio.create_task(ask())
                if self._silent_ticks * TICK_SECONDS > seconds and not self._is_stalled:
                    self._is_stalled = True
                    on_stall()
        finally:
            if probing:
                probing.cancel()
