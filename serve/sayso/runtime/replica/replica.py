"""One loaded model. The library, the server without Ray and the cluster all answer through this."""

import asyncio
import dataclasses
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from sayso.core.decision import Origin, Outcome, Provenance, Readout, Request, Result, Usage, Work
from sayso.core.saved import SavedQuestion
from sayso.errors import OUT_OF_TIME, OverloadedError, RequestError, SaysoError
from sayso.operation import metrics
from sayso.operation.reloading import Reloader
from sayso.operation.settings import ModelSettings
from sayso.operation.tracing import Tracer, tracer_for
from sayso.runtime.engines import load_engine
from sayso.runtime.engines.base import Engine, Export, Job, Output
from sayso.runtime.engines.replies import check_outputs
from sayso.runtime.formats import open_checkpoint, with_fits
from sayso.runtime.formats.planner import Checkpoint, Plan, distinct_prompts
from sayso.runtime.health import HealthState
from sayso.runtime.prompts import Cost, Prompt, with_salt
from sayso.runtime.replica import probe
from sayso.runtime.replica.identity import provenance_of
from sayso.runtime.replica.quality import Quality
from sayso.runtime.replica.recovery import Recovery
from sayso.runtime.replica.repeats import Repeats
from sayso.runtime.replica.watchdog import Watchdog
from sayso.runtime.scheduler.limits import Limits
from sayso.runtime.scheduler.scheduler import OnStart, Scheduler

T = TypeVar("T")

# Up to this size, handing a request to a thread takes longer than tokenizing it.
_INLINE_BYTES = 8192
# The states of one batch that run at once. With more, it could use up its tenant's quota of requests.
_RUNNING_STATES = 256


class Replica:
    """`name` identifies it in headers and metrics."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        engine: Engine,
        settings: ModelSettings,
        limits: Limits,
        name: str = "local",
        record: metrics.Recorder = metrics.discard,
    ) -> None:
        self.checkpoint, self.engine, self.provenance = checkpoint, engine, provenance_of(checkpoint, engine, settings)
        self._name, self._model, self._record = name, settings.name, record
        self._repeats = Repeats(int(settings.repeat_cache_mib * 2**20))
        self._watchdog = Watchdog(engine, checkpoint.prompts(probe.of_text(checkpoint))[0], limits, record)
        run = Recovery(self._watchdog, record).run
        self.scheduler = Scheduler(engine, run, limits, checkpoint.weights.shares_prefixes)
        self._gauges: asyncio.Task[None] | None = None
        self._settings, self._quality = settings, Quality(record)
        self._quality.expect(checkpoint.calibration.loaded if checkpoint.calibration else ())
        # A server starts this and the reports. The library does neither.
        self.reloader = Reloader("fits", self._use_fits, record)
        self.tracer: Tracer | None = None

    @classmethod
    async def load(
        cls,
        settings: ModelSettings,
        limits: Limits,
        name: str = "local",
        record: metrics.Recorder = metrics.discard,
        export: Export | None = None,
    ) -> Self:
        """Returns only after the engine has answered a real question, with the adapter and an image if it has those."""
        checkpoint = open_checkpoint(settings)
        if not settings.is_remote:
            # This refuses a context that is too short, before the wait for the weights.
            probe.for_start(checkpoint)
        engine, weights = await load_engine(checkpoint.weights, checkpoint.writer.tokenizer, settings, export)
        try:
            checkpoint = dataclasses.replace(checkpoint, weights=weights)
            if checkpoint.calibration:
                # Weights that had to be downloaded have their hash only now.
                checkpoint.calibration.file.check(checkpoint.provenance(engine.name))
            first = Job(checkpoint.prompts(probe.for_start(checkpoint)))
            # The first call pays for warming the engine up, so no watchdog times it.
            check_outputs(first, (await engine.run(first)).outputs)
            return cls(checkpoint, engine, settings, limits, name, record)
        except BaseException:
            engine.close()
            raise

    async def _use_fits(self, source: str | Path | None) -> None:
        """A request keeps the checkpoint that it began with. The caches hold nothing that a fit has touched."""
        settings = self._settings.model_copy(update={"calibration": source and str(source)})
        checkpoint = await asyncio.to_thread(with_fits, self.checkpoint, settings)
        provenance = await asyncio.to_thread(provenance_of, checkpoint, self.engine, settings)
        self.checkpoint, self.provenance = checkpoint, provenance
        self._quality.expect(checkpoint.calibration.loaded if checkpoint.calibration else ())

    async def decide(self, requests: Sequence[Request], seconds: float | None = None) -> list[Outcome]:
        """Answers a batch, within `seconds` if that is given. It raises only if the questions are at fault.

        Each state joins the queue once the one before it has started. So a batch of any size keeps the engine full,
        and is neither refused for the length of its own queue nor in the way of other requests.
        """
        if len(requests) == 1:
            return [await self._decide_one(requests[0], seconds)]
        outcomes: list[Outcome] = [OverloadedError(OUT_OF_TIME)] * len(requests)
        room = asyncio.Semaphore(_RUNNING_STATES)

        async def decide(index: int, started: asyncio.Event) -> None:
            try:
                outcomes[index] = await self._traced(requests[index], checkpoint, started.set)
            except SaysoError as error:
                outcomes[index] = error
            finally:
                started.set()
                room.release()

        checkpoint = await self._prepared_for(requests[0])
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                for index in range(len(requests)):
                    await room.acquire()
                    tasks.create_task(decide(index, started := asyncio.Event()))
                    await started.wait()
        return outcomes

    async def _decide_one(self, request: Request, seconds: float | None) -> Outcome:
        """One state needs no task. Its questions are checked apart only after a refusal, to see if they caused it."""
        try:
            async with asyncio.timeout(seconds):
                return await self._traced(request, self.checkpoint)
        except TimeoutError:
            return OverloadedError(OUT_OF_TIME)
        except RequestError as refusal:
            try:
                await self._prepared_for(request)
            except RequestError:
                raise refusal from None
            return refusal
        except SaysoError as error:
            return error

    async def _prepared_for(self, request: Request) -> Checkpoint:
        questions_alone = dataclasses.replace(request, state="", images=())
        return await _off_loop_if_large(self.checkpoint.prepared_for, questions_alone)

    async def _traced(self, request: Request, checkpoint: Checkpoint, on_start: OnStart = None) -> Result:
        if not (self.tracer and request.trace):
            return await self._decide(request, checkpoint, on_start)
        attributes = {"sayso.model": self._model, "sayso.replica": self._name}
        record = partial(self.tracer.record_work, request.trace, time.time_ns(), attributes)
        try:
            record(result := await self._decide(request, checkpoint, on_start))
        except (SaysoError, asyncio.CancelledError) as error:
            record(error)
            raise
        return result

    async def _decide(self, request: Request, checkpoint: Checkpoint, on_start: OnStart) -> Result:
        """Takes one state through its four stages."""
        self._watchdog.raise_if_out()
        began = time.monotonic()
        with self.scheduler.admitting(request):
            # Plan: write each question's prompts.
            plans = _salted(await _off_loop_if_large(checkpoint.plans, request), request.tenant)
            prompts, planned = distinct_prompts(plans), time.monotonic()
            if request.operation == "warm":
                return await self._warm(request, plans, planned - began)
            # Schedule and run: the prompts that are no repeats wait for their turn, and then go to the engine.
            repeated = self._repeats.find(prompts)
            done = await self.scheduler.run(request, [each for each in prompts if each not in repeated], on_start)
        self._repeats.add(done.outputs)
        outputs, computed, fits = repeated | done.outputs, done.computed_tokens, checkpoint.calibration
        usage = Usage(Cost.of(prompts).tokens(), len(plans), computed, max(0, sum(map(len, prompts)) - computed))
        chunks, engine = sum(o.chunks for o in outputs.values()), time.monotonic() - planned - done.waited_seconds
        work = Work(planned - began, done.waited_seconds, engine, chunks, done.prefix_requests, len(repeated))

        # Calibrate: turn the engine's outputs into probabilities, and judge those by their fits.
        asked = plans if request.operation == "answer" else []
        found = [plan.answer([outputs[prompt] for prompt in plan.prompts]) for plan in asked]
        needs_readouts = request.with_readouts or any(output.estimated for output in outputs.values())
        result = self._result(
            tuple(p for p, _ in found),
            usage,
            work,
            readouts=tuple(_readout(plan, outputs) for plan in asked) if needs_readouts else (),
            verdicts=tuple(verdict for _, verdict in found),
            features=outputs[prompts[0]].features if request.operation == "features" else (),
            fits_sha256=fits.file_sha256 if fits else None,
            origin=Origin(self._model, self.provenance.model_sha256, fits.file.sha256 if fits else None),
        )
        if fits and asked:
            self._quality.add(request, result)
        return result

    async def _warm(self, request: Request, plans: list[Plan], preparation: float) -> Result:
        """Puts each question's state in the cache. Some formats write the state differently for each type."""
        began, shares, warmed = time.monotonic(), self.provenance.shares_prefixes, []
        computed, prefix_requests, waited = 0, 0, 0.0
        for prompt in (plan.prompts[0] for plan in plans):
            done = await self.scheduler.run(request, [prompt] if shares else [])
            length = len(prompt.prefix.tokens if self.provenance.prompt_layout == "state-first" else prompt.suffix)
            warmed.append((length, max(0, length - done.computed_tokens) if shares else 0))
            computed, prefix_requests = computed + done.computed_tokens, prefix_requests + done.prefix_requests
            waited += done.waited_seconds
        usage = Usage(max(length for length, _ in warmed), 0, computed, sum(cached for _, cached in warmed))
        work = Work(preparation, waited, time.monotonic() - began - waited, 0, prefix_requests, 0)
        return self._result((), usage, work, warmed=tuple(warmed))

    def _result(self, probabilities: tuple[list[float], ...], usage: Usage, work: Work, **more: Any) -> Result:
        model = self.provenance
        result = Result(
            probabilities, usage, work, self._name, self._model, model.format, model.shares_prefixes, **more
        )
        metrics.record_work(self._record, result)
        return result

    @property
    def health(self) -> HealthState:
        return self._watchdog.state(self.scheduler.speed.tokens_per_second)

    async def describe(self) -> Provenance:
        """Raises `EngineError` if this replica cannot answer."""
        await self._watchdog.check()
        return self.provenance

    def questions(self) -> list[SavedQuestion]:
        return fits.saved_questions(self._model) if (fits := self.checkpoint.calibration) else []

    def start_reports(self, traces_url: str | None = None) -> None:
        self.tracer = tracer_for(traces_url, "sayso-replica")
        self._gauges = asyncio.create_task(self._keep_gauges())

    async def _keep_gauges(self) -> None:
        read_load, model = self.scheduler.backlog.meter(), self.provenance
        revision = model.revision or model.release_id or "none"
        while True:
            self._record(metrics.MODEL_INFO, 1, self._name, revision, model.format, model.engine)
            self._record(metrics.TOKENS_IN_FLIGHT, read_load().tokens, self._name)
            self._quality.report()
            await asyncio.sleep(metrics.GAUGE_SECONDS)

    def close(self) -> None:
        if self._gauges:
            self._gauges.cancel()
        if self.tracer:
            self.tracer.close()
        self.reloader.close()
        self._watchdog.close()
        self.engine.close()


def _salted(plans: list[Plan], tenant: str) -> list[Plan]:
    if not tenant:
        return plans
    prompts = distinct_prompts(plans)
    salted = dict(zip(prompts, with_salt(prompts, tenant), strict=True))
    return [dataclasses.replace(plan, prompts=[salted[prompt] for prompt in plan.prompts]) for plan in plans]


async def _off_loop_if_large(tokenize: Callable[[Request], T], request: Request) -> T:
    texts = request.state, [(q.kind, q.instructions, q.options) for q in request.questions]
    if not request.images and len(pickle.dumps(texts)) <= _INLINE_BYTES:
        return tokenize(request)
    return await asyncio.to_thread(tokenize, request)


def _readout(plan: Plan, outputs: Mapping[Prompt, Output]) -> Readout:
    scale, own = plan.scale, [outputs[prompt] for prompt in plan.prompts]
    tokens = tuple(prompt.labels[at] for prompt in plan.prompts for at in outputs[prompt].estimated)
    if scale.isolated:
        estimated = [at for at, output in enumerate(own) if output.estimated]
    else:
        estimated = sorted({at for output in own for at in output.estimated})
    logprobs = list(scale.merge(plan.readings(own)))
    return Readout(logprobs, list(scale.bias) or [0.0] * len(logprobs), scale.temperature, tuple(estimated), tokens)
