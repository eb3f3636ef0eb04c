"""Trains a sentence encoder to put the states of each option together, and saves it."""

import math
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from transformers import get_linear_schedule_with_warmup

from sayso.errors import ResourceError
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.hardware import cpu_has_bfloat16, gpu_has_bfloat16
from sayso.runtime.engines.transformers.padded import Padded
from sayso.runtime.prompts import Prompt

# A row without a label for a question has this one, which the loss passes over.
UNLABELLED = -100
_BATCH_ROWS = 32
# A batch of long states goes through in parts of about so many tokens, which bounds the memory.
_PART_TOKENS = 2048
# A large suite has fewer epochs, so that about so many rows go through in all.
_MOST_EPOCHS, _ENOUGH_ROWS = 4, 45_000
# The encoder's learning rate is for this width. A wider one takes smaller steps.
_RATE, _RATE_WIDTH, _VECTORS_RATE = 1e-4, 384, 1e-3
_WARM_UP_SHARE = 0.1
_COSINE_SCALE, _LABEL_SMOOTHING = 20, 0.05


def train(
    weights: Weights,
    device: str,
    prompts: Sequence[Prompt],
    labels: NDArray[numpy.int64],
    means: Sequence[NDArray[numpy.float32]],
    on_step: Callable[[int, int], None],
) -> Any:
    """Returns the transformers model, trained so that a row's cosine is highest to a vector for its label.

    `labels` has a column for each question. `means` has, for each question, the vectors with which its options begin.
    """
    network = _trainable(weights, device)
    vectors = [torch.tensor(each, device=device, requires_grad=True) for each in means]
    encoder = [weight for weight in network.parameters() if weight.requires_grad]
    rate = _RATE * min(1, _RATE_WIDTH / weights.backbone.hidden_size)
    groups = [{"params": encoder, "lr": rate}, {"params": vectors, "lr": _VECTORS_RATE}]
    batches, optimizer = list(_batches(list(map(len, prompts)))), torch.optim.AdamW(groups, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, round(_WARM_UP_SHARE * len(batches)), len(batches))
    is_mixed = gpu_has_bfloat16() if device == "cuda" else device == "cpu" and cpu_has_bfloat16()

    def loss(rows: list[int]) -> Tensor:
        padded = Padded.of([prompts[row] for row in rows], weights.backbone.padding)
        with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
            features, _ = network(*padded.tensors(device))
        features, wanted = normalize(features.float()), torch.from_numpy(labels[rows]).to(device)
        logits = (_COSINE_SCALE * features @ normalize(each).T for each in vectors)
        losses = [
            cross_entropy(each, own, ignore_index=UNLABELLED, reduction="sum", label_smoothing=_LABEL_SMOOTHING)
            for each, own in zip(logits, wanted.T, strict=True)
        ]
        return torch.stack(losses).sum() / _BATCH_ROWS

    try:
        # Dropout draws from the process's generator, which is left as it was.
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for step, batch in enumerate(batches):
                on_step(step, len(batches))
                size = max(1, _PART_TOKENS // len(prompts[batch[-1]]))
                for start in range(0, len(batch), size):
                    torch.autograd.backward(loss(batch[start : start + size]))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ResourceError(f"Too little memory to tune {weights.backbone.source.name} on the {device}.") from error
    on_step(len(batches), len(batches))
    return network.model


def _trainable(weights: Weights, device: str) -> Any:
    """The embeddings stay as they are. Most are of words that the rows lack, and they would be half of each step."""
    assert weights.encoder
    network = weights.encoder.load(weights.backbone, "float32", device).train()
    for layer in network.modules():
        layer.requires_grad_(not isinstance(layer, torch.nn.Embedding))
        # Loading may have given a layer a faster product, which has no gradient.
        vars(layer).pop("forward", None)
    return network


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yields every epoch's batches in a seeded order. A batch's rows are of like length, with the longest last."""
    draw, rows = random.Random(0), list(range(len(lengths)))
    for _ in range(min(_MOST_EPOCHS, math.ceil(_ENOUGH_ROWS / len(rows)))):
        in_order = sorted(draw.sample(rows, len(rows)), key=lengths.__getitem__)
        batches = [in_order[start : start + _BATCH_ROWS] for start in range(0, len(rows), _BATCH_ROWS)]
        yield from draw.sample(batches, len(batches))


def save(model: Any, original: Path, folder: Path) -> None:
    """Writes the weights beside copies of the original's tokenizer and of its files for sentence-transformers."""
    for pattern in ("*.json", "*.txt", "*.model", "*_Pooling/config.json"):
        for file in original.glob(pattern):
            if not file.name.endswith(".index.json"):
                (copy := folder / file.relative_to(original)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
    model.save_pretrained(folder)
