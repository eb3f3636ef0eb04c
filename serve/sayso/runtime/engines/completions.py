"""Runs a job on an engine that completes one prompt in each call, as vLLM and llama-server do."""

import asyncio
import dataclasses
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from sayso.runtime.engines.base import Engine, Job, JobResult, Output
from sayso.runtime.prompts import Prompt

# A snapshot costs an engine step, so it is taken only if it can save at least this many tokens.
MIN_SAVING = 128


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
    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        """Later calls will begin with the first `keep` tokens. No logprob may depend on which labels were asked for."""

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
        # A hit alone proves nothing, because it may be on a longer prompt's snapshot and not on the state's.
        was_kept = not unit or goes_first or job.is_cached
        hits = (len(prompt) - chunks[0].computed_tokens for prompt, chunks in zip(job.prompts, replies, strict=True))
        has_missed = any(cached < snapshot for cached in hits)
        is_cached, outputs = bool(keep) or (was_kept and not has_missed), list(map(self._joined, replies))
        computed = prefix_tokens + sum(output.computed_tokens for output in outputs)
        return JobResult(outputs, computed, is_cached, 1 if prefix_tokens or (keep and has_missed) else 0)

    async def _complete_chunks(self, prompt: Prompt, keep: int) -> list[Output]:
        """Asks for the chunks one after the other, so that the later ones find the option list in the cache."""
        labels, size, chunks = prompt.labels, self.max_labels, []
        for start in range(0, len(labels) or 1, size):
            chunk = Prompt(prompt.prefix, prompt.suffix, labels[start : start + size], prompt.marks)
            chunks.append(await self.complete(chunk, keep=len(prompt) - 1 if start + size < len(labels) else keep))
            self.progress += 1
        return chunks

    def _joined(self, chunks: list[Output]) -> Output:
        logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs]
        estimated = tuple(nth * self.max_labels + at for nth, chunk in enumerate(chunks) for at in chunk.estimated)
        return Output(logprobs, estimated, len(chunks), chunks[0].values, sum(c.computed_tokens for c in chunks))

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
        [output] = await self._complete_chunks(Prompt(state, [prompt.tokens[end]], prompt.labels[:1]), end)
        return output.computed_tokens
