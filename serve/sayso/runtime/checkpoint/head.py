"""A trained head in a file of its own: one row for each label, in place of the language model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

if TYPE_CHECKING:
    import torch

# The files of Clef's head, which scores all of a request's options at once.
CLEF_CONFIG, CLEF_HEAD = "joint_head_config.json", "joint_head.safetensors"


@dataclass(frozen=True, slots=True)
class HeadFile:
    file: Path

    def rows(self) -> "torch.Tensor":
        with safe_open(self.file, "pt") as tensors:
            rows: torch.Tensor = tensors.get_tensor("weight").float()
        return rows
