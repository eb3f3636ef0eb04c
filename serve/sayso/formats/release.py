"""What the formats have in common when they read a release."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sayso.checkpoint import processor
from sayso.checkpoint.backbone import Backbone
from sayso.checkpoint.processor import Processor
from sayso.checkpoint.source import Source, resolve
from sayso.core.decision import KINDS
from sayso.errors import SettingsError, one_line
from sayso.formats.prompts.tokenizer import PromptTokenizer
from sayso.settings import ModelSettings

DEFAULT_CONTEXT_LIMIT = 32_768


def context_limit(backbone: Backbone, settings: ModelSettings, trained_limit: int | None = None) -> int:
    most = min(filter(None, (backbone.context_limit, trained_limit)), default=None)
    if settings.context_limit and most and settings.context_limit > most:
        raise SettingsError(f"Setting context_limit is {settings.context_limit}, but this model takes at most {most}.")
    return settings.context_limit or min(filter(None, (most, backbone.short_context, DEFAULT_CONTEXT_LIMIT)))


def named_base(settings: ModelSettings) -> Source | None:
    if not settings.base_model:
        return None
    if not Path(settings.base_model).expanduser().is_dir():
        raise SettingsError(f"Setting base_model should be a folder, and {settings.base_model} is not one.")
    return resolve(settings.base_model)


def refuse_base(source: Source, settings: ModelSettings) -> None:
    if settings.base_model:
        raise SettingsError(f"Setting base_model is for adapters, and {source.name} is a whole model.")


def open_processor(
    backbone: Backbone, settings: ModelSettings, check: Callable[[Processor], None], trained: Mapping[str, Any] = {}
) -> Processor | None:
    """The model's image processor, if it has one that passes `check`. `trained` are the format's own arguments."""
    source = backbone.source
    has_files = any((source.folder / name).is_file() for name in processor.FILES)
    if settings.engine == "vllm-http" or not (settings.max_images and backbone.vision_parameters and has_files):
        if settings.image_args:
            raise SettingsError(f"Setting image_args has no use, since {source.name} is served without images.")
        return None
    if trained and settings.image_args:
        raise SettingsError(f"Setting image_args is not for {source.name}, which was trained on images of one size.")
    try:
        opened = Processor(source, {**trained, **settings.image_args}, settings.max_images)
        check(opened)
    except Exception as error:
        if settings.image_args:
            raise SettingsError(f"Setting image_args: the model's processor fails: {one_line(error)}") from error
        logging.getLogger("sayso").warning("%s is served without images: %s", source.name, one_line(error))
        return None
    return opened


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf


def temperature(source: Source, file: str, field: str, value: Any) -> float:
    if not is_number(value) or value <= 0:
        raise source.refuse(file, f"{field} should be a positive, finite number")
    return float(value)


def temperatures(source: Source, file: str, field: str, value: Any, default: float = 1.0) -> dict[str, float]:
    """One for each question type."""
    if not isinstance(value, dict) or not value.keys() <= set(KINDS):
        raise source.refuse(file, f"{field} should map noul, choice and score to temperatures")
    return {kind: temperature(source, file, f"{field}.{kind}", value.get(kind, default)) for kind in KINDS}


def count(source: Source, file: str, field: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 2):
        raise source.refuse(file, f"{field} should be a whole number from 2")
    return value


def require(source: Source, file: str, config: Mapping[str, Any], allowed: Mapping[str, Sequence[object]]) -> None:
    """Refuses each field that has none of its `allowed` values. A missing field is None."""
    for field, values in allowed.items():
        if (value := config.get(field)) not in values:
            found = "missing" if value is None else repr(value)
            raise source.refuse(file, f"{field} is {found}, which Sayso cannot run in this format")


def check_labels(
    source: Source, file: str, field: str, words: Sequence[str], declared: Sequence[int], tokenizer: PromptTokenizer
) -> None:
    for word, label, actual in zip(words, declared, tokenizer.labels(words), strict=True):
        if actual != label:
            found = "no single token" if actual is None else f"token {actual}"
            raise source.refuse(file, f"{field} has {label} for the code {word!r}, which is {found} in the tokenizer")
