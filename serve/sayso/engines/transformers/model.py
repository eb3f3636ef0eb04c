"""A transformers model with its adapter applied and its head cut down to the labels."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from sayso.checkpoint import Weights
from sayso.checkpoint.backbone import HEAD
from sayso.checkpoint.merging import merged
from sayso.errors import CheckpointError, ResourceError, one_line

_ONEDNN_WEIGHTS = 2**18


class LabelHead(torch.nn.Module):
    """The head's rows for the labels, in float32. The model's own scaling or capping still follows it."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return linear(hidden.float(), self.weight, self.bias)


def load_model(weights: Weights, dtype: str, device: str, *, merge: bool) -> Any:
    """Returns a model whose logits have one column for each of `weights.labels`."""
    backbone = weights.backbone
    is_whole = bool(weights.processor) or backbone.bare or not backbone.separable
    # A tied head is neither missed nor filled in, and the readout replaces it below.
    tied: dict[str, Any] = {"tie_word_embeddings": True} if backbone.bare else {}
    model = _load(AutoModelForImageTextToText if is_whole else AutoModelForCausalLM, weights, dtype, device, **tied)

    rows = list(weights.labels)
    full = model.get_output_embeddings()
    head = LabelHead(full.weight[rows].float(), None if full.bias is None else full.bias[rows].float())
    if weights.head:
        head.weight = weights.head.rows().to(device)
    if adapter := weights.adapter:
        decoder = model.get_decoder()
        for name in adapter.layers:
            a, b = (matrix.to(device) for matrix in adapter.matrices_of(name))
            if name == HEAD:
                head.weight += b[rows] @ a
            else:
                _adapt(decoder.get_submodule(name.removeprefix("model.")), a, b, getattr(torch, dtype), merge=merge)
    model.set_output_embeddings(head)
    return model


def load_encoder(weights: Weights, dtype: str, device: str) -> Any:
    return _load(AutoModel, weights, dtype, device)


def _load(loader: Any, weights: Weights, dtype: str, device: str, **more: Any) -> Any:
    source = weights.backbone.source
    try:
        model, report = loader.from_pretrained(
            source.folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **more
        )
        model = model.requires_grad_(False).eval().to(device)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ResourceError(f"Too little memory for {source.name} in {dtype} on the {device}.") from error
    except Exception as error:
        raise CheckpointError(f"{source.name}: the weights cannot be loaded: {one_line(error)}") from error
    # transformers would fill them with random numbers. Nothing reads the output of an encoder's own pooler.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise CheckpointError(f"{source.name}: {len(missing)} weights are missing, such as {missing[0]}.")
    if (device, dtype) == ("cpu", "float32") and torch.backends.mkl.is_available():  # type: ignore[no-untyped-call]
        _use_onednn(model)
    return model


def _use_onednn(model: Any) -> None:
    """On x86, torch gives float32 products to MKL, which on AMD's processors is half as fast as oneDNN."""

    def forward(layer: torch.nn.Linear, hidden: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(hidden, layer.weight, layer.bias, "none", [], "")

    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for layer in model.modules():
            # A small layer would not repay the kernel that is compiled for each new length.
            if type(layer) is torch.nn.Linear and layer.weight.numel() >= _ONEDNN_WEIGHTS:
                layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def _adapt(module: Any, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, *, merge: bool) -> None:
    if merge:
        module.weight.data = merged(module.weight, a, b, dtype)
    else:
        module.register_forward_hook(partial(_add_update, a.to(dtype), b.to(dtype)))


def _add_update(
    a: torch.Tensor, b: torch.Tensor, _: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    return output + linear(linear(inputs[0], a), b)
