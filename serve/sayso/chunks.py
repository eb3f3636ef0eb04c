"""Questions with more options than the engine returns at once."""

from dataclasses import dataclass

from sayso.engines.protocol import Engine, Prompt, Reply
from sayso.engines.replies import read_logprobs


@dataclass(frozen=True, slots=True)
class Reading:
    """All of one prompt's labels, and what they cost."""

    logprobs: list[float]
    # Of the first chunk, which is the one that shows whether the state was in the cache.
    cached_tokens: int
    computed_tokens: int
    chunks: int


def split(labels: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    return [labels[start : start + size] for start in range(0, len(labels), size)]


async def read(engine: Engine, prompt: Prompt) -> Reading:
    """Asks for the chunks in turn, so that the later ones find the option list in the cache."""
    replies: list[Reply] = []
    logprobs: list[float] = []
    parts = split(prompt.labels, engine.max_labels)
    for chunk in parts:
        replies.append(await engine.score(prompt, chunk, keep=chunk is not parts[-1]))
        # Chunks share the engine's normaliser, so joining them is the whole merge.
        logprobs += read_logprobs(replies[-1], chunk)
    computed = sum(len(prompt) - reply.cached_tokens for reply in replies)
    return Reading(logprobs, replies[0].cached_tokens, computed, len(replies))
