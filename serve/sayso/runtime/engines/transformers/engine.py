"""The embedded engine: a state is computed once and kept, and its questions run as a batch.

Short new states with few questions would each take two small passes. So those that wait together are read as one batch.
"""

import asyncio
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from cachetools import LRUCache

from sayso.errors import EngineError, one_line
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights, merging
from sayso.runtime.engines.base import Engine, Job, JobResult, Output
from sayso.runtime.engines.placement import Placement, cache_bytes, choose_dtype
from sayso.runtime.engines.transformers.model import load_model
from sayso.runtime.engines.transformers.reader import EMPTY, Reader, State
from sayso.runtime.prompts import Prefix, Prompt

# Each row of a batch holds a copy of the state.
_BATCH_BYTES = 2**29
_BATCH_TOKENS = 2048
# The share of a batch that may be padding.
_PADDING = 0.2
# Packed questions pay for attention over each other's tokens, masked though they are.
_PACKED_TOKENS = 512
# A state is short up to this length, if its questions would also compute at most so many of its tokens again.
_SHORT_STATE = 256
_REPEATED_TOKENS = 128
# The tokens of the short states that are sorted into batches at once. Other states wait for all of them.
_POOL_TOKENS = 8 * _BATCH_TOKENS
# The common opening of states is cached up to a multiple of this, so that a chance likeness makes no new entry.
_OPENING_UNIT = 16
_REMEMBERED_STATES = 16_384


@dataclass(frozen=True, slots=True, eq=False)
class _Question:
    prompt: Prompt
    # It receives the output, and the number of tokens that were computed for this question.
    reply: asyncio.Future[tuple[Output, int]]
    warm_only: bool = False


class TransformersEngine(Engine):
    """It reads all of a prompt's labels at once and continues any state, so it needs no chunks or prefix requests."""

    name = "transformers"

    def __init__(self, weights: Weights, settings: ModelSettings, device: str) -> None:
        self.precision = dtype = choose_dtype(weights, settings, Placement(self.name, device))
        merging.check(weights, settings)
        model = load_model(weights, dtype, device, merge=merging.should_merge(weights, settings))
        self._reader = Reader(model, device, weights)
        self._short_context = weights.backbone.short_context or weights.context_limit
        self._columns = {label: column for column, label in enumerate(weights.labels)}
        capacity = cache_bytes(settings)
        # An oversized state is kept too, alone, or a request would compute it again for each batch of its questions.
        self._states: LRUCache[bytes, State] = LRUCache(capacity, getsizeof=lambda state: min(state.size, capacity))
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sayso-engine")
        self._waiting: dict[tuple[bytes, bool], list[_Question]] = {}
        # The keys of the short states that were read in a batch, and not kept. One that comes back is then kept.
        self._seen: LRUCache[bytes, None] = LRUCache(_REMEMBERED_STATES)
        # The last state without images that was computed.
        self._latest = Prefix([])
        self._worker: asyncio.Task[None] | None = None

    async def run(self, job: Job) -> JobResult:
        if job.warm_only:
            first = job.prompts[0]
            _, computed = await self._submit(Prompt(first.prefix, first.suffix[:1]), warm_only=True)
            return JobResult([], computed, prefix_requests=1)
        replies = await asyncio.gather(*map(self._submit, job.prompts))
        outputs, computed = [output for output, _ in replies], sum(tokens for _, tokens in replies)
        return JobResult(outputs, computed, is_cached=job.prefix.packed in self._states)

    def _submit(self, prompt: Prompt, *, warm_only: bool = False) -> asyncio.Future[tuple[Output, int]]:
        # Such a prompt encodes its positions differently from a cached state, and from shorter prompts in its batch.
        is_long = len(prompt) > self._short_context
        if is_long or self._reader.layout == "whole":
            prompt = Prompt(Prefix([], prompt.prefix.images), prompt.tokens, prompt.labels, prompt.marks)
        question = _Question(prompt, asyncio.get_running_loop().create_future(), warm_only)
        self._waiting.setdefault((prompt.prefix.key, is_long), []).append(question)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return question.reply

    async def _work(self) -> None:
        while self._waiting:
            questions = self._take_next()
            try:
                await self._serve(questions)
            except Exception as error:
                for question in questions:
                    if not question.reply.done():
                        question.reply.set_exception(EngineError(f"The model failed: {one_line(error)}"))

    def _take_next(self) -> list[_Question]:
        """Takes the questions about the longest-waiting state, and if that is short, those about other short ones."""
        first = self._waiting.pop(next(iter(self._waiting)))
        if not self._is_short_and_new(first):
            return first
        salt, pool, tokens = first[0].prompt.prefix.salt, list(first), 0
        for key, questions in list(self._waiting.items()):
            if tokens < _POOL_TOKENS and questions[0].prompt.prefix.salt == salt and self._is_short_and_new(questions):
                pool += self._waiting.pop(key)
                tokens += sum(len(question.prompt) for question in questions)
        if len(pool) == len(first):
            return first
        prefixes = [question.prompt.prefix for question in pool]
        self._seen.update(dict.fromkeys(prefix.key for prefix in prefixes))
        opening = _common_opening(prefixes)
        cut = len(opening.tokens)
        return [_Question(replace(q.prompt, prefix=opening, suffix=q.prompt.tokens[cut:]), q.reply) for q in pool]

    def _is_short_and_new(self, questions: list[_Question]) -> bool:
        prefix = questions[0].prompt.prefix
        is_short = 0 < len(prefix.tokens) <= _SHORT_STATE and not prefix.images
        is_asked = not any(question.warm_only for question in questions)
        is_new = prefix.key not in self._seen and prefix.packed not in self._states
        return is_short and is_asked and is_new and len(prefix.tokens) * (len(questions) - 1) <= _REPEATED_TOKENS

    async def _serve(self, questions: list[_Question]) -> None:
        if all(question.reply.done() for question in questions):
            return
        loop = asyncio.get_running_loop()
        prefix = questions[0].prompt.prefix
        state, cached = await loop.run_in_executor(self._thread, self._state, prefix)
        self.progress += 1
        unread = None if state.length else prefix.images
        for batch in _batches(questions, state, self._reader.packs(state)):
            suffixes, marks = [q.prompt.suffix for q in batch], [q.prompt.marks for q in batch]
            rows = await loop.run_in_executor(self._thread, self._reader.read, state, suffixes, unread, marks)
            self.progress += 1
            for question, row in zip(batch, rows, strict=True):
                if not question.reply.done():
                    logprobs = [row[self._columns[label]] for label in question.prompt.labels]
                    output = Output(logprobs) if logprobs else Output((), values=row)
                    question.reply.set_result((output, len(question.prompt) - cached))
                    # Only the first question pays for the state.
                    cached = state.length

    def _state(self, prefix: Prefix) -> tuple[State, int]:
        """Returns the state after `prefix`, and how many of its tokens were cached."""
        if (key := prefix.packed) not in self._states:
            # The cache may hold its beginning, such as a transcript's earlier turns.
            key = max(filter(key.startswith, self._states), key=len, default=b"")
        known = self._states.get(key, EMPTY)
        if known.length == len(prefix.tokens):
            return known, known.length
        start = known
        if not prefix.images:
            # Two states in a row that begin alike show an opening, such as the system message, that more will have.
            opening, self._latest = _common_opening([prefix, self._latest]), prefix
            if known.length < len(opening.tokens) < len(prefix.tokens):
                start = self._keep(known, opening)
        return self._keep(start, prefix), known.length

    def _keep(self, known: State, prefix: Prefix) -> State:
        state = self._reader.extend(known, prefix.tokens[known.length :], None if known.length else prefix.images)
        self._states[prefix.packed] = state
        self.turnover += state.size / self._states.maxsize
        return state

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        del self._reader
        self._states.clear()


def _common_opening(prefixes: list[Prefix]) -> Prefix:
    """Prefixes under different salts have nothing in common."""
    salt, columns = prefixes[0].salt, zip(*(prefix.tokens for prefix in prefixes), strict=False)
    if any(prefix.salt != salt for prefix in prefixes):
        return Prefix([], salt=salt)
    common = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    return Prefix(prefixes[0].tokens[: common // _OPENING_UNIT * _OPENING_UNIT], salt=salt)


def _batches(questions: list[_Question], state: State, packed: bool) -> Iterator[list[_Question]]:
    """Groups questions of like length, leaving out those whose callers have gone."""
    batch: list[_Question] = []
    tokens = 0
    for question in sorted(questions, key=lambda question: len(question.prompt)):
        if question.reply.done():
            continue
        width, rows = len(question.prompt.suffix), len(batch) + 1
        too_ragged = tokens + width < (1 - _PADDING) * rows * width
        too_large = rows * width > _BATCH_TOKENS or rows * state.size > _BATCH_BYTES
        if batch and (tokens + width > _PACKED_TOKENS if packed else too_ragged or too_large):
            yield batch
            batch, tokens = [], 0
        batch.append(question)
        tokens += width
    if batch:
        yield batch
