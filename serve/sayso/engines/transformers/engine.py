"""The embedded engine: each state is computed once and kept, and its questions run as a batch."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sayso.checkpoint import Weights
from sayso.core.decision import MAX_OPTIONS
from sayso.core.prompts import Prefix, Prompt
from sayso.engines.base import Reply
from sayso.engines.hardware import Placement
from sayso.engines.placement import cache_bytes, choose_dtype
from sayso.engines.transformers.model import load_model
from sayso.engines.transformers.reader import EMPTY, Reader
from sayso.engines.transformers.state_cache import State, StateCache
from sayso.errors import EngineError, one_line
from sayso.settings import ModelSettings

# Each row of a batch holds a copy of the state.
_BATCH_BYTES = 2**29
_BATCH_TOKENS = 2048
# The share of a batch that may be padding.
_PADDING = 0.2
# Packed questions pay for attention over each other's tokens, masked though they are.
_PACKED_TOKENS = 512


@dataclass(frozen=True, slots=True, eq=False)
class _Job:
    prompt: Prompt
    labels: Sequence[int]
    reply: asyncio.Future[Reply]


class TransformersEngine:
    name = "transformers"
    max_labels = MAX_OPTIONS
    snapshot_unit: int | None = None
    turnover = 0.0

    def __init__(self, weights: Weights, settings: ModelSettings, device: str) -> None:
        dtype = choose_dtype(weights.backbone, settings, Placement(self.name, device))
        self._reader = Reader(load_model(weights, dtype, device), device, weights)
        self._short_context = weights.backbone.short_context or weights.context_limit
        self._columns = {label: column for column, label in enumerate(weights.labels)}
        self._states = StateCache(cache_bytes(settings))
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sayso-engine")
        self._waiting: dict[tuple[bytes, bool], list[_Job]] = {}
        self._worker: asyncio.Task[None] | None = None

    def footprint(self, tokens: int) -> float:
        return 0.0

    async def score(self, prompt: Prompt, labels: Sequence[int], *, keep: bool = False) -> Reply:
        # Such a prompt encodes its positions differently from a cached state, and from shorter prompts in its batch.
        is_long = len(prompt) > self._short_context
        if is_long or self._reader.layout == "whole":
            prompt = Prompt(Prefix([], prompt.prefix.images), prompt.tokens, prompt.labels)
        job = _Job(prompt, labels, asyncio.get_running_loop().create_future())
        self._waiting.setdefault((prompt.prefix.key, is_long), []).append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.reply

    async def _work(self) -> None:
        """Serves one state's waiting questions at a time, the longest-waiting state first."""
        while self._waiting:
            jobs = self._waiting.pop(next(iter(self._waiting)))
            try:
                await self._serve(jobs)
            except Exception as error:
                for job in jobs:
                    if not job.reply.done():
                        job.reply.set_exception(EngineError(f"The model failed: {one_line(error)}"))

    async def _serve(self, jobs: list[_Job]) -> None:
        if all(job.reply.done() for job in jobs):
            return
        loop = asyncio.get_running_loop()
        prefix = jobs[0].prompt.prefix
        state, cached = await loop.run_in_executor(self._thread, self._state, prefix)
        unread = None if state.length else prefix.images
        for batch in _batches(jobs, state, self._reader.packs(state)):
            suffixes = [job.prompt.suffix for job in batch]
            rows = await loop.run_in_executor(self._thread, self._reader.read, state, suffixes, unread)
            for job, row in zip(batch, rows, strict=True):
                if not job.reply.done():
                    job.reply.set_result(Reply({x: row[self._columns[x]] for x in job.labels}, cached))
                    # Only the first question pays for the state.
                    cached = state.length

    def _state(self, prefix: Prefix) -> tuple[State, int]:
        """The state after `prefix`, and how many of its tokens were cached."""
        known = self._states.longest(prefix) or EMPTY
        if known.length == len(prefix.tokens):
            return known, known.length
        state = self._reader.extend(known, prefix.tokens[known.length :], None if known.length else prefix.images)
        self._states.add(prefix, state)
        return state, known.length

    async def check(self) -> None:
        """There is no other process that could have died."""

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        del self._reader
        self._states = StateCache(0)


def _batches(jobs: list[_Job], state: State, packed: bool) -> Iterator[list[_Job]]:
    """Groups questions of like length, leaving out those whose callers have gone."""
    batch: list[_Job] = []
    tokens = 0
    for job in sorted(jobs, key=lambda job: len(job.prompt)):
        if job.reply.done():
            continue
        width, rows = len(job.prompt.suffix), len(batch) + 1
        too_ragged = tokens + width < (1 - _PADDING) * rows * width
        too_large = rows * width > _BATCH_TOKENS or rows * state.size > _BATCH_BYTES
        if batch and (tokens + width > _PACKED_TOKENS if packed else too_ragged or too_large):
            yield batch
            batch, tokens = [], 0
        batch.append(job)
        tokens += width
    if batch:
        yield batch
