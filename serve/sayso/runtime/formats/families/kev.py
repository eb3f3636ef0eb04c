"""Kev: a language model without its head, and a pointer from the prompt's last token to the end of each option."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear

from sayso.core.decision import Question, Request
from sayso.errors import TooLongError, one_line
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint import Weights, adapter
from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.checkpoint.networks import Score, Scorer
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.release import Allowed, Config, check_tensors
from sayso.runtime.prompts import Marks, Prefix, Prompt

HEAD = "head.pt"
# They stand before the state, before the instructions, before and after each option, and at the end.
_DELIMITERS = ("<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>")
_STATE_TOKENS, _PROMPT_TOKENS = 65_536, 73_728
_ALLOWED: Allowed = {
    "weights": (None, "lora", "full"),
    "option_isolation": (None, False),
    "special_embeddings": (None, False),
}
_CONTROL_NAME = re.compile(r"<\|([A-Za-z0-9_]+)\|>")


class Kev(Family):
    format = "kev"
    temperature: float

    def read(self) -> None:
        source, file = self.source, self.source.folder / HEAD
        try:
            config = Config(source, HEAD, _unpickle(file))
        except Exception as error:
            reason = one_line(error).partition(". ")[0]
            raise source.refuse(HEAD, f"is not a torch file of tensors and plain values alone ({reason})") from None
        config.require(_ALLOWED)
        self.temperature, is_whole = config.temperature("temperature", 1.0), config.get("weights") == "full"
        if is_whole == (source.folder / adapter.CONFIG).is_file():
            found = "has" if is_whole else "lacks"
            raise config.refuse(
                f"weights is {config.get('weights', 'lora')!r}, but the checkpoint {found} {adapter.CONFIG}"
            )
        # Whole weights take only the tokenizer from their base.
        base = self.open_base(config, "base", "base_revision")
        backbone = read_backbone(source, bare=True) if is_whole else read_backbone(base)
        lora = None if is_whole else adapter.read_adapter(source, "", backbone)

        width, head = config.count("head_dim") or 256, config.get("head")
        layer = {"weight": (width, backbone.hidden_size), "bias": (width,)}
        shapes = {f"{part}.{name}": shape for part in "qk" for name, shape in layer.items()}
        check_tensors(source, HEAD, head, shapes)
        self.tokenizer = PromptTokenizer(load_tokenizer(base))
        for name in _DELIMITERS:
            if len(self.tokenizer.encode_trusted(name)) != 1:
                raise base.refuse("tokenizer.json", f"has no token {name}, which Kev's prompt needs")
        pointer = Scorer(partial(_load_pointer, file), file, sum(map(math.prod, shapes.values())))
        self._delimiters = self.tokenizer.encode_trusted("".join(_DELIMITERS))
        self.weights = Weights(backbone, lora, (), self.context_limit(backbone, _PROMPT_TOKENS), scorer=pointer)

    def write(self, request: Request, gallery: Gallery | None) -> Iterator[Plan]:
        """A prompt's marks are the ends of its options."""
        before_state, before_question, before_option, after_option, last = self._delimiters
        prefix = Prefix([before_state, *self._encode([_render(request.state)])[0]])
        if len(prefix.tokens) > _STATE_TOKENS:
            raise TooLongError(
                f"The state has {len(prefix.tokens)} tokens, and this model's maximum context length leaves "
                f"{_STATE_TOKENS} for it. Shorten it."
            )
        for question in request.questions:
            asked, *options = self._encode([_render(question.instructions), *_options(question)])
            tokens, ends = [before_question, *asked], []
            for option in options:
                tokens += [before_option, *option, after_option]
                ends.append(len(tokens) - 1)
            tokens.append(last)
            prompt = Prompt(prefix, tokens, marks=tuple(end - len(tokens) for end in ends))
            yield Plan([prompt], Scale(self.temperature), columns=tuple(range(len(options))))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer.encode_user_text([_CONTROL_NAME.sub(r"<¦\1¦>", text) for text in texts])


def _unpickle(file: Path) -> dict[str, Any]:
    """This is the only pickle that Sayso opens. With `weights_only`, torch builds no object that could run code."""
    return dict(torch.load(file, map_location="cpu", weights_only=True))


def _options(question: Question) -> list[str]:
    if question.kind == "score":
        return list(map(_render, question.options.values()))
    named = zip(("no", "yes") if question.kind == "noul" else question.options, question.options.values(), strict=True)
    return [name if meaning in (None, "") else f"{name}: {_render(meaning)}" for name, meaning in named]


def _render(value: Any, indent: str = "") -> str:
    """Kev reads an object or an array as an outline, and not as JSON."""
    deeper = indent + "  "
    if isinstance(value, dict):
        lines = []
        for key, item in value.items():
            gap = "\n" if isinstance(item, dict | list | tuple) else " "
            lines.append(f"{indent}{key}:{gap}{_render(item, deeper)}")
        return "\n".join(lines)
    if isinstance(value, list | tuple):
        return "\n".join(f"{indent}- {_render(item, deeper).lstrip()}" for item in value)
    return "" if value is None else str(value)


def _load_pointer(file: Path, device: str) -> Score:
    head = {name: tensor.to(device, torch.float32) for name, tensor in _unpickle(file)["head"].items()}

    def score(hidden: torch.Tensor, marks: Marks) -> torch.Tensor:
        query = linear(hidden[-1].float(), head["q.weight"], head["q.bias"])
        keys = linear(hidden[list(marks)].float(), head["k.weight"], head["k.bias"])
        return keys @ query / math.sqrt(len(query))

    return score
