"""Questions with more options than the engine returns at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sayso.calibration.scale import Scale
from sayso.core.decision import Readout
from sayso.core.prompts import Prompt
from sayso.engines.base import Engine, Reply
from sayso.engines.replies import read_logprobs


@dataclass(frozen=True, slots=True)
class Reading:
    """All of one prompt's labels, and what they cost."""

    logprobs: Sequence[float]
    # Of the first chunk, which is the one that shows whether the state was in the cache.
    cached_tokens: int = 0
    computed_tokens: int = 0
    chunks: int = 0
    # The labels that the engine estimated, by their places.
    estimated: dict[int, int] = field(default_factory=dict)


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
    estimated = {prompt.labels.index(label): label for reply in replies for label in reply.estimated}
    return Reading(logprobs, replies[0].cached_tokens, computed, len(replies), estimated)


def readout(readings: Sequence[Reading], scale: Scale) -> Readout:
    """Of one question."""
    tokens = tuple(label for reading in readings for label in reading.estimated.values())
    if scale.isolated:
        estimated = [at for at, reading in enumerate(readings) if reading.estimated]
    else:
        estimated = sorted({at for reading in readings for at in reading.estimated})
    logprobs = list(scale.merge([reading.logprobs for reading in readings]))
    return Readout(logprobs, list(scale.bias) or [0.0] * len(logprobs), scale.temperature, tuple(estimated), tokens)
