"""Cuts a request into jobs and feeds them to the engine, so that nobody waits behind all of its questions."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from sayso.runtime.engines.base import JobResult
from sayso.runtime.prompts import Cost, Prompt
from sayso.runtime.scheduler.limits import Limits

# The prompts of one job, which have one prefix.
Batch = list[Prompt]


def split(prompts: Sequence[Prompt], most_prompts: int, most_tokens: float, shares_prefixes: bool) -> list[Batch]:
    """A prompt that has over `most_tokens` by itself is a job of its own. A shared state's tokens do not count."""
    batches: list[Batch] = []
    filling: dict[bytes, tuple[Batch, int]] = {}
    for prompt in prompts:
        length = len(prompt.suffix) if shares_prefixes else len(prompt)
        batch, tokens = filling.get(prompt.prefix.key, ([], 0))
        if not batch or len(batch) >= most_prompts or tokens + length > most_tokens:
            batch, tokens = [], 0
            batches.append(batch)
        batch.append(prompt)
        filling[prompt.prefix.key] = batch, tokens + length
    return batches


async def feed(
    batches: list[Batch], run: Callable[[Batch], Coroutine[Any, Any, JobResult]], limits: Limits, shares_prefixes: bool
) -> list[JobResult]:
    """Runs as many at once as one request may. The first failure, or the caller's leaving, cancels the rest."""
    if len(batches) == 1:
        return [await run(batches[0])]
    tasks: list[asyncio.Task[JobResult]] = []
    running: dict[asyncio.Task[JobResult], Batch] = {}

    def fits(batch: Batch) -> bool:
        prompts = [prompt for each in (*running.values(), batch) for prompt in each]
        tokens = Cost.of(prompts, shares_prefixes).own_tokens
        return len(prompts) <= limits.request_prompts and tokens <= limits.request_tokens

    try:
        for batch in batches:
            while running and not fits(batch):
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    del running[task]
                    task.result()
            tasks.append(asyncio.create_task(run(batch)))
            running[tasks[-1]] = batch
        return await asyncio.gather(*tasks)
    finally:
        for task in running:
            task.cancel()
