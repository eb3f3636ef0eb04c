"""The transformers engine for an encoder. Prompts that wait together are read together, sorted by length."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy
import torch

from sayso.errors import EngineError, one_line
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.base import Engine, Job, JobResult, Output
from sayso.runtime.engines.placement import Placement, choose_dtype
from sayso.runtime.prompts import Prompt

# By device, the tokens of a batch with its padding, and the padding that costs less than another batch would.
_BATCH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 32_768}
_PADDING_TOKENS = {"cpu": 64, "mps": 512, "cuda": 4096}


@dataclass(frozen=True, slots=True, eq=False)
class _Text:
    prompt: Prompt
    reply: asyncio.Future[list[float]]


class EncoderEngine(Engine):
    """It reads every prompt whole, and caches nothing."""

    name = "transformers"

    def __init__(self, weights: Weights, settings: ModelSettings, device: str) -> None:
        assert weights.encoder
        self.precision = dtype = choose_dtype(weights, settings, Placement(self.name, device))
        self._encode, self._device = weights.encoder.load(weights.backbone, dtype, device), device
        self._padding = weights.backbone.padding
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sayso-engine")
        self._waiting: list[_Text] = []
        self._worker: asyncio.Task[None] | None = None

    async def run(self, job: Job) -> JobResult:
        texts = [_Text(prompt, asyncio.get_running_loop().create_future()) for prompt in job.prompts]
        self._waiting += texts
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        outputs = [Output((), values=vector) for vector in await asyncio.gather(*(text.reply for text in texts))]
        return JobResult(outputs, sum(map(len, job.prompts)), is_cached=False)

    async def _work(self) -> None:
        """Groups the texts anew after each batch, so that late ones fill the batches. The oldest goes next."""
        while waiting := [text for text in self._waiting if not text.reply.done()]:
            self._waiting = waiting
            await self._serve(next(batch for batch in _batches(waiting, self._device) if waiting[0] in batch))
            self.progress += 1
        self._waiting = []

    async def _serve(self, batch: list[_Text]) -> None:
        prompts = [text.prompt for text in batch]
        try:
            vectors = await asyncio.get_running_loop().run_in_executor(self._thread, self._read, prompts)
        except Exception as error:
            for text in batch:
                if not text.reply.done():
                    text.reply.set_exception(EngineError(f"The model failed: {one_line(error)}"))
            return
        for text, vector in zip(batch, vectors, strict=True):
            if not text.reply.done():
                text.reply.set_result(vector)

    @torch.inference_mode()
    def _read(self, prompts: list[Prompt]) -> list[list[float]]:
        lengths = numpy.array([[len(prompt)] for prompt in prompts])
        is_real = numpy.arange(lengths.max()) < lengths
        tokens = numpy.full(is_real.shape, self._padding)
        tokens[is_real] = [token for prompt in prompts for token in prompt.tokens]
        on_device = partial(torch.as_tensor, device=self._device)
        vectors = self._encode(on_device(tokens), on_device(is_real), [prompt.marks for prompt in prompts])
        # One copy from the device is faster than one for each row.
        joined = torch.cat(list(vectors)).float().cpu()
        return [vector.tolist() for vector in joined.split_with_sizes([len(vector) for vector in vectors])]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        del self._encode


def mean_of_tokens(hidden: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    return hidden.float().masked_fill(~is_real[..., None], 0).sum(1) / is_real.sum(1, keepdim=True)


def _batches(texts: list[_Text], device: str) -> Iterator[list[_Text]]:
    """Groups texts of like length."""
    batch: list[_Text] = []
    real = 0
    for text in sorted(texts, key=lambda text: len(text.prompt)):
        padded = len(batch) * (length := len(text.prompt))
        if batch and (padded + length > _BATCH_TOKENS[device] or padded - real > _PADDING_TOKENS[device]):
            yield batch
            batch, real = [], 0
        batch.append(text)
        real += length
    yield batch
