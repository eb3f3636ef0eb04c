"""The steps that the families share when they read a checkpoint."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sayso.core.decision import KINDS
from sayso.errors import CheckpointError, SettingsError, one_line
from sayso.operation.settings import ModelSettings, is_bucket
from sayso.runtime.checkpoint import adapter, processor
from sayso.runtime.checkpoint.backbone import Backbone, read_backbone
from sayso.runtime.checkpoint.processor import Processor
from sayso.runtime.checkpoint.source import Source, resolve
from sayso.runtime.formats import table
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer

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


def open_base(source: Source, config: "Config", field: str, revision_field: str, settings: ModelSettings) -> Source:
    """Returns the base model that a config names, unless the setting names another place."""
    name, revision = config.get(field), config.get(revision_field)
    if named := named_base(settings):
        return named
    if not isinstance(name, str) or not name or not isinstance(revision, str | None):
        raise config.refuse(f"{field} should name the base model. Or else, set base_model")
    # Only a local checkpoint may name a folder as its base, by a relative or an absolute path.
    if source.revision is None and (source.folder / name).is_dir():
        return resolve(str(source.folder / name))
    try:
        return resolve(name, revision)
    except CheckpointError as error:
        raise config.refuse(f"{field}: {error} To take the base model from a folder, set base_model") from error


def open_peft_adapter(source: Source, settings: ModelSettings) -> tuple[Backbone, adapter.Adapter]:
    """Reads an adapter that lies at the top of its folder and names its own base, as PEFT saves one."""
    config = Config(source, adapter.CONFIG)
    config.require({"task_type": (None, "CAUSAL_LM")})
    base = open_base(source, config, "base_model_name_or_path", "revision", settings)
    # A folder may hold a whole model beside the adapter, and be its own base.
    if base != source and (family := table.family_of(base)) != table.CHAT:
        raise config.refuse(f"its base, {base.name}, is of the {family} family, and should be a plain chat model")
    backbone = read_backbone(base)
    return backbone, adapter.read_adapter(source, "", backbone)


def tokenizer_source(source: Source, backbone: Backbone) -> Source:
    """A fine-tune that was saved with a tokenizer and a chat template was trained with those."""
    if source == backbone.source or not (source.folder / "tokenizer_config.json").is_file():
        return backbone.source
    own = load_tokenizer(source)
    if len(own) > backbone.vocabulary and len(own) > len(load_tokenizer(backbone.source)):
        raise source.refuse(
            "tokenizer.json",
            f"has {len(own)} tokens, and the base model has embeddings for {backbone.vocabulary}. Merge the adapter "
            "into the model that it was trained on, and serve that",
        )
    return source if own.chat_template else backbone.source


def refuse_base(source: Source, settings: ModelSettings) -> None:
    if settings.base_model:
        raise SettingsError(f"Setting base_model is for adapters, and {source.name} is a whole model.")


def open_processor(
    backbone: Backbone, settings: ModelSettings, check: Callable[[Processor], None], trained: Mapping[str, Any] = {}
) -> Processor | None:
    """Returns the model's image processor, if it passes `check`. `trained` holds the arguments of its training."""
    source = backbone.source.inside(backbone.config_folder) if backbone.config_folder else backbone.source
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


def require_inline_marker(opened: Processor) -> None:
    if not opened.inline_marker:
        raise ValueError("this format's prompt has a marker only for Qwen's images.")


def read_tensors(source: Source, files: Sequence[Path]) -> dict[str, Any]:
    from safetensors.torch import load_file

    tensors: dict[str, Any] = {}
    for file in files:
        try:
            tensors |= load_file(file)
        except (OSError, SafetensorError) as error:
            raise source.refuse(file.name, f"cannot be read ({one_line(error)})") from None
    return tensors


def check_tensors(source: Source, file: str, tensors: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses a head unless it has exactly these tensors, and only finite numbers in them."""
    found = tensors if isinstance(tensors, Mapping) else {}
    if others := found.keys() - shapes.keys():
        raise source.refuse(file, f"holds {min(others)}, which this format does not have")
    for name, shape in shapes.items():
        if getattr(found.get(name), "shape", None) != shape:
            raise source.refuse(file, f"should hold {name} with the shape {shape}")
        if not found[name].isfinite().all():
            raise source.refuse(file, f"{name} holds numbers that are not finite")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf


class Config:
    """One of a checkpoint's JSON files. Its errors name the file and the field."""

    def __init__(self, source: Source, file: str, values: dict[str, Any] | None = None) -> None:
        """`values` is for a file that is not JSON, or that may be missing."""
        self.values = source.read_json(file) if values is None else values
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

    def folder(self, field: str) -> str:
        if not isinstance(value := self.get(field), str) or Path(value).is_absolute() or ".." in Path(value).parts:
            raise self.refuse(f"{field} should name a folder inside the checkpoint")
        return value

    def check_labels(self, field: str, words: Sequence[str], ids: Sequence[int], tokenizer: PromptTokenizer) -> None:
        for word, label, actual in zip(words, ids, tokenizer.labels(words), strict=True):
            if actual != label:
                found = "no single token" if actual is None else f"token {actual}"
                raise self.refuse(f"{field} has {label} for the code {word!r}, which is {found} in the tokenizer")
