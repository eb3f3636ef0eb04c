"""What one replica does with a request."""

import asyncio
import dataclasses
import io
import pickle
import time
from collections import Counter
from typing import Self

from PIL import Image

from sayso import chunks, images, share
from sayso.admission import Admission
from sayso.backlog import Backlog
from sayso.decision import Question, Request, Result, Usage, Work
from sayso.engines import load_engine
from sayso.engines.protocol import Engine, Prompt
from sayso.errors import SettingsError, TooLongError
from sayso.formats import open_checkpoint
from sayso.formats.checkpoint import Checkpoint, Plan
from sayso.prefix import Prefixes
from sayso.repeats import Repeats
from sayso.settings import ModelSettings

# Up to this size, handing a request to a thread takes longer than tokenizing it.
_INLINE_BYTES = 8192
_PROBE = Request("The lamp is on.", (Question("probe", "noul", "Is it on?", {"false": None, "true": None}),))


class Pipeline:
    def __init__(self, checkpoint: Checkpoint, engine: Engine, settings: ModelSettings) -> None:
        self._checkpoint = checkpoint
        self._prefixes = Prefixes(engine)
        self._admission = Admission()
        self._repeats = Repeats(int(settings.repeat_cache_mib * 2**20))
        self.backlog = Backlog()
        self.engine = engine
        self.provenance = checkpoint.provenance(engine.name)

    @classmethod
    async def load(cls, settings: ModelSettings, export_as: str | None = None) -> Self:
        """Returns only after a real decision has gone through, adapter and all. See `load_engine` for `export_as`."""
        checkpoint = open_checkpoint(settings)
        probe = _with_image(_PROBE) if checkpoint.max_images else _PROBE
        try:
            checkpoint.plans(probe)
        except TooLongError:
            limit, what = checkpoint.weights.context_limit, "an image" if probe.images else "a state"
            raise SettingsError(f"Setting context_limit is {limit}, which leaves no room for {what}.") from None
        pipeline = cls(checkpoint, await load_engine(checkpoint.weights, settings, export_as), settings)
        try:
            await pipeline.decide(probe)
        except BaseException:
            pipeline.engine.close()
            raise
        return pipeline

    async def decide(self, request: Request) -> Result:
        # 1, 2. Render and tokenize, the state once; refuse what does not fit. An exact repeat skips to step 6.
        began = time.perf_counter()
        plans = await self._plans(request)
        prompts = [prompt for plan in plans for prompt in plan.prompts]
        repeated = [self._repeats.get(prompt) for prompt in prompts]
        new = [prompt for prompt, logprobs in zip(prompts, repeated, strict=True) if logprobs is None]
        prepared = time.perf_counter()

        shares = self.provenance.shares_prefixes
        with self.backlog.holding(_distinct_tokens(new) if shares else sum(map(len, new))) as entry:
            ahead, readings = await self._compute(new)
            entry.computed_tokens = computed = sum(ahead) + sum(reading.computed_tokens for reading in readings)

        # 6. Calibrate.
        fresh = (reading.logprobs for reading in readings)
        merged = (logprobs or next(fresh) for logprobs in repeated)
        probabilities = tuple(plan.scale.apply([next(merged) for _ in plan.prompts]) for plan in plans)

        usage = Usage(
            input_tokens=_distinct_tokens(prompts),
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
        return Result(probabilities, usage, work, shares_prefixes=shares)

    async def _plans(self, request: Request) -> list[Plan]:
        if not request.images and len(pickle.dumps(request)) <= _INLINE_BYTES:
            return self._checkpoint.plans(request)
        return await asyncio.to_thread(self._checkpoint.plans, request)

    async def _compute(self, prompts: list[Prompt]) -> tuple[list[int], list[chunks.Reading]]:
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
                reading = await chunks.read(self.engine, prompt)
                # From here on, the running questions keep their state in the cache.
                release()
                self._prefixes.observe(prompt.prefix, reading.cached_tokens)
                self._repeats.add(prompt, reading.logprobs)
                return reading

            return ahead, await share.read_all(prompts, read, shares_prefixes=self.provenance.shares_prefixes)


def _with_image(request: Request) -> Request:
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "PNG")
    return dataclasses.replace(request, images=images.identify([("probe", None, file.getvalue())]))


def _distinct_tokens(prompts: list[Prompt]) -> int:
    """The state once, and each question's own tokens."""
    return sum(len(prefix.tokens) for prefix in {p.prefix for p in prompts}) + sum(len(p.suffix) for p in prompts)
