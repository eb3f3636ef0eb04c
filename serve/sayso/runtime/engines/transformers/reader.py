"""Forward passes over a shared state, in the cheapest layout that is exact for the model."""

import copy
import inspect
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from transformers.cache_utils import DynamicLayer

from sayso.errors import one_line
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.networks import scores_or_features
from sayso.runtime.engines.base import Output
from sayso.runtime.engines.transformers.model import decoder_layers
from sayso.runtime.engines.transformers.packing import Pack
from sayso.runtime.prompts import Images, Prefix, Prompt


@dataclass(frozen=True, slots=True)
class State:
    """The model's key-value cache after `length` tokens. It is never changed once it is stored."""

    length: int
    past: Any
    size: int
    # How far the next position is from `length`: Qwen's images take fewer positions than tokens.
    shift: int = 0


EMPTY = State(0, None, 0)


# packed: a state and its questions in one row. rows: a row and a copy of the state for each question.
# whole: the model's cache cannot be continued exactly, so nothing is shared.
Layout = Literal["packed", "rows", "whole"]

# The most that the rows of one pass take for their copies of the state.
_COPIED_BYTES = 2**29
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
        self._columns = {label: column for column, label in enumerate(weights.labels)}
        self._score = weights.scorer.load(device) if weights.scorer else None
        # Such a model would take its positions from the last image that it saw, in whichever prompt.
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        # Later releases of transformers rename it. Models take any keyword, so the wrong one would be ignored.
        self._cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.short_context = weights.backbone.short_context or weights.context_limit
        for module in _last_steps(model):
            module.forward = partial(self._where_read, module.forward)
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

    def _forward(self, tokens: torch.Tensor, read: Sequence[int], **inputs: Any) -> Any:
        """Runs the model, and returns logits for the positions that are `read`. The last layer works only on those."""
        self._read = torch.tensor(read, device=self._device)
        return self._model(tokens, logits_to_keep=self._read, **inputs)

    def _where_read(self, forward: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        if self.layout == "whole":
            # The other layouts are checked against this one, so it leaves nothing out.
            return forward(hidden)
        found = forward(hidden[:, self._read])
        output = found.new_zeros(*hidden.shape[:2], found.shape[2])
        output[:, self._read] = found
        return output

    @torch.inference_mode()
    def extend(self, state: State, prefix: Prefix) -> State:
        """Returns the state after `prefix`, which begins with the tokens of `state`."""
        if (length := len(prefix.tokens)) == state.length:
            return state
        ids = self._tensor([prefix.tokens[state.length :]])
        inputs = self._inputs(state, ids, None if state.length else prefix.images)
        inputs[self._cache] = copy.deepcopy(state.past)
        past = getattr(self._forward(ids, [ids.shape[1] - 1], use_cache=True, **inputs), self._cache)
        shift = int(inputs["position_ids"].max()) + 1 - length if self._rope_index else 0
        return State(length, past, _size(past), shift)

    def packs(self, prompt: Prompt) -> bool:
        """A whole prompt with images needs the model's own mask, and a long one its own encoding of positions."""
        is_whole_with_images = prompt.prefix.images and not prompt.prefix.tokens
        return self.layout == "packed" and len(prompt) <= self.short_context and not is_whole_with_images

    @torch.inference_mode()
    def read(self, known: State, prefix: Prefix, prompts: Sequence[Prompt]) -> tuple[State, list[Output]]:
        """Also returns the state after `prefix`, which begins with `known`, and with which all the prompts begin."""
        if self.packs(prompts[0]):
            start = self.extend(known, prefix) if prefix.images and not known.length else known
            state, tails, costs = self._packed(start, len(prefix.tokens), prompts)
        else:
            state = start = self.extend(known, prefix)
            images = None if state.length else prefix.images
            step = 1 if images else max(1, _COPIED_BYTES // max(1, state.size))
            parts = (prompts[at : at + step] for at in range(0, len(prompts), step))
            tails = [tail for part in parts for tail in self._rows(state, part, images)]
            costs = [len(prompt) - state.length for prompt in prompts]
        costs[0] += start.length - known.length
        rows = tails if self._score else torch.cat(tails).cpu().double().log_softmax(-1).tolist()
        return state, list(map(self._output, prompts, rows, costs))

    def _output(self, prompt: Prompt, row: Any, cost: int) -> Output:
        """`row` has the hidden states that a scorer reads, or else the logprobs of all the labels."""
        if self._score:
            return Output((), values=scores_or_features(self._score, row, prompt.marks).tolist(), computed_tokens=cost)
        return Output([row[self._columns[label]] for label in prompt.labels], computed_tokens=cost)

    def _tail(self, prompt: Prompt) -> int:
        """Returns how many of a prompt's last positions are read."""
        return len(prompt.suffix) if self._score else 1

    def _packed(self, state: State, keep: int, prompts: Sequence[Prompt]) -> tuple[State, Any, list[int]]:
        tails = list(map(self._tail, prompts))
        pack = Pack(prompts, tails, state.past, state.length, keep)
        tokens, positions = self._tensor([pack.tokens]), self._tensor([pack.positions]) + state.shift
        with pack.attended(self._model.config.get_text_config()):
            logits = self._forward(tokens, pack.read, position_ids=positions, use_cache=False).logits
        if keep > state.length:
            state = State(keep, pack.kept, _size(pack.kept), state.shift)
        return state, logits[0].split(tails), pack.costs

    def _rows(self, state: State, prompts: Sequence[Prompt], images: Images | None = None) -> Any:
        past, rests = copy.deepcopy(state.past), [prompt.tokens[state.length :] for prompt in prompts]
        if past is not None and len(rests) > 1:
            # Unlike batch_repeat_interleave, this also repeats a hybrid model's recurrent states.
            past.reorder_cache(torch.zeros(len(rests), dtype=torch.long, device=self._device))
        # Padding on the right needs no mask: in a causal model it cannot reach the positions we read.
        width = max(map(len, rests))
        tokens = self._tensor([rest + [0] * (width - len(rest)) for rest in rests])
        inputs = self._inputs(state, tokens, images) | ({} if past is None else {self._cache: past})
        if not self._is_causal:
            # Attention sees all of its own row but the padding. The recurrent layers stay causal.
            is_real = torch.arange(width, device=self._device) < self._tensor([[len(rest)] for rest in rests])
            inputs["attention_mask"] = {"full_attention": is_real[:, None, None], "linear_attention": None}
        spans = [(len(rest) - self._tail(prompt), len(rest)) for rest, prompt in zip(rests, prompts, strict=True)]
        logits = self._forward(tokens, range(min(spans)[0], width), use_cache=past is not None, **inputs).logits
        # A model that ignores logits_to_keep gives every position, so they are counted from the end.
        skipped = width - logits.shape[1]
        return [row[start - skipped : end - skipped] for row, (start, end) in zip(logits, spans, strict=True)]

    def _find_layout(self, tokens: list[int]) -> Layout:
        """Tries each layout on short prompts, against the same prompts read whole."""
        prefix, suffixes, labels = Prefix(tokens[:32]), [tokens[64:92], tokens[92:]], tuple(self._columns)

        def read_whole(state: list[int]) -> list[Output]:
            return self.read(EMPTY, Prefix([]), [Prompt(Prefix(state), suffix, labels) for suffix in suffixes])[1]

        expected, tolerance = read_whole(prefix.tokens), _FLOAT32_TOLERANCE
        if self._model.dtype != torch.float32:
            tolerance = _HALF_TOLERANCE * _gap(read_whole(tokens[32:64][::-1]), expected)
        layouts: tuple[Layout, ...] = ("packed", "rows")
        for layout in layouts:
            self.layout = layout
            # Each architecture that cannot do it fails in a way of its own.
            try:
                state, found = self.extend(EMPTY, Prefix(prefix.tokens[:16])), []
                if layout == "packed" and not self._attends_plainly(state):
                    continue
                # The first question computes the rest of the state, and the second reads what was kept of it.
                for suffix in suffixes:
                    state, [output] = self.read(state, prefix, [Prompt(prefix, suffix, labels)])
                    found.append(output)
                if _gap(found, expected) <= tolerance:
                    return layout
            except Exception as error:
                logging.getLogger("sayso").info("This model cannot be read as %s: %s", layout, one_line(error))
        logging.getLogger("sayso").warning(
            "This model's cache cannot be shared exactly, so every prompt is read whole."
        )
        return "whole"

    def _attends_plainly(self, state: State) -> bool:
        """Our mask would replace a sliding window, which a short prompt cannot show."""
        config = self._model.config.get_text_config()
        is_plain = config._attn_implementation == "sdpa" and bool(getattr(config, "rope_parameters", None))
        return is_plain and all(type(layer) is DynamicLayer for layer in state.past.layers)


def _last_steps(model: Any) -> list[Any]:
    """Returns the parts of the last layer that work on each position alone, and make no key or value."""
    parts = dict(decoder_layers(model)[-1].named_modules())
    names = ["self_attn.q_proj", "self_attn.o_proj", *(["mlp"] if "mlp.down_proj" in parts else [])]
    return [parts[name] for name in names if name in parts]


def _gap(outputs: list[Output], others: list[Output]) -> float:
    """Returns the root mean square of the differences."""
    ours, theirs = (torch.tensor([each.logprobs or each.values for each in side]) for side in (outputs, others))
    return float((ours - theirs).square().mean().sqrt())


def _size(past: Any) -> int:
    values = [value for layer in past.layers for value in vars(layer).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    return sum(value.untyped_storage().nbytes() for value in values if isinstance(value, torch.Tensor))
