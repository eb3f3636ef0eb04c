"""Keeps a replica's health. vLLM's own check sees only a dead process, and not one that hangs or answers wrongly."""

import asyncio
import math
import secrets
import time

from sayso.errors import BadReplyError, EngineError, SaysoError
from sayso.operation import metrics
from sayso.runtime.engines.base import Engine, Job, JobResult
from sayso.runtime.engines.replies import check_outputs
from sayso.runtime.health import HealthState
from sayso.runtime.prompts import Prompt, with_salt
from sayso.runtime.scheduler.limits import Limits

TICK_SECONDS = 0.5
# An engine is late once it has been silent for this many times as long as its work should take, and at least this long.
LATENESS = 3
LEAST_LATE_SECONDS = 2.0


class Watchdog:
    """Once a replica has started, every engine call goes through `run`.

    The `probe` is a prompt that a sound engine always answers.
    """

    def __init__(self, engine: Engine, probe: Prompt, limits: Limits, record: metrics.Recorder) -> None:
        self._engine, self._probe_prompt, self._limits, self._record = engine, probe, limits, record
        self._running: dict[Job, asyncio.Timeout] = {}
        # Since when the engine has owed an answer. A caller's leaving does not clear this; only an answer does.
        self._silent_since: float | None = None
        self._silent_ticks, self._progress = 0, engine.progress
        self._is_late = self._has_failed_probe = False
        # Why the replica is out. A stall ends with the engine's next answer, and a quarantine never ends.
        self._stall = self._quarantine = ""
        self._watching: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[EngineError | None] | None = None

    def state(self, tokens_per_second: float) -> HealthState:
        if self._stall or self._quarantine:
            return HealthState.OUT
        if self._silent_since is not None:
            tokens = sum(job.tokens for job in self._running)
            expected = tokens / tokens_per_second if tokens and tokens_per_second else math.inf
            allowed = max(LEAST_LATE_SECONDS, min(LATENESS * expected, self._limits.late_seconds))
            self._is_late |= time.monotonic() - self._silent_since > allowed
        return HealthState.SUSPECT if self._is_late or self._has_failed_probe else HealthState.READY

    def raise_if_out(self) -> None:
        if reason := self._quarantine or self._stall:
            raise EngineError(reason)

    async def check(self) -> None:
        """Raises `EngineError` if the replica cannot answer."""
        self.raise_if_out()
        await self._engine.check()
        if self._has_failed_probe and (failure := await self.probe()):
            raise EngineError(str(failure))

    async def run(self, job: Job) -> JobResult:
        """Returns the engine's result once its outputs have been checked."""
        self._silent_since = self._silent_since or time.monotonic()
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(None) as self._running[job]:
                result = await self._engine.run(job)
        except TimeoutError:
            raise EngineError(self._stall or "The engine did not answer.") from None
        except SaysoError:
            self._heard(owes_more=len(self._running) > 1)
            raise
        else:
            self._heard(owes_more=len(self._running) > 1)
        finally:
            del self._running[job]
        check_outputs(job, result.outputs)
        self._has_failed_probe = False
        return result

    def _heard(self, *, owes_more: bool) -> None:
        self._silent_since = time.monotonic() if owes_more else None
        self._silent_ticks, self._is_late, self._stall, self._progress = 0, False, "", self._engine.progress

    async def probe(self) -> EngineError | None:
        """Returns the error if the engine fails the probe. Callers that come together share one."""
        return await asyncio.shield(self._start_probe())

    def _start_probe(self) -> asyncio.Task[EngineError | None]:
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._send_probe())
        return self._probing

    async def _send_probe(self) -> EngineError | None:
        try:
            # Nothing is cached under a new salt, so no cache can hide a fault.
            await self.run(Job(with_salt([self._probe_prompt], secrets.token_hex(16))))
        except EngineError as error:
            self._has_failed_probe = True
            # An engine that gave no reply at all may be back in a moment. One that gave a wrong reply is not trusted.
            if isinstance(error, BadReplyError) and not self._quarantine:
                self._quarantine = f"This replica is quarantined. {error}"
                metrics.record_fault(self._record, "quarantined", error)
            return error
        return None

    async def _watch(self) -> None:
        """Runs while the engine owes an answer. It counts its own ticks, so a machine's sleep is not a stall."""
        while self._silent_since is not None:
            tokens, seconds = sum(job.tokens for job in self._running), self._silent_ticks * TICK_SECONDS
            if not self._running:
                # Its callers have left unanswered. Only an answer can tell an idle engine from a frozen one.
                self._silent_since = time.monotonic()
                self._start_probe()
            if not self._stall and seconds > self._limits.stall_seconds + tokens * self._limits.stall_seconds_per_token:
                self._stall = f"The engine has had work and no answer for {seconds:.0f} s."
                metrics.record_fault(self._record, "stalled", self._stall)
                for timeout in self._running.values():
                    timeout.reschedule(0)
            await asyncio.sleep(TICK_SECONDS)
            self._silent_ticks += 1
            if self._engine.progress != self._progress and self._running:
                self._heard(owes_more=True)
        self._silent_ticks = 0

    def close(self) -> None:
        for task in filter(None, (self._watching, self._probing)):
            task.cancel()
