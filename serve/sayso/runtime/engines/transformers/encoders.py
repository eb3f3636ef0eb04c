"""The transformers engine for an encoder. Prompts that wait together are read together, sorted by length."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial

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
_BATCH_TOKENS = {"cpu": 512, "mps": 4096, "cuda": 32_768}
_PADDING_TOKENS = {"cpu": 48, "mps": 512, "cuda": 4096}
# A small model's call costs as much as dozens of tokens. So fewer than these wait for the lane that is already busy.
_SMALL_MODELS_LANE_TOKENS = 128
# Padding changes the order of sums, and int8 magnifies that to several points of a probability. So in int8 a prompt
# is padded by its own length alone: to a fixed length, or else to a multiple of this.
_INT8_STEP = 4


class EncoderEngine(Batcher[Prompt, Output]):
    """It reads every prompt whole, and caches nothing: in an encoder, each token depends on all the others."""

    def __init__(self, weights: Weights, settings: ModelSettings, device: str) -> None:
        assert weights.encoder
        self.precision = dtype = choose_dtype(weights, settings, Placement(self.name, device))
        graph = preparation.graph_of(weights, dtype) if device == "cpu" else None
        super().__init__(graph.lanes if graph else 1)
        self._run = graph.run if graph else self.on_thread(partial(eager, weights, dtype, device))
        self._run_alone = partial(graph.run, is_alone=True) if graph and graph.joins_lanes else None
        self._fixed_lengths = graph.fixed_lengths if graph else []
        self._padding = weights.backbone.padding
        self._is_int8, self._longest = dtype == "int8", weights.context_limit
        self._tokens, self._most_padding = _BATCH_TOKENS[device], 0 if self._is_int8 else _PADDING_TOKENS[device]
        self._lane_tokens = _SMALL_MODELS_LANE_TOKENS if self._fixed_lengths else 0

    async def run(self, job: Job) -> JobResult:
        return JobResult(await self.submit(job.prompts), sum(map(len, job.prompts)), is_cached=False)

    def choose(self, waiting: Sequence[Prompt]) -> Sequence[int]:
        lengths = [len(prompt) for prompt in waiting]
        if self.busy_lanes and sum(lengths) < self._lane_tokens:
            return []
        if self._is_int8:
            padded = {length: self._padded_alone(length) for length in set(lengths)}
            lengths = [padded[length] for length in lengths]
        places = like_lengths(lengths, self._tokens, self._most_padding)
        if self.lanes - self.busy_lanes > 1 and len(places) == len(waiting) and not self._run_alone:
            # The other lane has nothing to do, so it gets a half.
            half = (len(places) + 1) // 2
            return places[:half] if 0 in places[:half] else places[half:]
        return places

    def _padded_alone(self, length: int) -> int:
        unfixed = min(length + -length % _INT8_STEP, self._longest) if self._is_int8 else length
        return next((fixed for fixed in self._fixed_lengths if fixed >= length), unfixed)

    def is_quick(self, item: Prompt) -> bool:
        return len(item) <= max(self._fixed_lengths, default=0)

    def read(self, batch: Sequence[Prompt]) -> list[Output]:
        least_length = self._padded_alone(len(batch[0])) if len(batch) == 1 or self._is_int8 else 0
        # A small model's few short prompts are a trickle of requests, whose server needs the other cores.
        is_trickle = len(batch) > 1 and sum(map(len, batch)) < 3 * self._lane_tokens
        run = self._run_alone if self._run_alone and self.is_alone and not is_trickle else self._run
        features, scores = run(Padded.of(batch, self._padding, least_length))
        vectors = (scores[row] if prompt.marks else features[row] for row, prompt in enumerate(batch))
        return [Output((), values=array("f", vector.tobytes())) for vector in vectors]

    def close(self) -> None:
        super().close()
        del self._run, self._run_alone


def eager(weights: Weights, dtype: str, device: str) -> Callable[[Padded], Outputs]:
    """Returns what runs the network in PyTorch, one operation after another."""
    assert weights.encoder
    is_mixed = (device, dtype) == ("cpu", "bfloat16")
    network = weights.encoder.load(weights.backbone, "float32" if is_mixed else dtype, device)
    for layer in network.modules():
        if is_mixed and type(layer) is torch.nn.Linear:
            layer.forward = partial(_in_bfloat16, layer.bfloat16())  # type: ignore[method-assign]
    return partial(Padded.through, network=network, device=device)


def _in_bfloat16(layer: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    """As in a graph, only the products for each token are taken in 16 bits. A head's input has one axis fewer."""
    if hidden.dim() < 3:
        return torch.nn.functional.linear(
            hidden, layer.weight.float(), None if layer.bias is None else layer.bias.float()
        )
    return torch.nn.functional.linear(hidden.bfloat16(), layer.weight, layer.bias).float()
