"""Laya: an encoder reads a question, its options and the state, and a head scores the mask before each option."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from sayso.core.decision import MAX_OPTIONS, Content, Kind, Question, Request, as_text
from sayso.errors import TooLongError
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import Backbone, read_encoder
from sayso.runtime.checkpoint.networks import Encoder
from sayso.runtime.engines.transformers.model import load_from_tensors, load_module, shapes_of
from sayso.runtime.engines.transformers.padded import at_positions, mean_of_tokens
from sayso.runtime.formats.family import Family, described, text_of
from sayso.runtime.formats.plan import FEATURE_QUESTION, Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.release import Config, check_tensors, is_number, read_tensors
from sayso.runtime.prompts import Prefix, Prompt

CONFIG = "rl_agent_config.json"
# In the order of the head's type embeddings and of the config's temperatures.
_KINDS: tuple[Kind, ...] = ("choice", "score", "noul")
# By their names in the config, the most options that each group of temperatures is for.
_BUCKETS = {"2": 2, "3-5": 5, "6-10": 10, "11+": MAX_OPTIONS}
_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 0.5, 5.0
_OPTION_TOKENS = 48
_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_NOUL_DEFAULTS = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}
# The makers' package refuses a question without instructions.
_DEFAULT_INSTRUCTIONS = {"choice": "Which option fits?", "score": "Which level fits?", "noul": "Is the answer yes?"}


def _temperatures(config: Config) -> dict[str, float]:
    """Returns one for each type, and for each of the keys such as `choice:3-5` that the config has."""
    by_type, by_options = config.get("temperature", [1.0] * 3), config.get("temperature_by_options", {})
    if not isinstance(by_type, list) or len(by_type) != len(_KINDS) or not all(map(is_number, by_type)):
        raise config.refuse("temperature should be three finite numbers, for choice, score and noul")
    if not isinstance(by_options, dict) or not all(map(is_number, by_options.values())):
        raise config.refuse("temperature_by_options should map keys such as choice:3-5 to finite numbers")
    found = dict(zip(_KINDS, by_type, strict=True)) | by_options
    return {key: min(max(float(value), _LOWEST_TEMPERATURE), _HIGHEST_TEMPERATURE) for key, value in found.items()}


class Laya(Family):
    format = "laya"
    temperature: dict[str, float]

    def read(self) -> None:
        source, config = self.source, Config(self.source, CONFIG)
        config.require({"option_layout": (None, "sequential"), "head_layers": range(65), "amp_dtype": (None, *_DTYPES)})
        self.temperature, layers = _temperatures(config), int(config.get("head_layers"))
        self.calibrated = set(self.temperature.values()) != {1.0}
        # The tokens that a question and its options share.
        self._question_tokens = config.count("head_max_len") or 192
        backbone = dataclasses.replace(read_encoder(source.inside("encoder")), source=source, config_folder="encoder")
        original = load_tokenizer(source.inside("tokenizer"))
        self._special = cls, sep, mask = original.cls_token_id, original.sep_token_id, original.mask_token_id
        if None in self._special:
            raise source.refuse(
                "tokenizer/tokenizer_config.json", "should name a cls_token, a sep_token and a mask_token"
            )
        self.tokenizer, self._mask_text = PromptTokenizer(original, tags_are_text=True), original.mask_token
        # The setting may raise the limit as far as the encoder's own, as the makers' argument may.
        limit = self.context_limit(backbone, None if self.settings.context_limit else config.count("max_len") or 512)
        # An option takes at least two tokens, and the heading at least eight.
        self.max_options = max(2, min(MAX_OPTIONS, (limit - 8) // 2))
        head_size = sum(map(math.prod, shapes_of(partial(_Head, backbone.hidden_size, layers)).values()))
        dtype = _DTYPES[config.get("amp_dtype") or "fp16"]
        backbone = dataclasses.replace(backbone, parameters=backbone.parameters + head_size, dtype=dtype)
        example = Prompt(Prefix([]), [cls, sep, mask, mask, sep, sep], marks=(1, -4, -3))
        network = Encoder(partial(_Network, layers), [layers], example)
        self.weights = Weights(backbone, None, (), limit, causal=False, encoder=network)

    def write(self, request: Request, gallery: Gallery | None) -> Iterator[Plan]:
        """A prompt's marks are its question's type, and then the position of each option's mask."""
        [state] = self._encode([as_text(request.state)])
        (cls, sep, mask), nothing = self._special, Prefix([])
        for question in request.questions:
            asked = as_text(question.instructions or _DEFAULT_INSTRUCTIONS[question.kind])
            texts = (f" {_option(question.kind, *option)}" for option in question.options.items())
            heading, *options = self._encode([f"{question.kind} question: {asked}", *texts])
            self._check_budgets(question, heading, options, state)
            tokens, masks = [cls, *heading, sep], []
            for option in options:
                masks.append(len(tokens))
                tokens += [mask, *option]
            tokens += [sep, *state, sep]
            prompt = Prompt(nothing, tokens, marks=(_KINDS.index(question.kind), *(at - len(tokens) for at in masks)))
            bucket = next(name for name, most in _BUCKETS.items() if len(options) <= most)
            temperature = self.temperature.get(f"{question.kind}:{bucket}", self.temperature[question.kind])
            yield Plan([prompt], Scale(temperature), columns=tuple(range(len(options))))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer.encode_user_text([text.replace(self._mask_text, " ") for text in texts])

    def _check_budgets(
        self, question: Question, heading: list[int], options: list[list[int]], state: list[int]
    ) -> None:
        """Refuses exactly what the makers' package would cut."""
        # Each option has a mask, and the options should leave the heading 16 tokens.
        taken, for_options = sum(map(len, options)) + len(options), self._question_tokens - 16
        each = max(4, for_options // len(options)) - 1 if taken > for_options else _OPTION_TOKENS
        name, longest = max(zip(question.options, map(len, options), strict=True), key=lambda option: option[1])
        if longest > _OPTION_TOKENS:
            problem = f"its option {name[:80]!r} has {longest} tokens, and {_OPTION_TOKENS} fit. Shorten it"
        elif longest > each:
            problem = (
                f"its {len(options)} options have {taken} tokens, and {for_options} fit. Send fewer or shorter ones, "
                f"or keep each within {each} tokens"
            )
        elif len(heading) > (room := max(8, self._question_tokens - taken)):
            problem = f"its instructions have {len(heading)} tokens, and {room} fit beside its options. Shorten them"
        elif (room := self.tokenizer.context_limit - len(heading) - taken - 4) < 0:
            problem = f"it has {-room} tokens too many, even without a state. Send fewer options"
        elif len(state) > room:
            problem = f"the state has {len(state)} tokens, and {room} fit. Shorten it"
        else:
            return
        who = "The request" if question is FEATURE_QUESTION else f"Question {question.name!r}"
        raise TooLongError(f"{who} is over this model's maximum context length: {problem}.")


def _option(kind: Kind, name: str, description: Content | None) -> str:
    if kind == "choice":
        return described(name, description)
    text = text_of(description)
    return f"level {name}: {text}" if kind == "score" else f"{name}: {text or _NOUL_DEFAULTS[name]}"


class _Head(nn.Module):
    """Its parts have the names of the checkpoint's tensors."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        # Drawing its values, even with no storage, would import the compiler of torch.
        self.type_emb = nn.Embedding(len(_KINDS), width, _weight=torch.empty(len(_KINDS), width))
        shape = (width, max(1, width // 64), 4 * width)
        stack = [nn.TransformerEncoderLayer(*shape, batch_first=True, norm_first=True) for _ in range(layers)]
        self.head: Any = nn.ModuleDict({"layers": nn.ModuleList(stack)})
        self.scorer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, hidden: Tensor, mask: Tensor, marks: Tensor) -> Tensor:
        # A row with fewer options reads its last token in their place, and those scores are dropped.
        positions = mask.sum(1, keepdim=True) + marks[:, 1:].clamp(max=-1)
        hidden, is_real = hidden + self.type_emb(marks[:, :1]), mask[:, None, None] != 0
        for layer in self.head["layers"][:-1]:
            hidden = _through(layer, hidden, hidden, is_real)
        at_masks = at_positions(hidden, positions)
        # Only the masks are read after the last layer, so it computes no other position.
        for layer in self.head["layers"][-1:]:
            at_masks = _through(layer, at_masks, hidden, is_real)
        scores: Tensor = self.scorer(at_masks.flatten(0, 1))
        return scores.view(positions.shape)


def _through(layer: Any, wanted: Tensor, hidden: Tensor, is_real: Tensor) -> Tensor:
    """Returns what a `TransformerEncoderLayer` makes of the `wanted` positions of `hidden`."""
    attention, normed = layer.self_attn, layer.norm1(hidden)
    inputs = normed if wanted is hidden else layer.norm1(wanted), normed, normed
    parts = map(linear, inputs, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3))
    queries, keys, values = (torch.unflatten(part, 2, (attention.num_heads, -1)).transpose(1, 2) for part in parts)
    attended = scaled_dot_product_attention(queries, keys, values, is_real).transpose(1, 2).flatten(2)
    wanted = wanted + attention.out_proj(attended)
    result: Tensor = wanted + layer.linear2(layer.linear1(layer.norm2(wanted)).relu())
    return result


class _Network(nn.Module):
    def __init__(self, head_layers: int, backbone: Backbone, dtype: str, device: str) -> None:
        super().__init__()
        tensors = read_tensors(backbone.source, backbone.files())
        inner = {
            name.removeprefix("encoder."): tensors.pop(name) for name in list(tensors) if name.startswith("encoder.")
        }
        self.encoder = load_from_tensors(backbone, inner, dtype, device)
        # The makers' second head, which says whether to act, and their buffer of temperatures change no probability.
        own = {name: tensor for name, tensor in tensors.items() if not name.startswith(("act_head.", "temperature"))}
        build = partial(_Head, backbone.hidden_size, head_layers)
        check_tensors(backbone.source, backbone.files()[0].name, own, shapes_of(build))
        self.head, self.products = load_module(build, own, device), getattr(torch, dtype)
        # As in the makers' package, only the products are taken in 16 bits. The sums between layers grow large.
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.MultiheadAttention):
                layer.to(self.products)
            elif isinstance(layer, nn.Embedding | nn.LayerNorm):
                layer.float()

    def forward(self, tokens: Tensor, mask: Tensor, marks: Tensor, positions_read: Tensor) -> tuple[Tensor, Tensor]:
        is_asked = bool(marks.any())
        with nullcontext() if self.products == torch.float32 else torch.autocast(tokens.device.type, self.products):
            hidden = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
            scores = self.head(hidden, mask, marks) if is_asked else marks[:, 1:]
        return mean_of_tokens(hidden, mask), scores
