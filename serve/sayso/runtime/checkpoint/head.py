"""A trained head in a file of its own: one row for each label, in place of the language model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from sayso.errors import one_line
from sayso.runtime.checkpoint.backbone import Backbone
from sayso.runtime.checkpoint.source import Source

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


def read_head(source: Source, name: str, labels: tuple[int, ...], backbone: Backbone, *, with_bias: bool) -> HeadFile:
    """`with_bias` allows a bias beside the rows, for a format that applies it from another file."""
    source.fetch([name])
    head = HeadFile(source.folder / name)
    try:
        with safe_open(head.file, "pt") as tensors:
            others = set(tensors.keys()) - {"weight", *(["bias"] if with_bias else [])}
        rows = head.rows()
    except (OSError, SafetensorError) as error:
        raise source.refuse(name, f"cannot be read ({one_line(error)})") from None
    if others:
        raise source.refuse(name, f"holds {min(others)}, which this format does not have")
    if tuple(rows.shape) != (shape := (len(labels), backbone.hidden_size)):
        raise source.refuse(name, f"weight should have the shape {shape}, but has {tuple(rows.shape)}")
    if not rows.isfinite().all():
        raise source.refuse(name, "weight holds numbers that are not finite")
    return head
