"""Several prompts as one row without padding, which the model reads through transformers' attention interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy
import torch
from torch.nn.functional import pad
from transformers import AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sayso.runtime.engines.hardware import onednn_takes_bfloat16
from sayso.runtime.prompts import Prompt

_ATTENTION = "sayso_packed"
# Some models do not hand their keyword arguments on to the attention function.
_current: ContextVar["Pack"] = ContextVar("pack")
# By device, how many tokens attend at once. Each such block reads only the keys that one of its tokens may see.
_BLOCK_TOKENS = {"cpu": 128, "mps": 512, "cuda": 2048}
# Keys are read in multiples of this. A CPU's kernels are slow on a remainder, and are compiled for each new length.
_KEY_UNIT = 32


class _Block(NamedTuple):
    rows: list[slice]
    # The keys that it reads. The cached ones come first.
    seen: list[slice]
    # It is added to the scores of the last keys. Every row sees the keys before those.
    mask: torch.Tensor


class Pack:
    """The tokens of `prompts` after the first `start`, which are in `past`.

    What a prompt's state has in common with the state before it is there only once. So the tokens form a tree, written
    depth first, and each is seen by an unbroken run of tokens that begins with itself.
    """

    def __init__(self, prompts: Sequence[Prompt], tails: Sequence[int], past: Any, start: int, keep: int) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        # The rows that are read, which are the last `tails` of each prompt.
        self.read: list[int] = []
        # The tokens that each prompt adds.
        self.costs: list[int] = []
        # The keys and values of the first `keep` tokens, cached ones included.
        self.kept = DynamicCache()
        self._past, self._start, self._keep = past, start, keep
        ends = numpy.zeros(sum(len(prompt) - start for prompt in prompts), int)
        self._blocks: dict[bool, list[_Block]] = {}
        path: list[int] = []
        previous: list[int] = []
        for prompt, tail in zip(prompts, tails, strict=True):
            state = prompt.prefix.tokens[start:]
            shared = common_length([state, previous])
            new, previous = state[shared:] + prompt.suffix, state
            path[shared:] = range(len(self.tokens), len(self.tokens) + len(new))
            self.tokens += new
            self.positions += range(start + shared, len(prompt))
            self.read += path[-tail:]
            self.costs.append(len(new))
            ends[path] = len(self.tokens)
        count = len(self.tokens)
        self._filler = -(start + count) % _KEY_UNIT
        # For each key, the row at which the rows that see it end. Zeros fill the keys up, and no row sees those.
        self._ends = numpy.pad(ends[:count], (start, self._filler), constant_values=(count, 0))

    @contextmanager
    def attended(self, config: Any) -> Iterator[None]:
        """Meanwhile, the model with this config calls `attend` in place of its own attention, and makes no mask."""
        own, config._attn_implementation, token = config._attn_implementation, _ATTENTION, _current.set(self)
        try:
            yield
        finally:
            config._attn_implementation = own
            _current.reset(token)

    def attend(self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float) -> Any:
        layer = module.layer_idx
        past = self._past.layers[layer] if self._start else None
        key, value = self._whole(past and past.keys, key), self._whole(past and past.values, value)
        if self._keep > self._start:
            self.kept.update(key[:, :, : self._keep], value[:, :, : self._keep], layer)
        is_last = layer == module.config.num_hidden_layers - 1
        if is_last not in self._blocks:
            self._blocks[is_last] = list(self._split(self.read if is_last else range(len(self.tokens)), query))
        attend = _fused
        if query.is_cpu and query.dtype == torch.bfloat16 and onednn_takes_bfloat16():
            # Softmax ignores what all keys have in common. Without it the scores are small, and lose less in rounding.
            attend, key = _by_products, key - key[:, :, : self._start + len(self.tokens)].mean(2, keepdim=True)
        parts = [
            attend(module, _take(query, rows), _take(key, seen), _take(value, seen), mask, scaling)
            for rows, seen, mask in self._blocks[is_last]
        ]
        output = torch.cat(parts, 1)
        if is_last:
            output, found = output.new_zeros(1, len(self.tokens), *output.shape[2:]), output
            output[:, self.read] = found
        return output

    def _whole(self, cached: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
        parts = [new, new.new_zeros(*new.shape[:2], self._filler, new.shape[3])]
        return torch.cat(parts if cached is None else [cached, *parts], 2)

    def _split(self, rows: Sequence[int], like: torch.Tensor) -> Iterator[_Block]:
        size, ends = _BLOCK_TOKENS[like.device.type], self._ends
        # The row of each key, which for a cached one is negative.
        places = numpy.arange(len(ends)) - self._start
        for block in numpy.split(numpy.array(rows), range(size, len(rows) - size // 2, size)):
            [seen] = numpy.nonzero((places <= block.max()) & (block.min() < ends))
            seen = numpy.append(seen, numpy.arange(seen[-1] + 1, len(ends))[: -len(seen) % _KEY_UNIT])
            is_masked = (block.min() <= places[seen]) | (ends[seen] <= block.max())
            last = seen[is_masked.argmax() // _KEY_UNIT * _KEY_UNIT :]
            hidden = torch.as_tensor((block[:, None] < places[last]) | (ends[last] <= block[:, None]))
            mask = like.new_zeros(hidden.shape).masked_fill_(hidden.to(like.device), -torch.inf)
            yield _Block(_runs(block), _runs(seen), mask)


def common_length(rows: Sequence[list[int]]) -> int:
    """Returns how many tokens all the rows begin with."""
    first, last = min(rows), max(rows)
    return next((at for at, token in enumerate(first) if token != last[at]), len(first))


def _runs(places: numpy.ndarray) -> list[slice]:
    runs = numpy.split(places, numpy.flatnonzero(numpy.diff(places) != 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def _take(tensor: torch.Tensor, runs: list[slice]) -> torch.Tensor:
    parts = [tensor[:, :, run] for run in runs]
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0].contiguous()


def _fused(module: Any, query: Any, key: Any, value: Any, mask: torch.Tensor, scaling: float) -> Any:
    whole = pad(mask, (key.shape[2] - mask.shape[1], 0))
    return sdpa_attention_forward(module, query, key, value, whole[None, None], scaling=scaling)[0]


def _by_products(module: Any, query: Any, key: Any, value: Any, mask: torch.Tensor, scaling: float) -> Any:
    """On a CPU, torch's fused attention multiplies with MKL, which is several times slower than oneDNN on AMD's."""
    (_, heads, rows, width), groups = query.shape, key.shape[1]
    scores = query.new_empty(groups, heads // groups * rows, key.shape[2])
    scores.baddbmm_(query.reshape(groups, -1, width), key[0].mT, beta=0, alpha=scaling)
    scores.view(heads, rows, -1)[..., -mask.shape[1] :].add_(mask)
    # This sums in float32.
    weights = torch.softmax(scores, -1, out=scores)
    return torch.bmm(weights, value[0]).view(1, heads, rows, -1).transpose(1, 2)


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: None, *, scaling: float, **_: Any
) -> tuple[torch.Tensor, None]:
    return _current.get().attend(module, query, key, value, scaling), None


AttentionInterface.register(_ATTENTION, _attention)
