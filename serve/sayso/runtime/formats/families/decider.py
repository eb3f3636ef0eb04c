"""Mapika's decider: full weights and `decider_config.json`."""

import dataclasses
import logging
import math
import secrets
from collections.abc import Callable
from typing import Any

from sayso.core.decision import MAX_OPTIONS, Kind
from sayso.errors import SettingsError, one_line
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG as MODEL_CONFIG
from sayso.runtime.checkpoint.backbone import Backbone, read_backbone
from sayso.runtime.checkpoint.processor import Processor
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats import release
from sayso.runtime.formats.planner import Checkpoint
from sayso.runtime.formats.prompts.chat import render_chat
from sayso.runtime.formats.prompts.decider_prompt import CUT, LETTERS, DeciderWriter
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer

CONFIG = "decider_config.json"
_ALLOWED: release.Allowed = {
    "schema_first": (None, False),
    "layout": (None, "plain", "chat"),
    "chat_template": (None, False, True),
    "images": (None, False, True),
    "isolated_levels": (None, False, True),
    "neutralize_none": (None, False, True),
}
_BY_TYPE, _BY_OPTIONS = "temperature_by_type", "temperature_by_options"
# A release with images is a text model, with the rest of a multimodal model in this folder.
_VISION = "vision"
_MOST_PIXELS = 768 * 768
# What closes a block for thinking that the chat template has left open, by the text that opens it.
_THINKING = {"<think>\n": "</think>\n\n", "<think>": "</think>\n\n", "<|channel>thought\n": "<channel|>"}


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    release.refuse_base(source, settings)
    config = release.Config(source, CONFIG)
    config.require(_ALLOWED)
    described, temperature = _temperature(config)
    trained_limit = config.count("max_state_tokens")
    trained_options = config.count("max_options") or MAX_OPTIONS

    backbone, processor = _with_vision(read_backbone(source), config, settings)
    original = load_tokenizer(source)
    tokenizer = PromptTokenizer(original, CUT)
    codes = tokenizer.codes()
    if len(codes) < MAX_OPTIONS or list(codes.values())[: len(LETTERS)] != list(LETTERS):
        raise source.refuse("tokenizer.json", f"should have {MAX_OPTIONS} single tokens among A...Z, AA...ZZ")
    limit = release.context_limit(backbone, settings, trained_limit)
    return Checkpoint(
        format="decider",
        source=source,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, None, tuple(codes), limit, processor=processor),
        writer=DeciderWriter(
            tokenizer=tokenizer,
            labels=tuple(codes),
            temperature=temperature,
            isolated_levels=bool(config.get("isolated_levels")),
            neutralize_none=bool(config.get("neutralize_none", True)),
            chat=_chat_frame(source, original, tokenizer) if _is_chat(config) else None,
            processor=processor,
        ),
        temperature=described,
        max_options=min(trained_options, MAX_OPTIONS),
    )


def _is_chat(config: release.Config) -> bool:
    if config.get("layout") == "plain" and config.get("chat_template"):
        raise config.refuse("chat_template is true, which contradicts the layout 'plain'")
    return config.get("layout") == "chat" or bool(config.get("chat_template"))


def _chat_frame(source: Source, original: Any, tokenizer: PromptTokenizer) -> tuple[list[int], list[int]]:
    """Returns the chat template's tokens before and after one user's turn, with thinking off."""
    slot = secrets.token_hex(16)
    try:
        before, after = render_chat(original, [{"role": "user", "content": slot}]).split(slot)
    except Exception as error:
        raise source.refuse("chat template", f"cannot be rendered for the chat layout ({one_line(error)})") from None
    after += next((closing for opening, closing in _THINKING.items() if after.endswith(opening)), "")
    return tokenizer.encode_trusted(before), tokenizer.encode_trusted(after)


def _with_vision(text: Backbone, config: release.Config, settings: ModelSettings) -> tuple[Backbone, Processor | None]:
    """Returns the model to load. It is the text model alone, unless images are served."""
    source, whole = text.source, None
    if config.get("images") and settings.max_images and not settings.is_remote:
        if (source.folder / _VISION).is_dir():
            whole = read_backbone(source.inside(_VISION))
        else:
            logging.getLogger("sayso").warning("%s is served without images: it has no vision folder.", source.name)
    if whole and whole.linear_layers != text.linear_layers:
        raise source.refuse(f"{_VISION}/{MODEL_CONFIG}", "describes another language model than the release has")
    if settings.image_args:
        raise SettingsError(f"Setting image_args is not for {source.name}, which takes no images or those of one size.")
    if not whole:
        return text, None
    whole = dataclasses.replace(
        whole, source=source, config_folder=_VISION, vision_file=f"{_VISION}/visual.safetensors"
    )
    if not (processor := release.open_processor(whole, settings, release.require_inline_marker)):
        return text, None
    processor.arguments = {"size": {"shortest_edge": processor.size["shortest_edge"], "longest_edge": _MOST_PIXELS}}
    return whole, processor


def _temperature(config: release.Config) -> tuple[float | dict[str, float], Callable[[Kind, int], float]]:
    """Returns the temperature twice: for the provenance, and as a function of a prompt's type and option count."""
    plain = config.temperature("temperature", 1.0)
    if (curve := config.get(_BY_OPTIONS)) is None:
        if not config.get(_BY_TYPE):
            return plain, lambda *_: plain
        by_type = config.temperatures(_BY_TYPE, plain)
        return by_type, lambda kind, _: by_type[kind]
    if config.get(_BY_TYPE):
        raise config.refuse(f"{_BY_OPTIONS} cannot go with {_BY_TYPE}")
    has_terms = isinstance(curve, dict) and curve.keys() - {"min"} == {"a", "b"}
    if not has_terms or not all(map(release.is_number, curve.values())):
        raise config.refuse(f"{_BY_OPTIONS} should have the finite numbers a and b, and may have min")
    least = config.temperature(f"{_BY_OPTIONS}.min", 0.05)
    return curve | {"min": least}, lambda _, options: max(least, curve["a"] + curve["b"] * math.log(max(options, 2)))
