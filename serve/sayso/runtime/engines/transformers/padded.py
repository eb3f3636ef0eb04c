"""A batch of prompts as the arrays that an encoder's network takes, and what such networks have in common."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import numpy
import torch
from numpy.typing import NDArray

from sayso.runtime.prompts import Prompt

# The features and the scores, each with a row for every prompt.
Outputs = tuple[NDArray[numpy.float32], NDArray[numpy.float32]]
# By model type, the name of a layer's feed-forward part. These models' classifiers read only the first token.
_FEED_FORWARD = dict.fromkeys(("bert", "deberta-v2", "electra", "mpnet", "roberta", "xlm-roberta"), "intermediate")
_FEED_FORWARD |= {"distilbert": "ffn", "modernbert": "mlp"}


class Padded(NamedTuple):
    """These are the arguments of the network's `forward`, in their order."""

    tokens: NDArray[numpy.int32]
    # It is 1 for a prompt's own tokens, and 0 for padding.
    mask: NDArray[numpy.int32]
    # Each row has its prompt's marks, and then zeros. There are at least two columns, so that no slice is empty.
    marks: NDArray[numpy.int32]
    # How many of the first positions a classifier's last layer must compute. Features need them all.
    positions_read: NDArray[numpy.int32]

    @classmethod
    def of(cls, prompts: Sequence[Prompt], padding: int, least_length: int = 0) -> Self:
        length, own_marks = max(least_length, *map(len, prompts)), [prompt.marks for prompt in prompts]
        return cls(
            _table([prompt.tokens for prompt in prompts], length, padding),
            _table([[1] * len(prompt) for prompt in prompts], length, 0),
            _table(own_marks, max(2, *map(len, own_marks)), 0),
            numpy.array(1 if all(own_marks) else length, numpy.int32),
        )

    def tensors(self, device: str) -> tuple[torch.Tensor, ...]:
        """The last stays on the CPU, where reading it waits for no kernel."""
        *tables, positions_read = (torch.from_numpy(each).long() for each in self)
        return *(table.to(device) for table in tables), positions_read

    @torch.inference_mode()
    def through(self, network: torch.nn.Module, device: str) -> Outputs:
        features, scores = network(*self.tensors(device))
        return features.float().cpu().numpy(), scores.float().cpu().numpy()


def _table(rows: Sequence[Sequence[int]], width: int, filler: int) -> NDArray[numpy.int32]:
    cells = itertools.chain.from_iterable([*row, *[filler] * (width - len(row))] for row in rows)
    return numpy.fromiter(cells, numpy.int32, len(rows) * width).reshape(-1, width)


def mean_of_tokens(hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return hidden.float().masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True)


def at_positions(hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Returns the hidden states at each row's own positions."""
    return hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[2]))


def last_feed_forward(model: Any) -> torch.nn.Module | None:
    """Returns the part of the last layer that `only_first` may cut short, if this kind of model has one."""
    name = _FEED_FORWARD.get(model.config.model_type)
    found = [module for path, module in model.base_model.named_modules() if path.endswith(f".{name}")]
    return found[-1] if found else None


def only_first(positions: torch.Tensor | int, part: torch.nn.Module | None) -> AbstractContextManager[Any]:
    """Has `part` compute the first position or all of them. With one, the others' hidden states mean nothing."""
    return part.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :positions]) if part else nullcontext()
