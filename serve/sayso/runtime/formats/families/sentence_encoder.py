"""A sentence-transformers model. It has no words to answer with, so only a learned fit can answer from it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from sayso.core.decision import KINDS, Request, as_text
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG, Backbone, read_encoder
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.engines.transformers.model import load
from sayso.runtime.engines.transformers.padded import at_positions, last_feed_forward, mean_of_tokens, only_first
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.release import Config
from sayso.runtime.formats.sentence_transformers import MODULES, default_prompt, read_modules
from sayso.runtime.prompts import Marks, Prefix, Prompt

_LENGTHS = "sentence_bert_config.json"
_MODES = ("mean", "cls", "max", "lasttoken")
# Older releases of sentence-transformers write a flag for each mode, and not the mode's name.
_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max"}


class SentenceEncoder(Family):
    format = "sentence-encoder"
    calibrated = False
    max_options = 0
    untrained_types = KINDS
    reads_state_alone = True

    def read(self) -> None:
        source = self.source
        pooling_file, normalizes = _modules(source)
        pooling, lengths = Config(source, pooling_file), Config(source, _LENGTHS, source.optional_json(_LENGTHS))
        self._opening, self._lower_case = default_prompt(source), bool(lengths.get("do_lower_case"))
        if self._opening:
            pooling.require({"include_prompt": (None, True)})

        backbone, original = read_encoder(source), load_tokenizer(source)
        limit = self.context_limit(backbone, lengths.count("max_seq_length") or original.model_max_length)
        specimen = original("a", return_special_tokens_mask=True)
        tokens, is_special = specimen["input_ids"], specimen["special_tokens_mask"]
        # The tokenizer's own tokens around a text, such as [CLS] and [SEP].
        self._before, self._after = tokens[: is_special.index(0)], tokens[len(tokens) - is_special[::-1].index(0) :]
        self.tokenizer = PromptTokenizer(original)
        network = _Pooling(_mode(pooling), normalizes, Prompt(Prefix([]), tokens))
        self.weights = Weights(backbone, None, (), limit, causal=False, encoder=network)

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        """Writes the state alone, whatever the question."""
        text = self._opening + as_text(request.state)
        [tokens] = self.tokenizer.encode_user_text([text.lower() if self._lower_case else text])
        return [Plan([Prompt(Prefix([]), self._before + tokens + self._after)])] * len(request.questions)


@dataclass(frozen=True, slots=True)
class _Pooling:
    """How the tokens' hidden states become one vector."""

    mode: str
    normalizes: bool
    example: Prompt

    @property
    def reading(self) -> list[Any]:
        return [self.mode, self.normalizes]

    def count_scores(self, marks: Marks) -> int:
        return 0

    def load(self, backbone: Backbone, dtype: str, device: str) -> torch.nn.Module:
        return _Network(load(AutoModel, backbone, dtype, device), self)


class _Network(torch.nn.Module):
    def __init__(self, model: Any, pooling: _Pooling) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        self.only_first = partial(only_first, 1, last_feed_forward(model) if pooling.mode == "cls" else None)

    def forward(self, tokens: Tensor, mask: Tensor, marks: Tensor, positions_read: Tensor) -> tuple[Tensor, Tensor]:
        with self.only_first():
            hidden = self.model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
        match self.pooling.mode:
            case "mean":
                pooled = mean_of_tokens(hidden, mask)
            case "max":
                pooled = hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
            case "cls":
                pooled = hidden[:, 0]
            case _:
                pooled = at_positions(hidden, mask.sum(1, keepdim=True) - 1)[:, 0]
        # It has no scores, so the marks stand in for them.
        return torch.nn.functional.normalize(pooled) if self.pooling.normalizes else pooled, marks.float()


def _modules(source: Source) -> tuple[str, bool]:
    """Returns the name of the pooling's config, and whether the pooled vector is scaled to a length of 1."""
    modules = read_modules(source)
    kinds, paths = [kind for kind, _ in modules], [path for _, path in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or paths[0]:
        raise source.refuse(
            MODULES,
            f"has {', '.join(kinds)}. Sayso runs a Transformer in the top folder, then Pooling, and perhaps Normalize",
        )
    return f"{paths[1]}/{CONFIG}", "Normalize" in kinds


def _mode(config: Config) -> str:
    flags = [key for key, value in config.values.items() if key.startswith("pooling_mode_") and value]
    named = config.get("pooling_mode") or [_FLAGS.get(flag, flag.removeprefix("pooling_mode_")) for flag in flags]
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in _MODES:
        raise config.refuse(f"pools by {modes}, and Sayso runs one of {', '.join(_MODES)}")
    return str(modes[0])
