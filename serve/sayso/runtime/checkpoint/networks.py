"""The two ways in which a family brings a network of its own. Each turns a prompt's marks into scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sayso.runtime.prompts import Marks, Prompt

if TYPE_CHECKING:
    from torch import Tensor

# It takes the final hidden states of a prompt's last tokens, and the prompt's marks.
Score = Callable[["Tensor", Marks], "Tensor"]


@dataclass(frozen=True, slots=True)
class Encoder:
    """A whole model that reads each prompt in both directions. A row without marks gets its features."""

    # It takes the backbone, the dtype and the device. Its network takes the tensors of a `Padded` batch, and returns
    # the features and the scores. On a CPU that is traced, so what it computes for a batch with marks must be right
    # for any other batch too.
    load: partial[Any]
    # What decides the answers besides the weights and the prompts. It is part of the prompts' hash.
    reading: list[Any]
    # A prompt with the model's own tokens and marks. Words may be inserted after its first token.
    example: Prompt


@dataclass(frozen=True, slots=True)
class Scorer:
    """A head over a causal model's hidden states. It is pickled to reach vLLM's worker, so it holds no tensors."""

    # It takes the device.
    load: Callable[[str], Score]
    # The file of its weights, if it has any of its own.
    file: Path | None = None
    parameters: int = 0
    # It needs the state's hidden states too, and no cache keeps those.
    reads_state: bool = False


def scores_or_features(score: Score, hidden: "Tensor", marks: Marks) -> "Tensor":
    """Without marks, a causal model gives its last hidden state."""
    return score(hidden, marks) if marks else hidden[-1].float()
