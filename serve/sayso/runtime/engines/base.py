"""What a replica asks of an engine."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.prompts import Prefix, Prompt


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    """A state with some of its questions. All the prompts have the same prefix."""

    prompts: Sequence[Prompt]
    # Whether the scheduler believes that the engine still has the state. This changes the cost, and never an answer.
    is_cached: bool = False
    # Put the state in the cache, and answer nothing.
    warm_only: bool = False
    # What the job would compute if nothing were cached.
    tokens: int = 0

    @property
    def prefix(self) -> Prefix:
        return self.prompts[0].prefix


@dataclass(frozen=True, slots=True)
class Output:
    """What the model gave for one prompt."""

    # For each of the prompt's labels, its logprob as the next token.
    logprobs: Sequence[float]
    # The positions of the labels that the engine did not return, so that their logprobs are estimates.
    estimated: tuple[int, ...] = ()
    # The number of engine calls that the labels were spread over.
    chunks: int = 1
    # A prompt without labels gets these instead: the scores of the model's own head, or its features.
    values: Sequence[float] = ()
    # The first prompt that needs a shared token pays for it.
    computed_tokens: int = 0

    @property
    def features(self) -> Sequence[float]:
        """What a learned fit reads. Logprobs are centred, because engines normalise them over different tokens."""
        if self.values:
            return self.values
        mean = statistics.fmean(self.logprobs)
        return [logprob - mean for logprob in self.logprobs]


@dataclass(frozen=True, slots=True)
class JobResult:
    """A job's outputs, in the order of its prompts, and what they cost."""

    outputs: list[Output]
    computed_tokens: int
    # Whether a later job will find the state in the cache.
    is_cached: bool = True
    prefix_requests: int = 0


@dataclass(frozen=True, slots=True)
class Export:
    """Turns on vLLM's own metrics, under this model name."""

    model: str
    through_ray: bool = False


class Vocabulary(Protocol):
    """The checkpoint's tokenizer."""

    def encode_trusted(self, text: str) -> list[int]: ...

    def decode(self, tokens: list[int]) -> str: ...


class Engine(Protocol):
    """Runs a model. The scheduler reads `turnover` and `footprint` to keep its record of the engine's cache."""

    name: str
    # The dtype that it computes in, or for a server, whatever that says about its arithmetic.
    precision: str = ""
    # How many times over the cache has been filled since the start. It may be an overestimate.
    turnover: float = 0.0
    # It is raised whenever a part of a job is done, so that the watchdog does not take a long job for a hang.
    progress: int = 0

    def footprint(self, tokens: int) -> float:
        """Returns the share of the cache to set aside for so many new tokens, if the engine needs that done."""
        return 0.0

    async def run(self, job: Job) -> JobResult:
        """Answers all of a job's prompts, or raises `EngineError`. Cancelling the call drops the work."""

    async def check(self) -> None:
        """Raises `EngineError` if the engine's process has died."""
        return

    def close(self) -> None: ...
