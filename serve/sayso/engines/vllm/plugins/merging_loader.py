"""Runs in vLLM's worker process, and merges an adapter into each weight on its way from the file to the model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from sayso.checkpoint.adapter import Adapter, LoraLayer
from sayso.checkpoint.backbone import HEAD
from sayso.checkpoint.head import Head
from sayso.checkpoint.merging import merged
from sayso.engines.vllm.adapter import MERGE

_EMBEDDINGS = "model.embed_tokens"


class MergeAudit:
    """A worker extension. Naming it is also what makes each worker import this module."""

    def sayso_has_merged(self) -> bool:
        return MergingLoader.has_merged


# vLLM's loader refuses to read files under a format's name that it does not know.
@register_model_loader("safetensors")
class MergingLoader(DefaultModelLoader):  # type: ignore[misc]
    has_merged = False

    def load_model(self, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        self._merge, self._device = vllm_config.additional_config[MERGE], vllm_config.device_config.device
        return super().load_model(vllm_config, *args, **kwargs)

    def load_weights(self, model: Any, model_config: Any) -> None:
        # A head that is tied to the embeddings is not listed, and vLLM would skip its weights without a word.
        if not any(name.endswith(f"{HEAD}.weight") for name, _ in model.named_parameters()):
            raise ValueError("The head cannot be untied from the embeddings. Set merge_adapter to false.")
        super().load_weights(model, model_config)
        MergingLoader.has_merged = True

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        layers = {name: LoraLayer(*layer) for name, layer in self._merge["layers"].items()}
        adapter = Adapter(Path(self._merge["folder"]), layers, rank=0, parameters=0, has_bare_names=False)
        unused, head_name, head = set(layers), f"{HEAD}.weight", None

        def adapted(layer: str, weight: torch.Tensor) -> torch.Tensor:
            if layer not in layers:
                return weight
            unused.remove(layer)
            a, b = adapter.matrices_of(layer)
            return merged(weight, a.to(self._device), b.to(self._device), model_config.dtype)

        for name, weight in super().get_all_weights(model_config, model):
            if (layer := _layer_name(name)) == HEAD:
                head_name, head = name, weight
                continue
            if layer == _EMBEDDINGS and head is None:
                head = weight
            yield name, adapted(layer, weight)
        assert head is not None
        head = adapted(HEAD, head)
        if file := self._merge["head"]:
            head = head.to(model_config.dtype, copy=True)
            head[self._merge["labels"]] = Head(Path(file)).rows().to(head)
        yield head_name, head
        if unused:
            raise ValueError(f"The base model's files have no weights for {min(unused)}. Set merge_adapter to false.")


def _layer_name(tensor: str) -> str:
    """Returns the layer's name in the text-only model. A bias keeps its ending, and so matches no layer."""
    name = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", tensor)
    return name.removeprefix("language_model.").removesuffix(".weight")
