"""Adds an adapter's update to its base model's weights, so that the adapter costs nothing when the model runs."""

import logging

import torch

from sayso.errors import SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights

# A large head would take gigabytes in float32, so this many weights are merged at a time.
_BLOCK_WEIGHTS = 2**24
# With one of these, the user has asked vLLM to load or to adapt the weights in its own way.
_VLLMS_OWN = ("lora", "quantization", "load_format", "hf_overrides", "additional_config")


def should_merge(weights: Weights, settings: ModelSettings) -> bool:
    """By default an adapter is merged wherever it can be."""
    return bool(weights.adapter) and settings.merge_adapter is not False and not _obstacle(weights, settings)


def check(weights: Weights, settings: ModelSettings) -> None:
    """Tells the user what keeps an adapter from being merged. That is an error if they asked for merging."""
    if not weights.adapter or settings.merge_adapter is False or not (obstacle := _obstacle(weights, settings)):
        return
    if settings.merge_adapter:
        raise SettingsError(f"Setting merge_adapter cannot go with {obstacle}.")
    logging.getLogger("sayso").warning("The adapter is not merged because of %s, so it runs slower.", obstacle)


def _obstacle(weights: Weights, settings: ModelSettings) -> str | None:
    if weights.backbone.quantized:
        return "a quantized base model"
    given = (name for name in settings.engine_args if any(word in name for word in _VLLMS_OWN))
    return next((f"engine_args.{name}" for name in given), None)


def merged(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns weight + B @ A. It is computed in float32 on the device of A and B, and rounded once."""
    result, rows = torch.empty_like(weight, dtype=dtype), max(1, _BLOCK_WEIGHTS // weight.shape[1])
    for start in range(0, len(weight), rows):
        block = slice(start, start + rows)
        result[block] = torch.addmm(weight[block].to(a.device).float(), b[block], a)
    return result
