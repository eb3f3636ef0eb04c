"""What one replica does with a request."""

import asyncio
import dataclasses
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Self, cast

from sayso import metrics
from sayso.core.decision import Request, Result, Usage, Work
from sayso.core.prompts import Prompt, distinct_tokens
from sayso.engines import chunks, load_engine
from sayso.engines.base import Engine, Export
from sayso.formats import open_checkpoint
from sayso.formats.planner import Checkpoint, Plan
from sayso.replica import probe, repeats
from sayso.replica.quarantine import Quarantine, salted
from sayso.replica.watchdog import Watchdog
from sayso.scheduler import share
from sayso.scheduler.admission import Admission
from sayso.scheduler.backlog import Backlog
from sayso.scheduler.prefix import Prefixes
from sayso.settings import ModelSettings

# Up to this size, handing a request to a thread takes longer than tokenizing it.
_INLINE_BYTES = 8192

# Waits until these prompts may go to the engine.
Turn = Callable[[list[Prompt]], AbstractAsyncContextManager[share.Budget | None]]


class Pipeline:
    def __init__(
        self,
        checkpoint: Checkpoint,
        engine: Engine,
        settings: ModelSettings,
        record: metrics.Recorder = metrics.discard,
    ) -> None:
        self._checkpoint = checkpoint
        self.watchdog = Watchdog(engine)
        self._watched = cast(Engine, self.watchdog)
        self._prefixes = Prefixes(self._watched)
        self._admission = Admission()
        self._repeats = repeats.Repeats(int(settings.repeat_cache_mib * 2**20))
        self._quarantine = Quarantine(self.probe, record)
        self._shares = checkpoint.weights.causal
        self.backlog = Backlog()
        self.engine = engine
        self.provenance = checkpoint.provenance(engine.name)

    @classmethod
    async def load(
        cls, settings: ModelSettings, export: Export | None = None, record: metrics.Recorder = metrics.discard
    ) -> Self:
        """Returns only after a real decision has gone through, adapter and all."""
        checkpoint = open_checkpoint(settings)
        if not settings.is_remote:
            # Before the wait for the weights.
            probe.for_start(checkpoint)
        engine, weights = await load_engine(checkpoint.weights, checkpoint.writer.tokenizer, settings, export)
        try:
            checkpoint = dataclasses.replace(checkpoint, weights=weights)
            pipeline = cls(checkpoint, engine, settings, record)
            await pipeline._compute(checkpoint.prompts(probe.for_start(checkpoint)))
        except BaseException:
            engine.close()
            raise
        return pipeline

    async def check(self) -> None:
        """Raises `EngineError` if this replica cannot answer."""
        self._quarantine.check()
        self.watchdog.raise_if_stalled()
        await self.engine.check()
        await self._quarantine.recheck()

    async def decide(self, request: Request, turn: Turn = lambda _: nullcontext()) -> Result:
        self._quarantine.check()
        self.watchdog.raise_if_stalled()
        # 1, 2. Render and tokenize, the state once; refuse what does not fit. An exact repeat skips to step 6.
        began = time.perf_counter()
        plans = await self._plans(request)
        prompts = (
            [plan.prompts[0] for plan in plans] if request.warm_only else [p for plan in plans for p in plan.prompts]
        )
        prompts = salted(prompts, lambda _: request.tenant) if request.tenant else prompts
        if request.warm_only:
            return await self._warm(prompts, began, turn)
        keys = list(map(repeats.key, prompts))
        repeated = list(map(self._repeats.get, keys))
        new = [prompt for prompt, logprobs in zip(prompts, repeated, strict=True) if logprobs is None]
        prepared = time.perf_counter()

        with self.backlog.holding(self._checkpoint.work(new)) as entry:
            async with turn(new) as budget:
                ahead, readings = await self._quarantine.run(new, partial(self._compute, budget=budget))
            entry.computed_tokens = computed = sum(ahead) + sum(reading.computed_tokens for reading in readings)
        missed = (key for key, logprobs in zip(keys, repeated, strict=True) if logprobs is None)
        for key, reading in zip(missed, readings, strict=True):
            if not reading.estimated:
                self._repeats.add(key, reading.logprobs)

        # 6. Calibrate.
        fresh = iter(readings)
        merged = (chunks.Reading(logprobs) if logprobs else next(fresh) for logprobs in repeated)
        by_question = [(plan, [next(merged) for _ in plan.prompts]) for plan in plans]
        usage = Usage(
            input_tokens=distinct_tokens(prompts),
            output_tokens=len(plans),
            computed_tokens=computed,
            cached_tokens=max(0, sum(map(len, prompts)) - computed),
        )
        work = Work(
            preparation_seconds=prepared - began,
            engine_seconds=time.perf_counter() - prepared,
            chunks=sum(reading.chunks for reading in readings),
            prefix_requests=sum(map(bool, ahead)),
            repeat_hits=len(prompts) - len(new),
        )
        needs_readouts = request.with_readouts or any(reading.estimated for reading in readings)
        return Result(
            tuple(plan.scale.apply([reading.logprobs for reading in read]) for plan, read in by_question),
            usage,
            work,
            format=self.provenance.format,
            shares_prefixes=self._shares,
            readouts=tuple(chunks.readout(read, plan.scale) for plan, read in by_question) if needs_readouts else (),
        )

    async def _plans(self, request: Request) -> list[Plan]:
        texts = (
            request.state,
            [(question.kind, question.instructions, question.options) for question in request.questions],
        )
        if not request.images and len(pickle.dumps(texts)) <= _INLINE_BYTES:
            return self._checkpoint.plans(request)
        return await asyncio.to_thread(self._checkpoint.plans, request)

    async def _compute(
        self, prompts: list[Prompt], budget: share.Budget | None = None
    ) -> tuple[list[int], list[chunks.Reading]]:
        """The tokens of each prefix request, and each prompt's reading."""
        sharing = Counter(prompt.prefix for prompt in prompts)
        lengths = [*(len(prefix.tokens) for prefix in sharing), *(len(p.suffix) for p in prompts[: share.MAX_PROMPTS])]
        async with self._admission.holding(sum(map(self.engine.footprint, lengths))) as release:
            # 3. Put the state in the engine's cache.
            ahead = [await self._prefixes.ensure(p, sharing[p.prefix]) for p in {p.prefix: p for p in prompts}.values()]

            # 4, 5. Read each prompt's labels, chunk by chunk, and merge them.
            async def read(prompt: Prompt) -> chunks.Reading:
                # Again, in case an earlier question found the state gone.
                ahead.append(await self._prefixes.ensure(prompt, sharing[prompt.prefix]))
                reading = await chunks.read(self._watched, prompt)
                # From here on, the running questions keep their state in the cache.
                release()
                self._prefixes.observe(prompt.prefix, reading.cached_tokens)
                return reading

            return ahead, await share.read_all(prompts, read, budget, shares_prefixes=self._shares)

    async def _warm(self, prompts: list[Prompt], began: float, turn: Turn) -> Result:
        """Only step 3, for each prompt's state."""

        async def compute(prompts: list[Prompt]) -> list[int]:
            return [await self._prefixes.warm(prompt) if self._shares else 0 for prompt in prompts]

        prepared, lengths = time.perf_counter(), [len(prompt.prefix.tokens) for prompt in prompts]
        with self.backlog.holding(max(lengths)) as entry:
            async with turn(prompts):
                computed = await self._quarantine.run(prompts, compute)
            entry.computed_tokens = sum(computed)
        cached = [max(0, length - count) * self._shares for length, count in zip(lengths, computed, strict=True)]
        usage = Usage(max(lengths), 0, sum(computed), sum(cached))
        work = Work(prepared - began, time.perf_counter() - prepared, 0, sum(map(bool, computed)), 0)
        return Result((), usage, work, shares_prefixes=self._shares, warmed=tuple(zip(lengths, cached, strict=True)))

    async def probe(self) -> None:
        """Asks a question that is known to be good, past every cache."""
        [prompt] = self._checkpoint.prompts(probe.TEXT)
        await chunks.read(self._watched, salted([prompt], lambda _: secrets.token_hex(16))[0])
