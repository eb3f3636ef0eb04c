"""How vLLM gets an adapter: merged into the weights, or as a LoRA that it can load."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn.functional import one_hot, pad

from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.adapter import CONFIG, PEFT_PREFIX, WEIGHTS, Adapter, LoraLayer
from sayso.runtime.checkpoint.backbone import HEAD, in_multimodal_model

# The key in vLLM's `additional_config`.
MERGE = "sayso_merge"


def merging_args(weights: Weights, adapter: Adapter) -> dict[str, Any]:
    """Returns the arguments with which plugins/loader.py loads the model."""
    merge = {
        "folder": str(adapter.folder),
        "layers": {name: dataclasses.astuple(layer) for name, layer in adapter.layers.items()},
        "head": str(weights.head.file) if weights.head else None,
        "labels": list(weights.labels),
    }
    untied = {"tie_word_embeddings": False}
    return {
        "load_format": "safetensors",
        "additional_config": {MERGE: merge},
        "hf_overrides": {**untied, "text_config": untied} if weights.backbone.multimodal else untied,
    }


def rewrite(weights: Weights, adapter: Adapter, folder: Path) -> Adapter:
    """Writes the same update into `folder`, as a plain LoRA with one rank and a scale of 1.

    vLLM cannot load an adapter that has a head of its own, or the names of a part of the model.
    """
    pairs = {name: adapter.matrices_of(name) for name in adapter.layers}
    if head := weights.head:
        # Each label's row moves from the base model's to the trained one.
        base, labels = weights.backbone.head(), torch.tensor(weights.labels)
        pairs[HEAD] = (head.rows() - base[labels].float(), one_hot(labels, len(base)).T)

    rank = max(len(a) for a, _ in pairs.values())
    layers, written = {}, {}
    for name, (a, b) in pairs.items():
        key = PEFT_PREFIX + (in_multimodal_model(name) if weights.backbone.multimodal else name)
        written[f"{key}.lora_A.weight"] = pad(a.float(), (0, 0, 0, rank - len(a))).contiguous()
        written[f"{key}.lora_B.weight"] = pad(b.float(), (0, rank - len(a))).contiguous()
        layers[name] = LoraLayer(key, rank, 1.0)
    save_file(written, folder / WEIGHTS)
    targets = sorted({name.rpartition(".")[2] for name in pairs})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / CONFIG).write_text(json.dumps(config))
    return Adapter(folder, layers, rank, adapter.parameters, needs_renaming=False)
