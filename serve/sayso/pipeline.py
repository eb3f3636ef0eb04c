"""What one replica does with a request."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Self

from sayso import chunks
from sayso.calibration import calibrate
from sayso.decision import Question, Request, Result, Usage
from sayso.engines import load_engine
from sayso.engines.protocol import Engine, Prompt
from sayso.formats import open_checkpoint
from sayso.formats.checkpoint import Checkpoint
from sayso.prefix import Prefixes
from sayso.settings import ModelSettings

# The most prompts that one request has in the engine, so that the next caller never waits behind all of them.
ENGINE_SHARE = 64
_PROBE = Request("The lamp is on.", (Question("probe", "noul", "Is it on?", {"false": None, "true": None}),))


class Pipeline:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._checkpoint = checkpoint
        self._prefixes = Prefixes(engine)
        self.engine = engine
        self.provenance = checkpoint.provenance(engine.name)

    @classmethod
    async def load(cls, settings: ModelSettings) -> Self:
        """Returns only after a real decision has gone through, adapter and all."""
        checkpoint = open_checkpoint(settings)
        pipeline = cls(checkpoint, await load_engine(checkpoint.weights, settings))
        try:
            await pipeline.decide(_PROBE)
        except BaseException:
            pipeline.engine.close()
            raise
        return pipeline

    async def decide(self, request: Request) -> Result:
        # 1, 2. Render and tokenize, the state once; refuse what does not fit.
        prompts = await asyncio.to_thread(self._checkpoint.prompts, request)

        # 3. Put the state in the engine's cache.
        sharing = Counter(prompt.prefix for prompt in prompts)
        computed = 0
        for prefix, prompt in {prompt.prefix: prompt for prompt in prompts}.items():
            computed += await self._prefixes.ensure(prompt, sharing[prefix])

        # 4, 5. Read each prompt's labels, chunk by chunk, and merge them.
        readings = await self._read(prompts)
        computed += sum(reading.computed_tokens for reading in readings)

        # 6. Calibrate.
        probabilities = tuple(calibrate(r.logprobs, self._checkpoint.temperature) for r in readings)

        usage = Usage(
            input_tokens=sum(len(prefix.tokens) for prefix in sharing) + sum(len(p.suffix) for p in prompts),
            output_tokens=len(prompts),
            computed_tokens=computed,
            cached_tokens=max(0, sum(map(len, prompts)) - computed),
        )
        return Result(probabilities, usage)

    async def _read(self, prompts: Sequence[Prompt]) -> list[chunks.Reading]:
        """Reads all the prompts or none: the first failure cancels the rest."""
        readings: dict[int, chunks.Reading] = {}
        waiting = enumerate(prompts)

        async def work() -> None:
            for index, prompt in waiting:
                readings[index] = await chunks.read(self.engine, prompt)
                self._prefixes.observe(prompt.prefix, readings[index].cached_tokens)

        workers = [asyncio.create_task(work()) for _ in prompts[:ENGINE_SHARE]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [readings[index] for index in range(len(prompts))]
