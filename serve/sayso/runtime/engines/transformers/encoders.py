"""The transformers engine for an encoder. Prompts that wait together are read together, sorted by length."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch

from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.base import Job, JobResult, Output
from sayso.runtime.engines.placement import Placement, choose_dtype
from sayso.runtime.engines.transformers import preparation
from sayso.runtime.engines.transformers.batcher import Batcher, like_lengths
from sayso.runtime.engines.transformers.padded import Outputs, Padded
from sayso.runtime.prompts import Prompt

# By device, the tokens of a batch with its padding, and the padding that costs less than another batch would.
_BATCH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 32_768}
_PADDING_TOKENS = {"cpu": 64, "mps": 512, "cuda": 4096}


class Runtime(Protocol):
    """What computes an encoder's network."""

    # So many batches are best given to it at once.
    batches: int
    # A further one repays the cost of its call from about so many tokens.
    part_tokens: int

    def run(self, batches: Sequence[Padded]) -> list[Outputs]: ...


class EncoderEngine(Batcher[Prompt, Output]):
    """It reads every prompt whole, and caches nothing: in an encoder, each token depends on all the others."""

    def __init__(self, weights: Weights, settings: ModelSettings, device: str) -> None:
        assert weights.encoder
        super().__init__()
        self.precision = dtype = choose_dtype(weights, settings, Placement(self.name, device))
        self._runtime = self.on_thread(partial(_load, weights, dtype, device))
        self._count_scores, self._padding = weights.encoder.count_scores, weights.backbone.padding
        self._tokens, self._most_padding = _BATCH_TOKENS[device], _PADDING_TOKENS[device]

    async def run(self, job: Job) -> JobResult:
        return JobResult(await self.submit(job.prompts), sum(map(len, job.prompts)), is_cached=False)

    def choose(self, waiting: Sequence[Prompt]) -> Sequence[int]:
        count = self._runtime.batches
        return like_lengths([len(prompt) for prompt in waiting], count * self._tokens, count * self._most_padding)

    def read(self, batch: Sequence[Prompt]) -> list[Output]:
        """The prompts come sorted by length, so each of the parts needs less padding than the whole would."""
        tokens = sum(map(len, batch))
        count = min(self._runtime.batches, len(batch), 1 + tokens // self._runtime.part_tokens)
        parts = [batch[len(batch) * at // count : len(batch) * (at + 1) // count] for at in reversed(range(count))]
        found = self._runtime.run([Padded.of(part, self._padding) for part in parts])
        outputs = []
        for part, (features, scores) in zip(parts[::-1], found[::-1], strict=True):
            for row, prompt in enumerate(part):
                vector = scores[row, : self._count_scores(prompt.marks)] if prompt.marks else features[row]
                outputs.append(Output((), values=array("f", vector.tobytes())))
        return outputs

    def close(self) -> None:
        super().close()
        del self._runtime


def _load(weights: Weights, dtype: str, device: str) -> Runtime:
    graph = preparation.graph_of(weights, dtype) if device == "cpu" else None
    return graph or Eager(weights, dtype, device)


class Eager:
    """Runs the network in PyTorch, one operation after another."""

    batches = part_tokens = 1

    def __init__(self, weights: Weights, dtype: str, device: str) -> None:
        assert weights.encoder
        self._device, is_mixed = device, (device, dtype) == ("cpu", "bfloat16")
        self._network = weights.encoder.load(weights.backbone, "float32" if is_mixed else dtype, device)
        if is_mixed:
            for layer in self._network.modules():
                if type(layer) is torch.nn.Linear:
                    layer.forward = partial(_in_bfloat16, layer.bfloat16())  # type: ignore[method-assign]

    def run(self, batches: Sequence[Padded]) -> list[Outputs]:
        return [batch.through(self._network, self._device) for batch in batches]


def _in_bfloat16(layer: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    """As in a graph, only the products for each token are taken in 16 bits. A head's input has one axis fewer."""
    if hidden.dim() < 3:
        return torch.nn.functional.linear(
            hidden, layer.weight.float(), None if layer.bias is None else layer.bias.float()
        )
    return torch.nn.functional.linear(hidden.bfloat16(), layer.weight, layer.bias).float()
