"""Mapika's decider: full weights and `decider_config.json`. Its prompt is that of its makers' package."""

import dataclasses
import itertools
import logging
import math
import re
import secrets
from collections.abc import Iterator
from typing import Any

from sayso.core.decision import MAX_OPTIONS, Kind, Question, Request, as_text
from sayso.errors import SettingsError, one_line
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG as MODEL_CONFIG
from sayso.runtime.checkpoint.backbone import Backbone, read_backbone
from sayso.runtime.checkpoint.processor import Processor
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats.family import Family, text_of
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.chat import render_chat
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import (
    JSON_CLOSING_TOKENS,
    Cut,
    PromptTokenizer,
    load_tokenizer,
)
from sayso.runtime.formats.release import Allowed, Config, is_number
from sayso.runtime.prompts import Images, Prefix, Prompt

CONFIG = "decider_config.json"
_ALLOWED: Allowed = {
    "schema_first": (None, False),
    "layout": (None, "plain", "chat"),
    "chat_template": (None, False, True),
    "images": (None, False, True),
    "isolated_levels": (None, False, True),
    "neutralize_none": (None, False, True),
}
_BY_TYPE, _BY_OPTIONS = "temperature_by_type", "temperature_by_options"
# A release with images is a text model, with the rest of a multimodal model in this folder.
_VISION, _VISION_WEIGHTS = "vision", "vision/visual.safetensors"
_MOST_PIXELS = 768 * 768
# What closes a block for thinking that the chat template has left open, by the text that opens it.
_THINKING = {"<think>\n": "</think>\n\n", "<think>": "</think>\n\n", "<|channel>thought\n": "<channel|>"}
_CUT = Cut("Context:\n", "\n\nQuestion", ": ")
# Up to ten options are tokenized with their question. More are tokenized apart, so that each code stays one token.
_LETTERS = "ABCDEFGHIJ"
_DEFAULT_INSTRUCTIONS = "Which answer fits the context?"
_ANSWER = "\nAnswer: ("
_INDEXED_FROM = 8
_LEVEL_NUMBER = re.compile(r"\A\s*-?\d+\s*:\s*")


class Decider(Family):
    format = "decider"

    def read(self) -> None:
        source, config = self.source, Config(self.source, CONFIG)
        config.require(_ALLOWED)
        self.temperature = _read_temperature(config)
        self.max_options = min(config.count("max_options") or MAX_OPTIONS, MAX_OPTIONS)
        self._isolated_levels = bool(config.get("isolated_levels"))
        # Early releases took the words "none of the above" as a cue to choose them.
        self._neutralize_none = bool(config.get("neutralize_none", True))
        if config.get("layout") == "plain" and config.get("chat_template"):
            raise config.refuse("chat_template is true, which contradicts the layout 'plain'")
        self._is_chat = config.get("layout") == "chat" or bool(config.get("chat_template"))

        backbone, processor = self._with_vision(read_backbone(source), config)
        original = load_tokenizer(source)
        self.tokenizer = PromptTokenizer(original, _CUT)
        codes = self.tokenizer.codes()
        if len(codes) < MAX_OPTIONS or list(codes.values())[: len(_LETTERS)] != list(_LETTERS):
            raise source.refuse("tokenizer.json", f"should have {MAX_OPTIONS} single tokens among A...Z, AA...ZZ")
        frame = _chat_frame(source, original) if self._is_chat else ("", "")
        self._before, self._after = map(self.tokenizer.encode_trusted, frame)
        limit = self.context_limit(backbone, config.count("max_state_tokens"))
        self.weights = Weights(backbone, None, tuple(codes), limit, processor=processor)

    def _with_vision(self, text: Backbone, config: Config) -> tuple[Backbone, Processor | None]:
        """Returns the model to load. It is the text model alone, unless images are served."""
        source, settings = self.source, self.settings
        if settings.image_args:
            raise SettingsError(
                f"Setting image_args is not for {source.name}, which takes no images or those of one size."
            )
        if not (config.get("images") and settings.max_images) or settings.is_remote:
            return text, None
        if not (source.folder / _VISION).is_dir():
            logging.getLogger("sayso").warning("%s is served without images: it has no vision folder.", source.name)
            return text, None
        if (whole := read_backbone(source.inside(_VISION))).linear_layers != text.linear_layers:
            raise source.refuse(f"{_VISION}/{MODEL_CONFIG}", "describes another language model than the release has")
        whole = dataclasses.replace(whole, source=source, config_folder=_VISION, vision_file=_VISION_WEIGHTS)
        if not (processor := self.open_processor(whole)):
            return text, None
        processor.arguments = {"size": {"shortest_edge": processor.size["shortest_edge"], "longest_edge": _MOST_PIXELS}}
        return whole, processor

    def _temperature(self, kind: Kind, options: int) -> float:
        if not isinstance(given := self.temperature, dict):
            return given
        return given[kind] if kind in given else max(given["min"], given["a"] + given["b"] * math.log(max(options, 2)))

    def write(self, request: Request, gallery: Gallery | None) -> Iterator[Plan]:
        state, images = as_text(_indexed(request.state)), None
        if gallery:
            state, images = _with_images(state, request, gallery)
        [context] = self.tokenizer.encode_user_text([_CUT.opening + state])
        context = [*(images.tokens if images else ()), *self._before, *context]
        shared = max(0, len(context) - (0 if isinstance(request.state, str) else JSON_CLOSING_TOKENS))
        prefix, rest = Prefix(context[:shared], images), context[shared:]
        for question in request.questions:
            isolated = self._isolated_levels and question.kind == "score"
            rows = _level_rows(question) if isolated else [(_instructions(question), _options(question))]
            prompts = [Prompt(prefix, rest + self._ids(*row), self.weights.labels[: len(row[1])]) for row in rows]
            temperature = self._temperature(question.kind, len(rows[0][1]))
            yield Plan(prompts, Scale(1.0, isolated=temperature) if isolated else Scale(temperature))

    def _ids(self, asked: str, options: list[str]) -> list[int]:
        head = f"{_CUT.joint}{_CUT.after_joint}{asked}\nOptions:"
        if self._neutralize_none:
            options = ["not listed here" if _says_none(option) else option for option in options]
        if len(options) <= len(_LETTERS):
            lines = "".join(f"\n({letter}) {option}" for letter, option in zip(_LETTERS, options, strict=False))
            if not self._is_chat:
                return self.tokenizer.encode_user_text([head + lines + _ANSWER])[0]
            ids = list(itertools.chain(*self.tokenizer.encode_user_text([head, lines])))
        else:
            ids, bracket, *texts = self.tokenizer.encode_user_text([head, "\n(", *(f") {o}" for o in options)])
            for label, text in zip(self.weights.labels, texts, strict=False):
                ids += [*bracket, label, *text]
        [answer] = self.tokenizer.encode_user_text([_ANSWER.lstrip() if self._is_chat else _ANSWER])
        return [*ids, *self._after, *answer]


def _with_images(state: str, request: Request, gallery: Gallery) -> tuple[str, Images]:
    """Each mention is an image before the whole prompt, and the state names it in words."""
    markers, numbers = gallery.at_each_mention(request), itertools.count(len(gallery.unmentioned) + 1)
    state = gallery.pattern.sub(lambda _: f"image {next(numbers)}" if len(markers) > 1 else "the image", state)
    return state, gallery.expand(markers, gallery.inline_marker * len(markers))


def _indexed(value: Any) -> Any:
    """Writes each element's position into long arrays, so that the model need not count."""
    if isinstance(value, dict):
        return {key: _indexed(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = list(map(_indexed, value))
    if len(items) < _INDEXED_FROM:
        return items
    return [{"_index": at} | (item if isinstance(item, dict) else {"value": item}) for at, item in enumerate(items)]


def _instructions(question: Question) -> str:
    return text_of(question.instructions) or _DEFAULT_INSTRUCTIONS


def _options(question: Question) -> list[str]:
    names = ("no", "yes") if question.kind == "noul" else question.options
    named = zip(names, map(text_of, question.options.values()), strict=True)
    return [f"{name}: {text}" if text or question.kind == "score" else name for name, text in named]


def _level_rows(question: Question) -> list[tuple[str, list[str]]]:
    asked, levels = _instructions(question), (_LEVEL_NUMBER.sub("", text_of(x)) for x in question.options.values())
    return [(f"{asked}\nProposed answer: {level}\nDoes the proposed answer fit?", ["no", "yes"]) for level in levels]


def _says_none(option: str) -> bool:
    words = option.strip().lower()
    return words.startswith("none of the above") or words in ("none", "n/a", "none of these")


def _chat_frame(source: Source, original: Any) -> tuple[str, str]:
    """Returns the chat template's text before and after one user's turn, with thinking off."""
    slot = secrets.token_hex(16)
    try:
        before, after = render_chat(original, [{"role": "user", "content": slot}]).split(slot)
    except Exception as error:
        raise source.refuse("chat template", f"cannot be rendered for the chat layout ({one_line(error)})") from None
    return before, after + next((closing for opening, closing in _THINKING.items() if after.endswith(opening)), "")


def _read_temperature(config: Config) -> float | dict[str, float]:
    """Returns one temperature, or one for each type, or the terms of a curve over the number of options."""
    plain = config.temperature("temperature", 1.0)
    if (curve := config.get(_BY_OPTIONS)) is None:
        return config.temperatures(_BY_TYPE, plain) if config.get(_BY_TYPE) else plain
    if config.get(_BY_TYPE):
        raise config.refuse(f"{_BY_OPTIONS} cannot go with {_BY_TYPE}")
    has_terms = isinstance(curve, dict) and curve.keys() - {"min"} == {"a", "b"}
    if not has_terms or not all(map(is_number, curve.values())):
        raise config.refuse(f"{_BY_OPTIONS} should have the finite numbers a and b, and may have min")
    return {**curve, "min": config.temperature(f"{_BY_OPTIONS}.min", 0.05)}
