"""The transformers engine for a sentence encoder. States that wait together are read together, sorted by length."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from sayso.checkpoint import Weights
from sayso.engines.base import Engine, Job, JobResult, Output
from sayso.engines.placement import Placement, choose_dtype
from sayso.engines.transformers.model import load_encoder
from sayso.errors import EngineError, one_line
from sayso.settings import ModelSettings

# This counts the padding too.
_BATCH_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class _Text:
    tokens: list[int]
    reply: asyncio.Future[list[float]]


class PoolingEngine(Engine):
    """It returns each prompt's pooled hidden state, and caches nothing."""

    name = "transformers"

    def __init__(self, weights: Weights, settings: ModelSettings, device: str) -> None:
        assert weights.pooling
        self._pooling, self._device = weights.pooling, device
        dtype = choose_dtype(weights.backbone, settings, Placement(self.name, device))
        self._model = load_encoder(weights, dtype, device)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sayso-engine")
        self._waiting: list[_Text] = []
        self._worker: asyncio.Task[None] | None = None

    async def run(self, job: Job) -> JobResult:
        texts = [_Text(prompt.tokens, asyncio.get_running_loop().create_future()) for prompt in job.prompts]
        self._waiting += texts
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        outputs = [Output((), hidden=vector) for vector in await asyncio.gather(*(text.reply for text in texts))]
        return JobResult(outputs, sum(map(len, job.prompts)), is_cached=False)

    async def _work(self) -> None:
        while self._waiting:
            texts, self._waiting = self._waiting, []
            for batch in _batches(texts):
                await self._serve(batch)
                self.progress += 1

    async def _serve(self, batch: list[_Text]) -> None:
        rows = [text.tokens for text in batch]
        try:
            vectors = await asyncio.get_running_loop().run_in_executor(self._thread, self._read, rows)
        except Exception as error:
            for text in batch:
                if not text.reply.done():
                    text.reply.set_exception(EngineError(f"The model failed: {one_line(error)}"))
            return
        for text, vector in zip(batch, vectors, strict=True):
            if not text.reply.done():
                text.reply.set_result(vector)

    @torch.inference_mode()
    def _read(self, rows: list[list[int]]) -> list[list[float]]:
        width, padding = max(map(len, rows)), getattr(self._model.config, "pad_token_id", None) or 0
        tokens = torch.tensor([row + [padding] * (width - len(row)) for row in rows], device=self._device)
        lengths = torch.tensor([[len(row)] for row in rows], device=self._device)
        is_real = torch.arange(width, device=self._device) < lengths
        hidden = self._model(input_ids=tokens, attention_mask=is_real.long()).last_hidden_state.float()
        match self._pooling.mode:
            case "mean":
                pooled = hidden.masked_fill(~is_real[..., None], 0).sum(1) / lengths
            case "max":
                pooled = hidden.masked_fill(~is_real[..., None], -torch.inf).amax(1)
            case "cls":
                pooled = hidden[:, 0]
            case "lasttoken":
                pooled = hidden[range(len(rows)), lengths[:, 0] - 1]
        if self._pooling.normalizes:
            pooled = torch.nn.functional.normalize(pooled)
        vectors: list[list[float]] = pooled.tolist()
        return vectors

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        del self._model


def _batches(texts: list[_Text]) -> Iterator[list[_Text]]:
    """Groups texts of like length, leaving out those whose callers have gone."""
    batch: list[_Text] = []
    for text in sorted(texts, key=lambda text: len(text.tokens)):
        if batch and (len(batch) + 1) * len(text.tokens) > _BATCH_TOKENS:
            yield batch
            batch = []
        if not text.reply.done():
            batch.append(text)
    if batch:
        yield batch
