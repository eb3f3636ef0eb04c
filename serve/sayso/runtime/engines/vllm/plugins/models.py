"""Runs inside vLLM: its Qwen3.5, taught to load the files of a readout checkpoint and of Clef."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from vllm.model_executor.models.utils import WeightsMapper

# This package picks the class for the device, and on CUDA that has fused kernels.
from vllm.models.qwen3_5 import Qwen3_5ForConditionalGeneration

from sayso.runtime.checkpoint.head import CLEF_HEAD

_HEAD = "lm_head.weight"


class SaysoClef(Qwen3_5ForConditionalGeneration):  # type: ignore[misc]
    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        # When the weights have no index, vLLM lists the file of Clef's own head among them.
        with safe_open(Path(self.model_config.model) / CLEF_HEAD, "pt") as head:
            in_head = set(head.keys())
        return super().load_weights((name, weight) for name, weight in weights if name not in in_head)


class SaysoReadout(Qwen3_5ForConditionalGeneration):  # type: ignore[misc]
    """A bare backbone whose language head is the readout."""

    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={
            "language_model.": "language_model.model.",
            _HEAD: f"language_model.{_HEAD}",
            "mtp.": None,
            # The readout's own file, which vLLM lists among the weights when they have no index.
            "weight": None,
        }
    )

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        return super().load_weights(itertools.chain(weights, self._head()))

    def _head(self) -> Iterator[tuple[str, torch.Tensor]]:
        config, folder = self.model_config.hf_text_config, Path(self.model_config.model)
        readout = load_file(folder / "readout.safetensors")["weight"]
        head = readout.new_zeros(config.vocab_size, config.hidden_size, dtype=self.model_config.dtype)
        head[json.loads((folder / "decision_config.json").read_bytes())["token_ids"]] = readout.to(head.dtype)
        yield _HEAD, head
