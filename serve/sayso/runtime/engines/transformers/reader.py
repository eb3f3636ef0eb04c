"""Forward passes over a shared state, in the cheapest layout that is exact for the model."""

import copy
import inspect
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from transformers.cache_utils import DynamicLayer

from sayso.errors import one_line
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.networks import scores_or_features
from sayso.runtime.prompts import Images, Marks


@dataclass(frozen=True, slots=True)
class State:
    """The model's key-value cache after `length` tokens. It is never changed once it is stored."""

    length: int
    past: Any
    size: int
    # How far the next position is from `length`: Qwen's images take fewer positions than tokens.
    shift: int = 0


EMPTY = State(0, None, 0)

# packed: all questions in one row, masked from each other. rows: a row and a copy of the state for each question.
# whole: the model's cache cannot be continued exactly, so nothing is shared.
Layout = Literal["packed", "rows", "whole"]

_FLOAT32_TOLERANCE = 1e-3
# In 16 bits, rounding may move logprobs by this share of what another state would.
_HALF_TOLERANCE = 0.2


class Reader:
    def __init__(self, model: Any, device: str, weights: Weights) -> None:
        self._model = model
        self._device = device
        self._processor = weights.processor
        # Pixels are kept for as long as the request lasts, since a prompt that is read whole needs them again.
        self._pixels: WeakKeyDictionary[Images, dict[str, Any]] = WeakKeyDictionary()
        self._is_causal = weights.causal
        self._score = weights.scorer.load(device) if weights.scorer else None
        # Such a model would take its positions from the last image that it saw, in whichever prompt.
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        # Later releases of transformers rename it. Models take any keyword, so the wrong one would be ignored.
        self._cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.layout: Layout = "whole"
        if weights.shares_prefixes:
            tokens = weights.labels or range(weights.backbone.vocabulary)
            self.layout = self._find_layout(list(itertools.islice(itertools.cycle(tokens), 96)))

    def _tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._device)

    def _inputs(self, state: State, tokens: torch.Tensor, images: Images | None) -> dict[str, Any]:
        """Returns the model's arguments beside `tokens`, which hold the `images`."""
        inputs: dict[str, Any] = {}
        if images and self._processor:
            if images not in self._pixels:
                self._pixels[images] = self._processor.inputs(images.text, images.pictures)
            for name, value in self._pixels[images].items():
                if name.endswith("token_type_ids"):
                    inputs[name] = (tokens == self._model.config.image_token_id).long()
                elif name not in ("input_ids", "attention_mask"):
                    inputs[name] = value.to(self._device, self._model.dtype if value.is_floating_point() else None)
        if self._rope_index and inputs:
            grid = {name: inputs[name] for name in ("mm_token_type_ids", "image_grid_thw")}
            inputs["position_ids"] = self._rope_index(tokens, **grid)[0]
        elif self._rope_index:
            positions = torch.arange(tokens.shape[1], device=self._device) + state.length + state.shift
            inputs["position_ids"] = positions.expand_as(tokens)
        return inputs

    @torch.inference_mode()
    def extend(self, state: State, tokens: list[int], images: Images | None = None) -> State:
        ids, length = self._tensor([tokens]), state.length + len(tokens)
        inputs = self._inputs(state, ids, images) | {self._cache: copy.deepcopy(state.past)}
        past = getattr(self._model(ids, use_cache=True, logits_to_keep=1, **inputs), self._cache)
        shift = int(inputs["position_ids"].max()) + 1 - length if self._rope_index else 0
        return State(length, past, _size(past), shift)

    @torch.inference_mode()
    def read(
        self, state: State, suffixes: list[list[int]], images: Images | None = None, marks: Sequence[Marks] = ()
    ) -> list[list[float]]:
        """Returns each suffix's logprobs over all the labels, or what the scorer makes of its `marks`.

        Only suffixes that are whole prompts have `images`.
        """
        if images:
            tails = [self._rows(state, [suffix], images)[0] for suffix in suffixes]
        else:
            tails = self._packed(state, suffixes) if self.packs(state) else self._rows(state, suffixes)
        if score := self._score:
            pairs = zip(tails, marks or [()] * len(tails), strict=True)
            return [scores_or_features(score, hidden, own).tolist() for hidden, own in pairs]
        rows: list[list[float]] = torch.cat(tails).cpu().double().log_softmax(-1).tolist()
        return rows

    def _tail(self, suffix: list[int]) -> int:
        """Returns how many of a suffix's last positions are read."""
        return len(suffix) if self._score else 1

    def packs(self, state: State) -> bool:
        return self.layout == "packed" and state.past is not None

    def _packed(self, state: State, suffixes: list[list[int]]) -> Any:
        owner = self._tensor([[index for index, suffix in enumerate(suffixes) for _ in suffix]])
        own = (owner == owner.T).tril()
        mask = torch.cat([own.new_ones(len(own), state.length), own], dim=1)
        first = state.length + state.shift
        tails = list(map(self._tail, suffixes))
        ends = zip(itertools.accumulate(map(len, suffixes)), tails, strict=True)
        return (
            self._model(
                self._tensor([list(itertools.chain(*suffixes))]),
                position_ids=self._tensor([[first + at for suffix in suffixes for at in range(len(suffix))]]),
                attention_mask=mask[None, None],
                use_cache=True,
                logits_to_keep=self._tensor([[at for end, tail in ends for at in range(end - tail, end)]])[0],
                **{self._cache: copy.deepcopy(state.past)},
            )
            .logits[0]
            .split(tails)
        )

    def _rows(self, state: State, suffixes: list[list[int]], images: Images | None = None) -> Any:
        past = copy.deepcopy(state.past)
        if past is not None and len(suffixes) > 1:
            # Unlike batch_repeat_interleave, this also repeats a hybrid model's recurrent states.
            past.reorder_cache(torch.zeros(len(suffixes), dtype=torch.long, device=self._device))
        # Padding on the right needs no mask: in a causal model it cannot reach the positions we read.
        width = max(map(len, suffixes))
        tokens = self._tensor([suffix + [0] * (width - len(suffix)) for suffix in suffixes])
        keep = width - min(len(suffix) - self._tail(suffix) for suffix in suffixes)
        inputs = self._inputs(state, tokens, images) | ({} if past is None else {self._cache: past})
        if not self._is_causal:
            # Attention sees all of its own row but the padding. The recurrent layers stay causal.
            is_real = torch.arange(width, device=self._device) < self._tensor([[len(suffix)] for suffix in suffixes])
            inputs["attention_mask"] = {"full_attention": is_real[:, None, None], "linear_attention": None}
        logits = self._model(tokens, use_cache=past is not None, logits_to_keep=keep, **inputs).logits
        unpadded = (row[: keep - width + len(suffix)] for row, suffix in zip(logits, suffixes, strict=True))
        return [row[-self._tail(suffix) :] for row, suffix in zip(unpadded, suffixes, strict=True)]

    def _find_layout(self, tokens: list[int]) -> Layout:
        """Tries each layout on a short prompt, against the same prompt read whole."""
        prefix, other, suffixes = tokens[:32], tokens[32:64][::-1], [tokens[64:92], tokens[92:]]
        expected = [self.read(EMPTY, [prefix + suffix])[0] for suffix in suffixes]
        tolerance = _FLOAT32_TOLERANCE
        if self._model.dtype != torch.float32:
            tolerance = _HALF_TOLERANCE * _gap(self.read(EMPTY, [other + suffix for suffix in suffixes]), expected)
        layouts: tuple[Layout, ...] = ("packed", "rows")
        for layout in layouts:
            self.layout = layout
            # Each architecture that cannot do it fails in a way of its own.
            try:
                state = self.extend(self.extend(EMPTY, prefix[:16]), prefix[16:])
                is_fit = self.layout == "rows" or self._attends_plainly(state)
                if is_fit and _gap(self.read(state, suffixes), expected) <= tolerance:
                    return self.layout
            except Exception as error:
                logging.getLogger("sayso").info("This model cannot be read as %s: %s", self.layout, one_line(error))
        logging.getLogger("sayso").warning(
            "This model's cache cannot be shared exactly, so every prompt is read whole."
        )
        return "whole"

    def _attends_plainly(self, state: State) -> bool:
        """Our mask would replace a sliding window, which a short prompt cannot show."""
        config = self._model.config.get_text_config()
        is_plain = config._attn_implementation == "sdpa" and bool(getattr(config, "rope_parameters", None))
        return is_plain and all(type(layer) is DynamicLayer for layer in state.past.layers)


def _gap(rows: list[list[float]], others: list[list[float]]) -> float:
    """Returns the root mean square of the differences."""
    return float((torch.tensor(rows) - torch.tensor(others)).square().mean().sqrt())


def _size(past: Any) -> int:
    values = [value for layer in past.layers for value in vars(layer).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    return sum(value.untyped_storage().nbytes() for value in values if isinstance(value, torch.Tensor))
