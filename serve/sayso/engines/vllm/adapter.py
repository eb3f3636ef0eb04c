"""Rewrites an adapter that vLLM cannot load as it is: one with a head of its own, or with a bare model's names."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import one_hot, pad

from sayso.checkpoint import Weights
from sayso.checkpoint.adapter import CONFIG, PEFT_PREFIX, WEIGHTS, Adapter, LoraLayer
from sayso.checkpoint.backbone import HEAD


def rewrite(weights: Weights, adapter: Adapter, folder: Path) -> Adapter:
    """Writes the same update into `folder`, as a plain LoRA with one rank and a scale of 1."""
    pairs = {name: (a, b) for name, a, b in adapter.matrices()}
    if head := weights.head:
        # Each label's row moves from the base model's to the trained one.
        base, labels = weights.backbone.head(), torch.tensor(weights.labels)
        pairs[HEAD] = (head.rows() - base[labels].float(), one_hot(labels, len(base)).T)

    rank = max(len(a) for a, _ in pairs.values())
    decoder = "model.language_model." if weights.backbone.multimodal else "model."
    layers, written = {}, {}
    for name, (a, b) in pairs.items():
        key = PEFT_PREFIX + (name if name == HEAD else decoder + name.removeprefix("model."))
        written[f"{key}.lora_A.weight"] = pad(a.float(), (0, 0, 0, rank - len(a))).contiguous()
        written[f"{key}.lora_B.weight"] = pad(b.float(), (0, rank - len(a))).contiguous()
        layers[name] = LoraLayer(key, rank, 1.0)
    save_file(written, folder / WEIGHTS)
    targets = sorted({name.rpartition(".")[2] for name in pairs})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / CONFIG).write_text(json.dumps(config))
    return Adapter(folder, layers, rank, adapter.parameters, has_bare_names=False)
