"""Runs a job on an engine that completes one prompt in each call, as vLLM and llama-server do."""

import asyncio
import dataclasses
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from sayso.errors import BadReplyError
from sayso.runtime.engines.base import Engine, Job, JobResult, Output
from sayso.runtime.prompts import Prompt

# A snapshot costs an engine step, so it is taken only if it can save at least this many tokens.
MIN_SAVING = 128


@dataclass(frozen=True, slots=True)
class Reply:
    """The engine's answer to one call."""

    # By label. They do not depend on which labels were asked for, so those of one prompt's chunks can simply be joined.
    logprobs: dict[int, float]
    cached_tokens: int
    # The labels that the engine did not return, and whose logprobs are estimates.
    estimated: tuple[int, ...] = ()
    # What the model's own head gave for a prompt without labels.
    values: Sequence[float] = ()


@dataclass(slots=True)
class _PrefixRequest:
    task: asyncio.Task[int]
    jobs: int = 0
    is_paid_for: bool = False


class CompletionEngine(Engine):
    """A subclass provides `complete`, which takes at most `max_labels` labels.

    A hybrid model can resume only from a snapshot of its recurrent layers, at a multiple of `snapshot_unit`. An engine
    that `stops_anywhere` takes that snapshot in the middle of the first prompt about a state. Another engine takes one
    only just before a prompt's end, so there a new state first goes through alone, as a prefix request.
    """

    def __init__(self, max_labels: int, snapshot_unit: int | None, *, stops_anywhere: bool = False) -> None:
        self.max_labels, self.snapshot_unit, self.stops_anywhere = max_labels, snapshot_unit, stops_anywhere
        self._prefix_requests: dict[bytes, _PrefixRequest] = {}

    @abstractmethod
    async def complete(self, prompt: Prompt, labels: Sequence[int], *, keep: int = 0) -> Reply:
        """Returns each label's logprob as the next token. Later calls will begin with the first `keep` tokens."""

    async def run(self, job: Job) -> JobResult:
        length, unit = len(job.prefix.tokens), self.snapshot_unit
        snapshot = length // unit * unit if unit else 0
        if job.warm_only:
            async with self._prefix_first(job.prompts[0], snapshot if unit else length) as prefix_tokens:
                return JobResult([], prefix_tokens, prefix_requests=min(prefix_tokens, 1))

        is_worth_it = snapshot * max(len(job.prompts) - 1, 1) >= MIN_SAVING
        # A prompt leaves one snapshot, and a prompt in chunks needs that for its option list.
        needs_no_request = self.stops_anywhere and all(len(p.labels) <= self.max_labels for p in job.prompts)
        keep = snapshot if needs_no_request and is_worth_it else 0
        goes_first = (is_worth_it and not keep and not job.is_cached) or job.prefix.key in self._prefix_requests
        async with self._prefix_first(job.prompts[0], snapshot if goes_first else 0) as prefix_tokens:
            tasks = [asyncio.create_task(self._complete_chunks(prompt, keep)) for prompt in job.prompts]
            try:
                replies = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        pairs = list(zip(job.prompts, replies, strict=True))
        computed = sum(len(prompt) - reply.cached_tokens for prompt, chunks in pairs for reply in chunks)
        # A hit alone proves nothing, because it may be on a longer prompt's snapshot and not on the state's.
        was_kept = not unit or goes_first or job.is_cached
        has_missed = any(chunks[0].cached_tokens < snapshot for chunks in replies)
        is_cached = bool(keep) or (was_kept and not has_missed)
        outputs = [self._join(prompt.labels, chunks) for prompt, chunks in pairs]
        return JobResult(
            outputs, prefix_tokens + computed, is_cached, 1 if prefix_tokens or (keep and has_missed) else 0
        )

    async def _call(self, prompt: Prompt, labels: Sequence[int], *, keep: int) -> Reply:
        reply = await self.complete(prompt, labels, keep=keep)
        self.progress += 1
        return reply

    async def _complete_chunks(self, prompt: Prompt, keep: int) -> list[Reply]:
        """Asks for the chunks one after the other, so that the later ones find the option list in the cache."""
        labels, size = prompt.labels, self.max_labels
        return [
            await self._call(
                prompt, labels[start : start + size], keep=len(prompt) - 1 if start + size < len(labels) else keep
            )
            for start in range(0, len(labels) or 1, size)
        ]

    def _join(self, labels: Sequence[int], chunks: list[Reply]) -> Output:
        try:
            logprobs = [chunks[at // self.max_labels].logprobs[label] for at, label in enumerate(labels)]
        except KeyError as error:
            raise BadReplyError(f"The engine's reply lacks the label {error}.") from None
        estimated = tuple(labels.index(label) for reply in chunks for label in reply.estimated)
        return Output(logprobs, estimated, len(chunks), chunks[0].values)

    @asynccontextmanager
    async def _prefix_first(self, prompt: Prompt, length: int) -> AsyncIterator[int]:
        """Enters once the prompt's first `length` tokens are cached. Yields the tokens computed for this job.

        Jobs about one state share a prefix request. It is cancelled only when the last of them has left.
        """
        if not length:
            yield 0
            return
        if (key := prompt.prefix.key) not in self._prefix_requests:
            self._prefix_requests[key] = _PrefixRequest(asyncio.create_task(self._send_prefix(prompt, length)))
        shared = self._prefix_requests[key]
        shared.jobs += 1
        try:
            computed = await asyncio.shield(shared.task)
            was_paid_for, shared.is_paid_for = shared.is_paid_for, True
            yield 0 if was_paid_for else computed
        finally:
            shared.jobs -= 1
            # Once a job has ended, the scheduler knows whether the state is cached, and tells later jobs.
            if (shared.task.done() or not shared.jobs) and self._prefix_requests.get(key) is shared:
                shared.task.cancel()
                del self._prefix_requests[key]

    async def _send_prefix(self, prompt: Prompt, length: int) -> int:
        # An image cannot be cut. It ends less than a unit after the snapshot.
        end = max(length, len(prompt.prefix.images.tokens) - 1) if prompt.prefix.images else length
        # One token past the snapshot is the least that leaves the snapshot behind.
        state = dataclasses.replace(prompt.prefix, tokens=prompt.prefix.tokens[:end])
        request = Prompt(state, [prompt.tokens[end]], prompt.labels[:1])
        return len(request) - (await self._call(request, request.labels, keep=end)).cached_tokens
