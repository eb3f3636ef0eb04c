"""A transformers model with its adapter applied and its head cut down to the labels."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear

from sayso.errors import CheckpointError, ResourceError, one_line
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import HEAD, Backbone, in_multimodal_model
from sayso.runtime.checkpoint.merging import merged
from sayso.runtime.engines.hardware import onednn_takes_bfloat16

_ONEDNN_WEIGHTS = 2**18
_KEPT_BYTES = 31 * 2**20


class LabelHead(torch.nn.Module):
    """The head's rows for the labels, in float32. The model's own scaling or capping still follows it."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return linear(hidden.float(), self.weight, self.bias)


def load_model(weights: Weights, dtype: str, device: str, *, merge: bool) -> Any:
    """Returns a model whose logits have a column for each label. Under a scorer, they are its hidden states."""
    backbone = weights.backbone
    is_whole = bool(weights.processor) or (backbone.bare and backbone.multimodal) or not backbone.separable
    # A tied head is neither missed nor filled in, and it is replaced below.
    tied: dict[str, Any] = {"tie_word_embeddings": True} if backbone.bare else {}
    if backbone.vision_file:
        tensors = {in_multimodal_model(k): tensor for file in backbone.files() for k, tensor in load_file(file).items()}
        model = load_from_tensors(backbone, tensors, dtype, device)
    else:
        loader = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
        model = load(loader, backbone, dtype, device, **tied)

    rows = list(weights.labels)
    full = model.get_output_embeddings()
    head = LabelHead(full.weight[rows].float(), None if full.bias is None else full.bias[rows].float())
    if weights.head:
        head.weight = weights.head.rows().to(device)
    if adapter := weights.adapter:
        language = torch.nn.ModuleDict({"model": model.get_decoder()}) if backbone.multimodal else model
        for name in adapter.layers:
            a, b = (matrix.to(device) for matrix in adapter.matrices_of(name))
            if name == HEAD:
                head.weight += b[rows] @ a
            else:
                _adapt(language.get_submodule(name), a, b, getattr(torch, dtype), merge=merge)
    model.set_output_embeddings(torch.nn.Identity() if weights.scorer else head)
    if (device, dtype) == ("cpu", "bfloat16"):
        _mix_precisions(model)
        # Once a block this large has been freed, glibc keeps smaller ones. Else it would hand a layer's activations
        # back to the system, and faulting them in again takes a tenth of a long pass.
        torch.empty(_KEPT_BYTES, dtype=torch.uint8)
    return model


def decoder_layers(model: Any) -> Any:
    """Architectures give this list different names."""
    lists = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def _mix_precisions(model: Any) -> None:
    """Keeps the sum that runs through the layers in float32, and the norms. All else in a layer stays in bfloat16."""
    layers = decoder_layers(model)
    inner = set(layers.modules())
    for module in model.get_decoder().modules():
        if type(module) is torch.nn.Linear:
            module.forward = partial(_multiply, module)  # type: ignore[method-assign]
        elif "Norm" in type(module).__name__ and not any(module.children()):
            module.float()
            if module in inner:
                module.register_forward_hook(lambda _, __, normed: normed.bfloat16())
    widening = layers[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
    try:
        model(torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except Exception as error:
        logging.getLogger("sayso").info("This model needs its sums in bfloat16: %s", one_line(error))
        widening.remove()


def _multiply(layer: torch.nn.Linear, hidden: torch.Tensor) -> Any:
    if not layer.weight.is_mkldnn:
        if not onednn_takes_bfloat16():
            return linear(hidden.bfloat16(), layer.weight, layer.bias)
        # This waits for the first call, because a model that reads a layer's weight itself cannot read this layout.
        layer.weight = torch.nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(layer.weight, 512), False)
    return torch.ops.mkldnn._linear_pointwise(hidden.bfloat16(), layer.weight, layer.bias, "none", [], "")


def load_from_tensors(backbone: Backbone, tensors: dict[str, torch.Tensor], dtype: str, device: str) -> Any:
    """Loads a model whose files are not laid out as transformers expects."""
    config = transformers.AutoConfig.from_pretrained(backbone.config_file.parent, trust_remote_code=False)
    loader = getattr(transformers, backbone.architecture)
    return _load(partial(loader.from_pretrained, None, config=config, state_dict=tensors), backbone, dtype, device)


def load(loader: Any, backbone: Backbone, dtype: str, device: str, **more: Any) -> Any:
    options = {"use_safetensors": True, "trust_remote_code": False, **more}
    return _load(partial(loader.from_pretrained, backbone.source.folder, **options), backbone, dtype, device)


def shapes_of(build: Callable[[], torch.nn.Module]) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}


def load_module(build: Callable[[], torch.nn.Module], tensors: dict[str, Any], device: str) -> Any:
    """Returns a family's own head in float32, with `tensors` as its weights."""
    with torch.device("meta"):
        module = build()
    module.load_state_dict(tensors, assign=True)
    return module.requires_grad_(False).eval().to(device, torch.float32)


def _load(from_pretrained: Callable[..., Any], backbone: Backbone, dtype: str, device: str) -> Any:
    source = backbone.source
    try:
        # Newer releases of transformers would otherwise download kernels, which are code, from the hub.
        model, report = from_pretrained(dtype=dtype, output_loading_info=True, use_kernels=False)
        model = model.requires_grad_(False).eval().to(device)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ResourceError(f"Too little memory for {source.name} in {dtype} on the {device}.") from error
    except Exception as error:
        raise CheckpointError(f"{source.name}: the weights cannot be loaded: {one_line(error)}") from error
    # transformers would fill them with random numbers. Nothing reads the output of an encoder's own pooler.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise CheckpointError(f"{source.name}: {len(missing)} weights are missing, such as {missing[0]}.")
    if device == "cpu" and not source.revision:
        # transformers may leave weights mapped to their file, and a folder's files may be written over at any time.
        for weight in model.parameters():
            weight.data = weight.data.clone()
    _use_onednn(model, dtype, device)
    if device == "cuda":
        # cuDNN's attention plans anew for each batch shape, and a server's shapes hardly repeat.
        # torch has this switch only for the whole process.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if (device, dtype) == ("cuda", "float32"):
        # The kernels of a hybrid model are in Triton, which would otherwise round each product's inputs to 10 bits.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    return model


def _use_onednn(model: Any, dtype: str, device: str) -> None:
    """On x86, torch gives float32 products to MKL, which on AMD's processors is half as fast as oneDNN."""

    def forward(layer: torch.nn.Linear, hidden: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(hidden, layer.weight, layer.bias, "none", [], "")

    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    if (device, dtype) == ("cpu", "float32") and is_amd and has_onednn:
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
    return output + linear(linear(inputs[0].to(a.dtype), a), b)
