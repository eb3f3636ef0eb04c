"""Clef: one prompt holds all of a request's questions, and a head reads every token to decide them together."""

import itertools
import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cosine_similarity

from sayso.core.decision import KINDS, Content, Question, Request
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG as MODEL_CONFIG
from sayso.runtime.checkpoint.backbone import Backbone, read_backbone
from sayso.runtime.checkpoint.head import CLEF_CONFIG, CLEF_HEAD
from sayso.runtime.checkpoint.networks import Score, Scorer
from sayso.runtime.engines.transformers.model import load_module, shapes_of
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery, numbered
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.release import Config, check_tensors, read_tensors
from sayso.runtime.prompts import Marks, Prefix, Prompt

CONFIG, HEAD = CLEF_CONFIG, CLEF_HEAD
_CONTEXT_LIMIT = 16_384
_SIZES = ("hidden_size", "width", "routing_layers", "layers", "heads", "feedforward")
_OPENING = (
    "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. Each answer must be exactly "
    "one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n"
)
_CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
_NOUL_DEFAULTS = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}
_LARGEST_SCALE = 100


class Clef(Family):
    format = "clef"
    answers_jointly = True

    def read(self) -> None:
        source, file = self.source, self.source.folder / HEAD
        Config(source, MODEL_CONFIG).require({"architectures": (["Qwen3_5ForConditionalGeneration"],)})
        config, backbone = Config(source, CONFIG), read_backbone(source)
        config.require({"hidden_size": (backbone.hidden_size,)} | dict.fromkeys(_SIZES[1:], range(1, 2**16)))
        if unknown := config.values.keys() - {*_SIZES, "dropout"}:
            raise config.refuse(f"{min(unknown)} is a field that Sayso does not know in this format")
        if config.get("width") % config.get("heads"):
            raise config.refuse("width should be a multiple of heads")
        sizes = tuple(int(config.get(name)) for name in _SIZES)
        shapes = shapes_of(lambda: _Head(*sizes))
        source.fetch([HEAD])
        check_tensors(source, HEAD, read_tensors(source, [file]), shapes)

        self.tokenizer = PromptTokenizer(load_tokenizer(source))
        self._opening, self._closing = map(self.tokenizer.encode_trusted, (_OPENING, _CLOSING))
        parameters = sum(map(math.prod, shapes.values()))
        scorer = Scorer(partial(_load_head, file, sizes, backbone), file, parameters, reads_state=True)
        limit = self.context_limit(backbone, _CONTEXT_LIMIT)
        self.weights = Weights(backbone, None, (), limit, processor=self.open_processor(backbone), scorer=scorer)

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        """A prompt has a mark for each question: its type, and the spans of its instructions and of each option.

        A span is the position of its first token, and its tokens.
        """
        texts = [_render(request.state), "\n\nSCHEMA FIELDS:\n"]
        # For each question, which of the texts are its spans, and where the head's scores have its options.
        spans: list[list[int]] = []
        columns: list[tuple[int, ...]] = []
        scored = 0
        for number, question in enumerate(request.questions, 1):
            options = _options(question)
            texts.append(f"\nFIELD {number}\nID: {question.name}\nTYPE: {question.kind}\nINSTRUCTION: ")
            spans.append([len(texts)])
            # The head takes a mean over this text, so it may not be empty.
            texts += [_render(question.instructions) or question.name or question.kind, "\nALLOWED OPTIONS:\n"]
            for place, option in enumerate(options.values(), 1):
                spans[-1].append(len(texts) + 1)
                texts += [f"OPTION {place}: ", option, "\n"]
            texts.append("END FIELD\n")
            places = {name: scored + at for at, name in enumerate(options)}
            columns.append(tuple(places[name] for name in question.options))
            scored += len(options)

        pieces = self.tokenizer.encode_user_text(
            [numbered(text, list(gallery.images)) for text in texts] if gallery else texts
        )
        pieces.append(self._closing)
        starts = list(itertools.accumulate(map(len, pieces), initial=-sum(map(len, pieces))))
        marks = tuple(
            (KINDS.index(question.kind), *((starts[at], tuple(pieces[at])) for at in own))
            for question, own in zip(request.questions, spans, strict=True)
        )
        prompt = Prompt(self._prefix(pieces[0], gallery), list(itertools.chain(*pieces[1:])), marks=marks)
        return [Plan([prompt], columns=own) for own in columns]

    def _prefix(self, state: list[int], gallery: Gallery | None) -> Prefix:
        if not gallery:
            return Prefix(self._opening + state)
        images = gallery.expand(list(gallery.images), gallery.inline_marker * len(gallery.images) + "\n", self._opening)
        return Prefix(images.tokens + state, images)


def _render(value: Content | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    # Keys from Python need not be strings, and could then not be sorted.
    return json.dumps(json.loads(json.dumps(value)), ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def _options(question: Question) -> dict[str, str]:
    """Returns each option's text by its name, in the order in which the model reads them."""
    given = question.options
    if question.kind == "noul":
        given = {name: default if given[name] is None else given[name] for name, default in _NOUL_DEFAULTS.items()}
    return {
        name: _render({"option_id": name} | ({} if given[name] is None else {"description": given[name]}))
        for name in (sorted(given) if question.kind == "choice" else given)
    }


class _Evidence(nn.Module):
    """Lets each option look at the whole prompt."""

    def __init__(self, width: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.query_norm, self.memory_norm, self.feedforward_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, heads)
        self.feedforward = _two_layers(width, feedforward, width)

    def forward(self, options: torch.Tensor, memory: torch.Tensor) -> Any:
        memory = self.memory_norm(memory)
        options = options + self.attention(self.query_norm(options), memory, memory, need_weights=False)[0]
        return options + self.feedforward(self.feedforward_norm(options))


def _two_layers(inputs: int, width: int, outputs: int) -> nn.Module:
    # The checkpoint numbers its layers with a dropout in the third place.
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Identity(), nn.Linear(width, outputs))


class _Head(nn.Module):
    """Its parts have the names of the checkpoint's tensors."""

    def __init__(self, hidden: int, width: int, routing_layers: int, layers: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.hidden_norm = nn.LayerNorm(hidden)
        self.option_summary_norm, self.field_norm, self.option_norm = (nn.LayerNorm(width) for _ in range(3))
        for part in ("memory", "question", "global", "option_question", "option_context", "option_lexical"):
            self.add_module(f"{part}_projection", nn.Linear(hidden, width, bias=False))
        self.type_embedding = nn.Embedding(len(KINDS), width)
        self.evidence_layers = nn.ModuleList(_Evidence(width, heads, feedforward) for _ in range(routing_layers))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, feedforward, activation="gelu", norm_first=True)
            for _ in range(layers)
        )
        self.residual_scorer = _two_layers(4 * width, width, 1)
        self.prior_logit_scale, self.joint_logit_scale, self.residual_gate = (
            nn.Parameter(torch.zeros(())) for _ in range(3)
        )

    def _project(self, part: str, vectors: torch.Tensor) -> Any:
        return self.get_submodule(f"{part}_projection")(vectors)

    def forward(self, hidden: torch.Tensor, words: torch.Tensor, marks: Marks) -> Any:
        """`words` has a row for each option: the mean of the language head's rows for its tokens."""
        hidden = self.hidden_norm(hidden)
        memory, last = self._project("memory", hidden), hidden[-1]
        means = [torch.stack([hidden[at : at + len(tokens)].mean(0) for at, tokens in spans]) for _, *spans in marks]
        questions, counts = torch.stack([each[0] for each in means]), [len(each) - 1 for each in means]
        owners = torch.tensor([at for at, count in enumerate(counts) for _ in range(count)], device=hidden.device)

        options = self._project("option_context", torch.cat([each[1:] for each in means]))
        options += self._project("option_lexical", words) + self._project("option_question", questions)[owners]
        for layer in self.evidence_layers:
            options = layer(options, memory)

        fields = self._project("question", questions)
        pairs = zip(fields, options.split(counts), strict=True)
        summaries = torch.stack([(own @ field / math.sqrt(len(field))).softmax(0) @ own for field, own in pairs])
        fields = fields + self.option_summary_norm(summaries) + self._project("global", last)
        fields += self.type_embedding.weight[[kind for kind, *_ in marks]]
        for layer in self.layers:
            fields = layer(fields, memory)

        fields, options = self.field_norm(fields)[owners], self.option_norm(options)
        prior = self.prior_logit_scale.exp().clamp(max=_LARGEST_SCALE) * cosine_similarity(
            words, (questions + last)[owners]
        )
        joint = self.joint_logit_scale.exp().clamp(max=_LARGEST_SCALE) * cosine_similarity(fields, options)
        joint += self.residual_scorer(torch.cat([fields, options, fields * options, (fields - options).abs()], 1))[:, 0]
        return prior + self.residual_gate.sigmoid() * joint


def _load_head(file: Path, sizes: tuple[int, ...], backbone: Backbone, device: str) -> Score:
    head = load_module(lambda: _Head(*sizes), load_file(file), device)
    # Only a few of its rows are needed for a prompt, so it takes none of the device's memory.
    language_head = backbone.head()

    def score(hidden: torch.Tensor, marks: Marks) -> Any:
        rows = (language_head[list(tokens)] for _, _, *options in marks for _, tokens in options)
        return head(hidden.float(), torch.stack([each.float().mean(0) for each in rows]).to(device), marks)

    return score
