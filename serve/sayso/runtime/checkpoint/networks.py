"""The two ways in which a family brings a network of its own. Each turns a prompt's marks into scores."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from sayso.runtime.checkpoint.backbone import Backbone
from sayso.runtime.prompts import Marks, Prompt

if TYPE_CHECKING:
    from torch import Tensor, nn

# It takes the final hidden states of a prompt's last tokens, and the prompt's marks.
Score = Callable[["Tensor", Marks], "Tensor"]


class Encoder(Protocol):
    """A whole model that reads each prompt in both directions. A row without marks gets its features."""

    @property
    def reading(self) -> list[Any]:
        """What decides the answers besides the weights and the prompts. It is part of the prompts' hash."""

    @property
    def example(self) -> Prompt:
        """A prompt with the model's own tokens and marks. Words may be inserted after its first token."""

    def count_scores(self, marks: Marks) -> int:
        """Returns how many of a row's scores belong to a prompt with these marks."""

    def load(self, backbone: Backbone, dtype: str, device: str) -> "nn.Module":
        """Returns a network that takes the tensors of a `Padded` batch, and returns its features and its scores.

        On a CPU it is traced, so what it computes for a batch with marks must be right for any other batch too.
        """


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
