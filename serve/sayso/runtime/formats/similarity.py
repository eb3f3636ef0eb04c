"""A choice's options as vectors, for an answer by their similarity to the state."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import numpy
from numpy.typing import NDArray

from sayso.runtime.engines.base import Output
from sayso.runtime.prompts import Prompt

# sentence-transformers trains with a softmax over cosines that are multiplied by this.
SCALE = 20.0
# So many options are embedded at once. A request that runs out of time leaves those that are done to the next.
_SLICE = 128
# What Python spends on each token of an option that has yet to be embedded, at most.
_TOKEN_BYTES = 100


class Options:
    """All the requests that ask one question share this. The first of them to run embeds the options."""

    def __init__(self, prompts: list[Prompt], width: int) -> None:
        self.tokens, self._waiting = sum(map(len, prompts)), prompts
        self._vectors = numpy.empty((len(prompts), width), numpy.float32)
        self._lock = asyncio.Lock()
        self.size = self._vectors.nbytes + _TOKEN_BYTES * self.tokens

    async def embed(self, run: Callable[[list[Prompt]], Awaitable[list[Output]]]) -> int:
        """Returns how many tokens were computed for this call."""
        computed = 0
        async with self._lock:
            while prompts := self._waiting[:_SLICE]:
                outputs, start = await run(prompts), len(self._vectors) - len(self._waiting)
                self._vectors[start : start + len(prompts)] = _unit([output.values for output in outputs])
                del self._waiting[:_SLICE]
                computed += sum(map(len, prompts))
        return computed

    def logits(self, features: Sequence[float]) -> list[float]:
        assert not self._waiting
        # A matrix product could start BLAS's threads, which then spin against the engine's.
        logits: list[float] = (SCALE * numpy.vecdot(self._vectors, _unit([features]))).tolist()
        return logits


def _unit(rows: Sequence[Sequence[float]]) -> NDArray[numpy.float32]:
    vectors = numpy.array(rows, numpy.float32)
    unit: NDArray[numpy.float32] = vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return unit
