"""What the pipeline asks of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sayso.core.prompts import Prompt


@dataclass(frozen=True, slots=True)
class Reply:
    # By label. All replies about one prompt share a normaliser, whichever labels they hold.
    logprobs: dict[int, float]
    cached_tokens: int
    # The labels that the engine did not return, and that have a stand-in among `logprobs`.
    estimated: tuple[int, ...] = ()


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
    name: str
    max_labels: int
    """The most labels that one call to `score` may ask for."""
    snapshot_unit: int | None
    """Set when prompts share a prefix only from a checkpoint that an earlier request left behind.

    A request of n tokens that is kept leaves one at (n - 1) // unit * unit.
    """

    @property
    def turnover(self) -> float:
        """How many times over the cache has been filled since the start; an estimate from above."""

    def footprint(self, tokens: int) -> float:
        """The share of the cache that so many new tokens take while they run; 0 if no state waits there for them."""

    async def score(self, prompt: Prompt, labels: Sequence[int], *, keep: bool = False) -> Reply:
        """The logprob of each label as the next token. Cancelling the call drops the work.

        `keep` says that a later call will need this prompt from the cache.
        """

    async def check(self) -> None:
        """Raises `EngineError` if the engine has died."""

    def close(self) -> None: ...
