"""Runs in vLLM's worker process. It merges an adapter as the weights load, or joins a text model to its encoder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from sayso.runtime.checkpoint.adapter import Adapter, LoraLayer
from sayso.runtime.checkpoint.backbone import HEAD, in_multimodal_model
from sayso.runtime.checkpoint.head import HeadFile
from sayso.runtime.checkpoint.merging import merged
from sayso.runtime.engines.vllm.adapter import MERGE
from sayso.runtime.engines.vllm.vllm_args import TEXT_FILES

Tensors = Iterator[tuple[str, torch.Tensor]]

_EMBEDDINGS = "model.embed_tokens"


# vLLM's loader refuses to read files under a format's name that it does not know.
@register_model_loader("safetensors")
class Loader(DefaultModelLoader):  # type: ignore[misc]
    """Unless `additional_config` asks for more, it does what vLLM's own loader does."""

    has_merged = False

    def load_model(self, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        self._merge, self._device = vllm_config.additional_config.get(MERGE), vllm_config.device_config.device
        self._text_files = vllm_config.additional_config.get(TEXT_FILES, ())
        return super().load_model(vllm_config, *args, **kwargs)

    def load_weights(self, model: Any, model_config: Any) -> None:
        # A head that is tied to the embeddings is not listed, and vLLM would skip its weights without a word.
        has_head = any(name.endswith(f"{HEAD}.weight") for name, _ in model.named_parameters())
        if self._merge and self._merge["labels"] and not has_head:
            raise ValueError("The head cannot be untied from the embeddings. Set merge_adapter to false.")
        super().load_weights(model, model_config)
        Loader.has_merged = bool(self._merge)

    def get_all_weights(self, model_config: Any, model: Any) -> Tensors:
        tensors = super().get_all_weights(model_config, model)
        yield from self._merged(tensors, model_config.dtype) if self._merge else tensors
        for file in self._text_files:
            yield from ((in_multimodal_model(name), tensor) for name, tensor in load_file(file).items())

    def _merged(self, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        layers = {name: LoraLayer(*layer) for name, layer in self._merge["layers"].items()}
        adapter = Adapter(Path(self._merge["folder"]), layers, rank=0, parameters=0, needs_renaming=False)
        unused, head_name, head = set(layers), f"{HEAD}.weight", None

        def adapted(layer: str, weight: torch.Tensor) -> torch.Tensor:
            if layer not in layers:
                return weight
            unused.remove(layer)
            a, b = adapter.matrices_of(layer)
            return merged(weight, a.to(self._device), b.to(self._device), dtype)

        for name, weight in tensors:
            if (layer := _layer_name(name)) == HEAD:
                head_name, head = name, weight
                continue
            if layer == _EMBEDDINGS and head is None:
                head = weight
            yield name, adapted(layer, weight)
        assert head is not None
        head = adapted(HEAD, head)
        if file := self._merge["head"]:
            head = head.to(dtype, copy=True)
            head[self._merge["labels"]] = HeadFile(Path(file)).rows().to(head)
        yield head_name, head
        if unused:
            raise ValueError(f"The base model's files have no weights for {min(unused)}. Set merge_adapter to false.")


def _layer_name(tensor: str) -> str:
    """Returns the layer's name in the text-only model. A bias keeps its ending, and so matches no layer."""
    name = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", tensor)
    return name.removeprefix("language_model.").removesuffix(".weight")
