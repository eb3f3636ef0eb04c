"""A LoRA adapter, accepted only if every engine would apply all of it.

vLLM and PEFT both skip weights whose names they do not expect, and the answers still look plausible.
"""

import math
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sayso.errors import CheckpointError, one_line
from sayso.runtime.checkpoint.backbone import HEAD, Backbone
from sayso.runtime.checkpoint.source import Source

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
_HEAD_COPY = f"{PEFT_PREFIX}{HEAD}.base_layer.weight"
_LORA_KEY = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_[AB]\.weight")
# Each of these makes PEFT compute something other than scale * B @ A.
_UNSUPPORTED = (
    "modules_to_save",
    "use_dora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "target_parameters",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
)
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, slots=True)
class LoraLayer:
    # The tensors are `{key}.lora_A.weight` and `{key}.lora_B.weight`.
    key: str
    rank: int
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    folder: Path
    # By the layer's name in the text-only model.
    layers: dict[str, LoraLayer]
    rank: int
    parameters: int
    # It may have been trained on a part of the model, so vLLM may not know its layers' names.
    needs_renaming: bool

    def matrices_of(self, name: str) -> tuple[Any, Any]:
        """Returns a layer's A and scaled B, in float32. The layer's update is B @ A."""
        layer = self.layers[name]
        with safe_open(self.folder / WEIGHTS, "pt") as tensors:
            a, b = (tensors.get_tensor(f"{layer.key}.lora_{part}.weight").float() for part in "AB")
        return a, b * layer.scale

    def check_head_copy(self, backbone: Backbone) -> None:
        """PEFT saves the head's own weights beside its LoRA, and loads them back. vLLM ignores them."""
        with safe_open(self.folder / WEIGHTS, "pt") as tensors:
            if _HEAD_COPY not in tensors.keys():  # noqa: SIM118 (not a mapping)
                return
            copy = tensors.get_tensor(_HEAD_COPY)
        if not backbone.head().to(copy.dtype).equal(copy):
            raise CheckpointError(
                f"{self.folder / WEIGHTS}: {_HEAD_COPY} differs from the base model's head, and "
                "vLLM would ignore it. Check the base model, or export the change as LoRA weights."
            )


# Stands for an adapter whose files only a remote engine has.
ELSEWHERE = Adapter(Path(), {}, 0, 0, needs_renaming=False)


def read_adapter(source: Source, folder: str, backbone: Backbone, *, with_head: bool = False) -> Adapter:
    """Reads an adapter. One `with_head` was exported for vLLM, with the decision head among its layers."""
    config_file, weights_file = posixpath.join(folder, CONFIG), posixpath.join(folder, WEIGHTS)
    config = source.read_json(config_file)
    source.fetch([weights_file])
    try:
        _check_config(config)
    except ValueError as error:
        raise source.refuse(config_file, str(error)) from None
    if not (source.folder / weights_file).is_file():
        raise source.refuse(weights_file, "the file is missing; weights must be in safetensors")
    try:
        with safe_open(source.folder / weights_file, "np") as tensors:
            shapes = {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118
        layers = _match_layers(config, shapes, backbone, for_vllm=with_head)
    except (OSError, SafetensorError, ValueError, re.error) as error:
        raise source.refuse(weights_file, one_line(error)) from None
    if with_head and HEAD not in layers:
        raise source.refuse(weights_file, f"has no weights for {HEAD}, where this format keeps its decision head")
    # vLLM wants room for every rank that the config names, even one that no tensor has.
    rank = max(config["r"], *(config.get("rank_pattern") or {}).values(), *(layer.rank for layer in layers.values()))
    parameters = sum(math.prod(shape) for key, shape in shapes.items() if key != _HEAD_COPY)
    return Adapter(source.folder / folder, layers, rank, parameters, needs_renaming=not with_head)


def _check_config(config: dict[str, Any]) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise ValueError("peft_type should be LORA")
    for field in _UNSUPPORTED:
        if config.get(field):
            raise ValueError(f"{field} is not supported, because vLLM would not apply it")
    if config.get("bias", "none") != "none":
        raise ValueError("bias should be 'none', because vLLM would not apply it")
    if config.get("init_lora_weights") not in _PLAIN_INITS:
        raise ValueError("this init_lora_weights changes the base model; convert the adapter to a plain LoRA")
    for field, patterns, types, noun in (
        ("r", "rank_pattern", (int,), "integer"),
        ("lora_alpha", "alpha_pattern", (int, float), "number"),
    ):
        if not isinstance(by_layer := config.get(patterns) or {}, dict):
            raise ValueError(f"{patterns} should map layers' names to numbers")
        for name, value in ((field, config.get(field)), *((f"each value of {patterns}", v) for v in by_layer.values())):
            if value is None or type(value) not in types or not 0 < value < math.inf:
                raise ValueError(f"{name} should be a positive {noun}")


def _match_layers(
    config: dict[str, Any], shapes: dict[str, tuple[int, ...]], backbone: Backbone, *, for_vllm: bool
) -> dict[str, LoraLayer]:
    layers: dict[str, LoraLayer] = {}
    for tensor in shapes.keys() - {_HEAD_COPY}:
        if not (match := _LORA_KEY.fullmatch(tensor)):
            raise ValueError(f"{tensor} is not a LoRA weight of a linear layer")
        written, key = match[1], PEFT_PREFIX + match[1]
        name = _layer_name(written, backbone) if for_vllm else _any_layer_name(written, backbone)
        if name not in backbone.linear_layers or (name in layers and layers[name].key != key):
            raise ValueError(f"{tensor} matches no layer of the base model, so vLLM would silently drop it")
        listed = _for_layer(config.get("rank_pattern"), written, None)
        rank = listed or next(iter(shapes.get(f"{key}.lora_A.weight", ())), 0) or config["r"]
        outputs, inputs = backbone.linear_layers[name]
        for part, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
            if (found := shapes.get(f"{key}.{part}.weight")) != shape:
                raise ValueError(f"{key}.{part}.weight should have the shape {shape}, but has {found}")
        # vLLM takes the scale from the config alone, whatever the rank of the tensors.
        alpha, declared = _for_layer(config.get("alpha_pattern"), written, config["lora_alpha"]), listed or config["r"]
        layers[name] = LoraLayer(key, rank, alpha / (math.sqrt(declared) if config.get("use_rslora") else declared))
    if not layers:
        raise ValueError("holds no LoRA weights")
    for name in layers:
        if name.endswith(".in_proj_z") and name.removesuffix("z") + "qkv" not in layers:
            raise ValueError(f"{name} is adapted without in_proj_qkv, which vLLM cannot load")
    return layers


def _any_layer_name(written: str, backbone: Backbone) -> str:
    """Accepts the names of the whole model, of its text model, and of either without a head."""
    if (name := written.removeprefix("language_model.")) in backbone.linear_layers:
        return name
    return "model." + re.sub(r"^(model\.)?(language_model\.|text_model\.)?", "", written)


def _layer_name(written: str, backbone: Backbone) -> str:
    """Returns the layer that vLLM takes this name for. What it accepts depends on the base's layout."""
    if not backbone.multimodal:
        is_qwen3_5 = any(name.endswith(".in_proj_qkv") for name in backbone.linear_layers)
        return re.sub(r"^model\.language_model\.", "model.", written) if is_qwen3_5 else written
    if match := re.fullmatch(r"(?:model\.language_model|language_model\.model)\.(.+)", written):
        return f"model.{match[1]}"
    return HEAD if written in (HEAD, f"language_model.{HEAD}") else ""


def _for_layer(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """PEFT's per-layer overrides: the first pattern that matches the end of the name wins."""
    matches = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return next(matches, default)
