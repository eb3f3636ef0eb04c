"""One request's share of the engine, so that the next caller never waits behind all of its questions."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from sayso.engines.protocol import Prompt

# Either is enough to fill a batch. A prompt that is over the tokens by itself runs alone.
MAX_PROMPTS = 64
MAX_TOKENS = 8192

T = TypeVar("T")


async def read_all(
    prompts: Sequence[Prompt], read: Callable[[Prompt], Coroutine[Any, Any, T]], *, shares_prefixes: bool = True
) -> list[T]:
    """Reads all the prompts or none: the first failure, or the caller's leaving, cancels the rest."""
    tasks: list[asyncio.Task[T]] = []
    # The tokens of each prompt in the engine, not counting the state that they share.
    running: dict[asyncio.Task[T], int] = {}
    try:
        for prompt in prompts:
            tokens = len(prompt.suffix) if shares_prefixes else len(prompt)
            while running and (len(running) == MAX_PROMPTS or sum(running.values()) + tokens > MAX_TOKENS):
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
