"""What one replica does with a request."""

import asyncio
from collections import Counter
from typing import Self

from sayso import chunks, share
from sayso.calibration import calibrate
from sayso.decision import Question, Request, Result, Usage
from sayso.engines import load_engine
from sayso.engines.protocol import Engine, Prompt
from sayso.errors import SettingsError, TooLongError
from sayso.formats import open_checkpoint
from sayso.formats.checkpoint import Checkpoint
from sayso.prefix import Prefixes
from sayso.repeats import Repeats
from sayso.settings import ModelSettings

_PROBE = Request("The lamp is on.", (Question("probe", "noul", "Is it on?", {"false": None, "true": None}),))


class Pipeline:
    def __init__(self, checkpoint: Checkpoint, engine: Engine, settings: ModelSettings) -> None:
        self._checkpoint = checkpoint
        self._prefixes = Prefixes(engine)
        self._repeats = Repeats(int(settings.repeat_cache_mib * 2**20))
        self.engine = engine
        self.provenance = checkpoint.provenance(engine.name)

    @classmethod
    async def load(cls, settings: ModelSettings) -> Self:
        """Returns only after a real decision has gone through, adapter and all."""
        checkpoint = open_checkpoint(settings)
        try:
            checkpoint.prompts(_PROBE)
        except TooLongError:
            limit = checkpoint.weights.context_limit
            raise SettingsError(f"Setting context_limit is {limit}, which leaves no room for a state.") from None
        pipeline = cls(checkpoint, await load_engine(checkpoint.weights, settings), settings)
        try:
            await pipeline.decide(_PROBE)
        except BaseException:
            pipeline.engine.close()
            raise
        return pipeline

    async def decide(self, request: Request) -> Result:
        # 1, 2. Render and tokenize, the state once; refuse what does not fit. An exact repeat skips to step 6.
        prompts = await asyncio.to_thread(self._checkpoint.prompts, request)
        repeated = [self._repeats.get(prompt) for prompt in prompts]
        new = [prompt for prompt, logprobs in zip(prompts, repeated, strict=True) if logprobs is None]

        # 3. Put the state in the engine's cache.
        sharing = Counter(prompt.prefix for prompt in new)
        computed = 0
        for prefix, prompt in {prompt.prefix: prompt for prompt in new}.items():
            computed += await self._prefixes.ensure(prompt, sharing[prefix])

        # 4, 5. Read each prompt's labels, chunk by chunk, and merge them.
        readings = await share.read_all(new, self._read)
        computed += sum(reading.computed_tokens for reading in readings)
        fresh = (reading.logprobs for reading in readings)

        # 6. Calibrate.
        probabilities = tuple(calibrate(logprobs or next(fresh), self._checkpoint.temperature) for logprobs in repeated)

        prefixes = {prompt.prefix for prompt in prompts}
        usage = Usage(
            input_tokens=sum(len(prefix.tokens) for prefix in prefixes) + sum(len(p.suffix) for p in prompts),
            output_tokens=len(prompts),
            computed_tokens=computed,
            cached_tokens=max(0, sum(map(len, prompts)) - computed),
        )
        return Result(probabilities, usage)

    async def _read(self, prompt: Prompt) -> chunks.Reading:
        reading = await chunks.read(self.engine, prompt)
        self._prefixes.observe(prompt.prefix, reading.cached_tokens)
        self._repeats.add(prompt, reading.logprobs)
        return reading
