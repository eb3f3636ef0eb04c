"""One loaded model. The library, the server without Ray and the cluster all answer through this."""

import asyncio
import dataclasses
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from sayso.core.decision import Origin, Outcome, Provenance, Request, Result, Usage, Work
from sayso.core.saved import SavedQuestion
from sayso.errors import DeadlineError, SaysoError, UnanswerableError
from sayso.operation import metrics
from sayso.operation.reloading import Reloader
from sayso.operation.settings import ModelSettings
from sayso.operation.tracing import Tracer, tracer_for
from sayso.runtime.engines import load_engine
from sayso.runtime.engines.base import Engine, Export, Job, Output
from sayso.runtime.engines.replies import check_outputs
from sayso.runtime.formats import open_checkpoint, with_fits
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.planner import Checkpoint, distinct_prompts
from sayso.runtime.health import HealthState
from sayso.runtime.prompts import Prompt, with_salt
from sayso.runtime.replica import precision, probe
from sayso.runtime.replica.identity import provenance_of
from sayso.runtime.replica.quality import Quality
from sayso.runtime.replica.recovery import Recovery
from sayso.runtime.replica.repeats import Repeats
from sayso.runtime.replica.results import Labelled, result_of
from sayso.runtime.replica.watchdog import Watchdog
from sayso.runtime.scheduler.limits import Limits
from sayso.runtime.scheduler.scheduler import OnStart, Scheduler

T = TypeVar("T")

# Up to this size, handing a request to a thread takes longer than tokenizing it.
_INLINE_SIZE = 8192
# The states of one batch that run at once. With more, it could use up its tenant's quota of requests.
_RUNNING_STATES = 256
# A group is answered whole or not at all, so it must be short beside any deadline.
_GROUPED_STATES, _GROUPED_SIZE = 32, 16_384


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
        self.engine, self._name, self._model, self._record = engine, name, settings.name, record
        self._repeats = Repeats(int(settings.repeat_cache_mib * 2**20))
        self._watchdog = Watchdog(engine, checkpoint.prompts(probe.of_text(checkpoint))[0], limits, record)
        run = Recovery(self._watchdog, record).run
        self.scheduler = Scheduler(engine, run, limits, checkpoint.weights.shares_prefixes)
        self._gauges: asyncio.Task[None] | None = None
        self._settings, self._quality = settings, Quality(record)
        self._serve(checkpoint, provenance_of(checkpoint, engine, settings))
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
        loading = precision.for_checkpoint(settings, checkpoint)
        engine, weights = await load_engine(checkpoint.weights, checkpoint.family.tokenizer, loading, export)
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
        precision.check_running(settings, checkpoint, self.engine)
        self._serve(checkpoint, await asyncio.to_thread(provenance_of, checkpoint, self.engine, settings))

    def _serve(self, checkpoint: Checkpoint, provenance: Provenance) -> None:
        self.checkpoint, self.provenance = checkpoint, provenance
        self._labelled: Labelled = partial(
            Result,
            replica=self._name,
            model=self._model,
            format=provenance.format,
            shares_prefixes=provenance.shares_prefixes,
            fits_sha256=provenance.calibration_file_sha256,
            origin=Origin(self._model, provenance.model_sha256, provenance.calibration_sha256),
        )
        self._quality.expect(checkpoint.calibration.loaded if checkpoint.calibration else ())

    async def decide(self, requests: Sequence[Request], seconds: float | None = None) -> list[Outcome]:
        """Answers a batch, within `seconds` if that is given. It raises only if a batch's questions are at fault.

        Each state joins the queue once the one before it has started. So a batch of any size keeps the engine full,
        and is neither refused for the length of its own queue nor in the way of other requests.
        """
        checkpoint, labelled = self.checkpoint, self._labelled
        outcomes: list[Outcome | None] = [None] * len(requests)
        # A sentence encoder reads a state in less time than scheduling it takes, so its states go in groups.
        size = _GROUPED_STATES if checkpoint.family.reads_state_alone else 1

        async def decide(group: slice, started: asyncio.Event, room: asyncio.Semaphore) -> None:
            try:
                outcomes[group] = await self._outcomes(requests[group], checkpoint, labelled, started.set)
            finally:
                started.set()
                room.release()

        if len(requests) > 1 or requests[0].in_batch:
            # This tokenizes the questions once, and raises if they are at fault.
            alone = requests[0].changed(state="", images=())
            checkpoint = await _off_loop_if_large(partial(checkpoint.prepared_for, alone), checkpoint, [alone])
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if len(groups := _groups(requests, size)) == 1:
                    outcomes[:] = await self._outcomes(requests, checkpoint, labelled, None)
                else:
                    room = asyncio.Semaphore(_RUNNING_STATES // size)
                    async with asyncio.TaskGroup() as tasks:
                        for group in groups:
                            await room.acquire()
                            tasks.create_task(decide(group, started := asyncio.Event(), room))
                            await started.wait()
        return [outcome or DeadlineError.after(seconds) for outcome in outcomes]

    async def _outcomes(
        self, requests: Sequence[Request], checkpoint: Checkpoint, labelled: Labelled, on_start: OnStart
    ) -> list[Outcome]:
        """Puts an error in the place of each state that it befell, and reports on the states."""
        began_ns = time.time_ns()
        try:
            outcomes = await self._stages(requests, checkpoint, labelled, on_start)
        except SaysoError as error:
            if isinstance(error, UnanswerableError) and len(requests) > 1:
                # One state is to blame, and the others are answered.
                alone = (self._outcomes([request], checkpoint, labelled, on_start) for request in requests)
                return [outcome for [outcome] in await asyncio.gather(*alone)]
            outcomes = [error] * len(requests)
        except asyncio.CancelledError as error:
            self._report(requests, began_ns, [error] * len(requests))
            raise
        self._report(requests, began_ns, outcomes)
        return outcomes

    async def _stages(
        self, requests: Sequence[Request], checkpoint: Checkpoint, labelled: Labelled, on_start: OnStart
    ) -> list[Outcome]:
        """Takes a state, or a group of them, through the four stages."""
        self._watchdog.raise_if_out()
        began, first = time.monotonic(), requests[0]
        with self.scheduler.admitting(first):
            # Plan: find each question's fit, and write its prompts.
            states = await _off_loop_if_large(lambda: [_plans(checkpoint, r) for r in requests], checkpoint, requests)
            preparation = ((planned := time.monotonic()) - began) / len(states)
            if first.operation == "warm":
                return [await self._warm(labelled, first, s, preparation) if isinstance(s, list) else s for s in states]

            # Schedule and run: the prompts that are no repeats wait for their turn, and then go to the engine.
            plans = [plan for state in states if isinstance(state, list) for plan in state]
            embedded = 0
            for options in {plan.options for plan in plans if plan.options}:
                embedded += await options.embed(partial(self._compute, first))
            repeated, missing = self._repeats.find(distinct_prompts(plans))
            done = await self.scheduler.run(first, list(missing), on_start)
        self._repeats.add(missing, done.outputs)
        seconds = preparation, done.waited_seconds, time.monotonic() - planned - done.waited_seconds

        # Calibrate: turn the engine's outputs into probabilities, and judge those by their fits.
        outputs, outcomes = repeated | done.outputs, list[Outcome]()
        for request, state in zip(requests, states, strict=True):
            if isinstance(state, list):
                outcomes.append(result_of(labelled, request, state, outputs, done, seconds, embedded))
                embedded = 0
            else:
                outcomes.append(state)
        return outcomes

    async def _compute(self, request: Request, prompts: list[Prompt]) -> list[Output]:
        done = await self.scheduler.run(request, prompts)
        return [done.outputs[prompt] for prompt in prompts]

    async def _warm(self, labelled: Labelled, request: Request, plans: list[Plan], preparation: float) -> Result:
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
        return labelled((), usage, work, warmed=tuple(warmed))

    def _report(self, requests: Sequence[Request], began_ns: int, outcomes: Sequence[Result | BaseException]) -> None:
        for request, outcome in zip(requests, outcomes, strict=True):
            if self._record is not metrics.discard and isinstance(outcome, Result):
                metrics.record_work(self._record, outcome)
                self._quality.add(request, outcome)
            if self.tracer and request.trace:
                attributes = {"sayso.model": self._model, "sayso.replica": self._name}
                self.tracer.record_work(request.trace, began_ns, attributes, outcome)

    @property
    def health(self) -> HealthState:
        return self._watchdog.state(self.scheduler.speed.tokens_per_second)

    async def describe(self) -> Provenance:
        """Raises `EngineError` if this replica cannot answer."""
        await self._watchdog.check()
        return self.provenance

    def questions(self) -> list[SavedQuestion]:
        return self.checkpoint.saved_questions(self._model)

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


def _state_size(request: Request) -> int:
    return len(request.state if isinstance(request.state, str) else pickle.dumps(request.state))


def _groups(requests: Sequence[Request], most_states: int) -> list[slice]:
    groups, start, size = [], 0, 0
    for end, request in enumerate(requests, 1):
        is_full = end - start == most_states or end == len(requests)
        if is_full or (size := size + _state_size(request)) >= _GROUPED_SIZE:
            groups.append(slice(start, end))
            start, size = end, 0
    return groups


def _plans(checkpoint: Checkpoint, request: Request) -> list[Plan] | SaysoError:
    try:
        plans = checkpoint.plans(request)
    except SaysoError as error:
        return error
    if not request.tenant:
        return plans
    prompts = distinct_prompts(plans)
    salted = dict(zip(prompts, with_salt(prompts, request.tenant), strict=True))
    return [dataclasses.replace(plan, prompts=[salted[prompt] for prompt in plan.prompts]) for plan in plans]


async def _off_loop_if_large(tokenize: Callable[[], T], checkpoint: Checkpoint, requests: Sequence[Request]) -> T:
    # An encoder that answers only through fits looks its questions up, which is far quicker than tokenizing them.
    looks_up = checkpoint.family.reads_state_alone and not checkpoint.max_options
    size = sum(question.size for question in requests[0].questions) // (16 if looks_up else 1)
    size += sum(map(_state_size, requests))
    if size <= _INLINE_SIZE and not any(request.images for request in requests):
        return tokenize()
    return await asyncio.to_thread(tokenize)
