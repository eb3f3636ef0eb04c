"""The embedded engine for a language model: a state is computed once and kept, and its questions run as a batch.

Short new states with few questions would each take a small pass. So those that wait together are read as one batch.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cachetools import LRUCache

from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights, merging
from sayso.runtime.engines.base import Job, JobResult, Output
from sayso.runtime.engines.placement import Placement, cache_bytes, choose_dtype
from sayso.runtime.engines.transformers.batcher import Batcher, like_lengths
from sayso.runtime.engines.transformers.model import load_model
from sayso.runtime.engines.transformers.packing import common_length
from sayso.runtime.engines.transformers.reader import EMPTY, Reader, State
from sayso.runtime.prompts import Prefix, Prompt

# By device, the tokens of a batch beside the state that all of it shares. Where it has rows, a fifth may be padding.
_BATCH_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 2048}
# A state is short up to this length, if rows for its questions would also compute at most so many of its tokens again.
_SHORT_STATE = 256
_REPEATED_TOKENS = 128
# The common opening of states is cached up to a multiple of this, so that a chance likeness makes no new entry.
_OPENING_UNIT = 16
_REMEMBERED_STATES = 16_384


class TransformersEngine(Batcher[Prompt, Output]):
    """It reads all of a prompt's labels at once and continues any state, so it needs no chunks or prefix requests."""

    def __init__(self, weights: Weights, settings: ModelSettings, device: str) -> None:
        super().__init__()
        self.precision = dtype = choose_dtype(weights, settings, Placement(self.name, device))
        merging.check(weights, settings)
        merge = merging.should_merge(weights, settings)
        self._reader = self.on_thread(lambda: Reader(load_model(weights, dtype, device, merge=merge), device, weights))
        self._batch_tokens = _BATCH_TOKENS[device]
        capacity = cache_bytes(settings)
        # An oversized state is kept too, alone, or a request would compute it again for each batch of its questions.
        self._states: LRUCache[bytes, State] = LRUCache(capacity, getsizeof=lambda state: min(state.size, capacity))
        # The keys of the states that were asked about. A short one that comes back is read alone, and so is kept.
        self._seen: LRUCache[bytes, None] = LRUCache(_REMEMBERED_STATES)
        # The last state without images that was computed.
        self._latest = Prefix([])

    async def run(self, job: Job) -> JobResult:
        if job.warm_only:
            self._seen[job.prefix.key] = None
            [output] = await self.submit([self._as_read(Prompt(job.prefix, job.prompts[0].suffix[:1]))])
            return JobResult([], output.computed_tokens, prefix_requests=1)
        outputs = await self.submit(map(self._as_read, job.prompts))
        self._seen[job.prefix.key] = None
        return JobResult(outputs, sum(output.computed_tokens for output in outputs), job.prefix.packed in self._states)

    def _as_read(self, prompt: Prompt) -> Prompt:
        if self._is_long(prompt) or self._reader.layout == "whole":
            return Prompt(Prefix([], prompt.prefix.images), prompt.tokens, prompt.labels, prompt.marks)
        return prompt

    def _is_long(self, prompt: Prompt) -> bool:
        """Such a prompt encodes its positions differently from a cached state, and from shorter prompts."""
        return len(prompt) > self._reader.short_context

    def choose(self, waiting: Sequence[Prompt]) -> Sequence[int]:
        """Takes questions about the longest-waiting state, and if that is short and new, about others that are."""
        first, counts = waiting[0], Counter(prompt.prefix.key for prompt in waiting)

        def is_short_and_new(prefix: Prefix) -> bool:
            is_short = 0 < len(prefix.tokens) <= _SHORT_STATE and not prefix.images
            is_new = prefix.key not in self._seen and prefix.packed not in self._states
            return is_short and is_new and len(prefix.tokens) * (counts[prefix.key] - 1) <= _REPEATED_TOKENS

        if is_short_and_new(first.prefix):
            shared = 0
            fits = [p.prefix.salt == first.prefix.salt and is_short_and_new(p.prefix) for p in waiting]
        else:
            shared = len(first.prefix.tokens)
            fits = [p.prefix.key == first.prefix.key and self._is_long(p) == self._is_long(first) for p in waiting]
        places = list(itertools.compress(range(len(waiting)), fits))
        lengths = [len(waiting[at]) - shared for at in places]
        if self._reader.packs(first):
            totals = itertools.accumulate(lengths)
            return [at for at, total in zip(places, totals, strict=True) if at == 0 or total <= self._batch_tokens]
        return [places[at] for at in like_lengths(lengths, self._batch_tokens, self._batch_tokens // 5)]

    def read(self, batch: Sequence[Prompt]) -> list[Output]:
        prefixes = list({prompt.prefix.key: prompt.prefix for prompt in batch}.values())
        prefix = prefixes[0] if len(prefixes) == 1 else _common_opening(prefixes)
        known = start = self._cached(prefix)
        if known.length < len(prefix.tokens) and not prefix.images:
            # Two states in a row that begin alike show an opening, such as the system message, that more will have.
            opening, self._latest = _common_opening([prefix, self._latest]), prefix
            if known.length < len(opening.tokens) < len(prefix.tokens):
                self._keep(opening, start := self._reader.extend(known, opening))
        state, (first, *others) = self._reader.read(start, prefix, batch)
        if state is not start:
            self._keep(prefix, state)
        return [replace(first, computed_tokens=first.computed_tokens + start.length - known.length), *others]

    def _cached(self, prefix: Prefix) -> State:
        """Returns the state after `prefix`, or after its longest cached beginning, such as earlier turns."""
        if (key := prefix.packed) not in self._states:
            key = max(filter(key.startswith, self._states), key=len, default=b"")
        return self._states.get(key, EMPTY)

    def _keep(self, prefix: Prefix, state: State) -> None:
        self._states[prefix.packed] = state
        self.turnover += state.size / self._states.maxsize

    def close(self) -> None:
        super().close()
        del self._reader
        self._states.clear()


def _common_opening(prefixes: list[Prefix]) -> Prefix:
    """Prefixes under different salts have nothing in common."""
    salt = prefixes[0].salt
    common = common_length([prefix.tokens if prefix.salt == salt else [] for prefix in prefixes])
    return Prefix(prefixes[0].tokens[: common // _OPENING_UNIT * _OPENING_UNIT], salt=salt)
