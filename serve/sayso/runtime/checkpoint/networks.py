"""The two ways in which a family brings a network of its own. Each turns a prompt's marks into scores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from sayso.runtime.checkpoint.backbone import Backbone
from sayso.runtime.prompts import Marks

if TYPE_CHECKING:
    from torch import Tensor

# It takes a padded batch of tokens, which of those are real, and each row's marks. It returns a vector for each row.
Encode = Callable[["Tensor", "Tensor", Sequence[Marks]], Sequence["Tensor"]]
# It takes the final hidden states of a prompt's last tokens, and the prompt's marks.
Score = Callable[["Tensor", Marks], "Tensor"]


class Encoder(Protocol):
    """A whole model that reads each prompt in both directions. A row without marks gets its features."""

    @property
    def reading(self) -> list[Any]:
        """What decides the answers besides the weights and the prompts. It is part of the prompts' hash."""

    def load(self, backbone: Backbone, dtype: str, device: str) -> Encode: ...


class Scorer(Protocol):
    """A head over a causal model's hidden states. It is pickled to reach vLLM's worker, so it holds no tensors."""

    @property
    def file(self) -> Path | None:
        """The file of its weights, if it has any of its own."""

    @property
    def parameters(self) -> int: ...

    @property
    def reads_state(self) -> bool:
        """It needs the state's hidden states too, and no cache keeps those."""

    def load(self, device: str) -> Score: ...


def scores_or_features(score: Score, hidden: "Tensor", marks: Marks) -> "Tensor":
    """Without marks, a causal model gives its last hidden state."""
    return score(hidden, marks) if marks else hidden[-1].float()
