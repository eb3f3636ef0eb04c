"""One request's share of the engine, so that the next caller never waits behind all of its questions."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from sayso.core.prompts import Prompt

# Either is enough to fill a batch. A prompt that is over the tokens by itself runs alone.
MAX_PROMPTS = 64
MAX_TOKENS = 8192

T = TypeVar("T")
# For work that gives way: waits until the engine has time to spare, and returns the tokens that may be in it.
Budget = Callable[[], Awaitable[float]]


async def read_all(
    prompts: Sequence[Prompt],
    read: Callable[[Prompt], Coroutine[Any, Any, T]],
    budget: Budget | None = None,
    *,
    shares_prefixes: bool = True,
) -> list[T]:
    """Reads all the prompts or none: the first failure, or the caller's leaving, cancels the rest."""
    tasks: list[asyncio.Task[T]] = []
    # The tokens of each prompt in the engine, not counting the state that they share.
    running: dict[asyncio.Task[T], int] = {}
    try:
        for prompt in prompts:
            tokens = len(prompt.suffix) if shares_prefixes else len(prompt)
            while True:
                # The first prompt never gives way: until it is answered, others may be waiting for its cache space.
                most = min(MAX_TOKENS, await budget()) if budget and tasks else MAX_TOKENS
                if not running or (len(running) < MAX_PROMPTS and sum(running.values()) + tokens <= most):
                    break
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    del running[task]
                    task.result()
            tasks.append(asyncio.create_task(read(prompt)))
            running[tasks[-1]] = tokens
        await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
    return [task.result() for task in tasks]
