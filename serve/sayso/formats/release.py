"""The steps that the families share when they read a checkpoint."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sayso.checkpoint import processor
from sayso.checkpoint.backbone import Backbone
from sayso.checkpoint.processor import Processor
from sayso.checkpoint.source import Source, resolve
from sayso.core.decision import KINDS
from sayso.errors import SettingsError, one_line
from sayso.formats.prompts.tokenizer import PromptTokenizer
from sayso.settings import ModelSettings, is_bucket

DEFAULT_CONTEXT_LIMIT = 32_768
# The values that each field of a config may have.
Allowed = dict[str, Sequence[object]]


def context_limit(backbone: Backbone, settings: ModelSettings, trained_limit: int | None = None) -> int:
    most = min(filter(None, (backbone.context_limit, trained_limit)), default=None)
    if settings.context_limit and most and settings.context_limit > most:
        raise SettingsError(f"Setting context_limit is {settings.context_limit}, but this model takes at most {most}.")
    return settings.context_limit or min(filter(None, (most, backbone.short_context, DEFAULT_CONTEXT_LIMIT)))


def named_base(settings: ModelSettings) -> Source | None:
    if not settings.base_model:
        return None
    if not (is_bucket(settings.base_model) or Path(settings.base_model).expanduser().is_dir()):
        raise SettingsError(f"Setting base_model should be a folder or an s3:// URL, not {settings.base_model}.")
    return resolve(settings.base_model)


def refuse_base(source: Source, settings: ModelSettings) -> None:
    if settings.base_model:
        raise SettingsError(f"Setting base_model is for adapters, and {source.name} is a whole model.")


def open_processor(
    backbone: Backbone, settings: ModelSettings, check: Callable[[Processor], None], trained: Mapping[str, Any] = {}
) -> Processor | None:
    """Returns the model's image processor, if it passes `check`. `trained` holds the arguments of its training."""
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


class Config:
    """One of a checkpoint's JSON files. Its errors name the file and the field."""

    def __init__(self, source: Source, file: str) -> None:
        self.values = source.read_json(file)
        self.refuse = partial(source.refuse, file)

    def get(self, field: str, default: Any = None) -> Any:
        """Returns a field's value. The field `a.b` is `b` inside the object `a`."""
        value: Any = self.values
        for key in field.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value

    def require(self, allowed: Allowed) -> None:
        """Refuses each field that has none of its `allowed` values. A missing field is None."""
        for field, values in allowed.items():
            if (value := self.get(field)) not in values:
                found = "missing" if value is None else repr(value)
                raise self.refuse(f"{field} is {found}, which Sayso cannot run in this format")

    def temperature(self, field: str, default: float | None = None) -> float:
        if not is_number(value := self.get(field, default)) or value <= 0:
            raise self.refuse(f"{field} should be a positive, finite number")
        return float(value)

    def temperatures(self, field: str, default: float = 1.0) -> dict[str, float]:
        """Returns a temperature for each question type."""
        if not isinstance(value := self.get(field), dict) or not value.keys() <= set(KINDS):
            raise self.refuse(f"{field} should map noul, choice and score to temperatures")
        return {kind: self.temperature(f"{field}.{kind}", default) for kind in KINDS}

    def count(self, field: str) -> int | None:
        if (value := self.get(field)) is not None and (type(value) is not int or value < 2):
            raise self.refuse(f"{field} should be a whole number from 2")
        return value

    def check_labels(self, field: str, words: Sequence[str], ids: Sequence[int], tokenizer: PromptTokenizer) -> None:
        for word, label, actual in zip(words, ids, tokenizer.labels(words), strict=True):
            if actual != label:
                found = "no single token" if actual is None else f"token {actual}"
                raise self.refuse(f"{field} has {label} for the code {word!r}, which is {found} in the tokenizer")
