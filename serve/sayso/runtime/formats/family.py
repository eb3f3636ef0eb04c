"""What every family says of a checkpoint, and the steps that the families share when they read one."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sayso.core.decision import KINDS, MAX_OPTIONS, Content, Kind, Question, Request, as_text
from sayso.core.saved import SavedQuestion
from sayso.errors import CheckpointError, SettingsError, one_line
from sayso.operation.settings import ModelSettings, is_bucket
from sayso.runtime.calibration.fits import ServedFits
from sayso.runtime.checkpoint import Weights, adapter, processor
from sayso.runtime.checkpoint.backbone import Backbone, read_backbone
from sayso.runtime.checkpoint.processor import Processor
from sayso.runtime.checkpoint.source import Source, resolve
from sayso.runtime.formats import table
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.release import Config

DEFAULT_CONTEXT_LIMIT = 32_768


class Family(ABC):
    """One checkpoint, read in its family's way. `read` sets the tokenizer, the weights, and whatever else differs."""

    format: str
    tokenizer: PromptTokenizer
    weights: Weights
    temperature: float | dict[str, float] = 1.0
    # This limits a question that has no learned fit. A model with 0 answers no such question.
    max_options = MAX_OPTIONS
    calibrated = True
    untrained_types: tuple[Kind, ...] = ()
    # What it answers without a learned fit, and the same in words, for a refusal.
    supported_types: tuple[Kind, ...] = KINDS
    scope = ""
    # Once it serves learned fits, it answers no question without a fit, so that a rewording cannot go unnoticed.
    yields_to_fits = False
    prompt_layout = "state-first"
    # An answer depends on the request's other questions, or on the questions' names.
    answers_jointly = False
    # A question's objects and arrays are written as prose, and not as JSON.
    writes_prose = False
    # Its prompts hold no question, so reading a state takes less time than scheduling it.
    reads_state_alone = False

    def __init__(self, source: Source, settings: ModelSettings) -> None:
        self.source, self.settings, self._has_base = source, settings, False
        self.read()
        self.release_date = min(source.date(file.name) for file in source.folder.glob("*.json"))
        self.tokenizer.context_limit = self.weights.context_limit
        if settings.base_model and not self._has_base:
            raise SettingsError(f"Setting base_model is for adapters, and {source.name} is a whole model.")

    @abstractmethod
    def read(self) -> None:
        """Checks the checkpoint's small files. It loads no weights."""

    @abstractmethod
    def write(self, request: Request, gallery: Gallery | None) -> Iterable[Plan]:
        """Gives a plan for each question. With a `gallery`, the request's text holds its images' markers."""

    def supports(self, question: Question) -> bool:
        return question.kind in self.supported_types

    def worded(self, question: Question, fits: ServedFits | None) -> Question:
        """Returns the question to match with the fits. Only a family that has a question of its own changes it."""
        return question

    def saved_questions(self, fits: ServedFits | None, model: str) -> list[SavedQuestion]:
        return fits.saved_questions(model) if fits else []

    def context_limit(self, backbone: Backbone, trained_limit: int | None = None) -> int:
        wanted = self.settings.context_limit
        most = min(filter(None, (backbone.context_limit, trained_limit)), default=None)
        if wanted and most and wanted > most:
            raise SettingsError(f"Setting context_limit is {wanted}, but this model takes at most {most}.")
        return wanted or min(filter(None, (most, backbone.short_context, DEFAULT_CONTEXT_LIMIT)))

    def named_base(self) -> Source | None:
        self._has_base = True
        if (name := self.settings.base_model) and not (is_bucket(name) or Path(name).expanduser().is_dir()):
            raise SettingsError(f"Setting base_model should be a folder or an s3:// URL, not {name}.")
        return resolve(name) if name else None

    def open_base(self, config: Config, field: str, revision_field: str = "revision") -> Source:
        """Returns the base model that a config names, unless the setting names another place."""
        name, revision = config.get(field), config.get(revision_field)
        if named := self.named_base():
            return named
        if not isinstance(name, str) or not name or not isinstance(revision, str | None):
            raise config.refuse(f"{field} should name the base model. Or else, set base_model")
        # Only a local checkpoint may name a folder as its base, by a relative or an absolute path.
        if self.source.revision is None and (self.source.folder / name).is_dir():
            return resolve(str(self.source.folder / name))
        try:
            return resolve(name, revision)
        except CheckpointError as error:
            raise config.refuse(f"{field}: {error} To take the base model from a folder, set base_model") from error

    def open_language_model(self) -> tuple[Backbone, adapter.Adapter | None, Source]:
        """Reads a whole model, or an adapter that lies at the top of its folder and names its base, as PEFT saves one.

        It also returns the folder of the tokenizer. A fine-tune that has one with a chat template was trained with it.
        """
        source = self.source
        if not source.has(adapter.CONFIG):
            return read_backbone(source), None, source
        config = Config(source, adapter.CONFIG)
        config.require({"task_type": (None, "CAUSAL_LM")})
        base = self.open_base(config, "base_model_name_or_path")
        # A folder may hold a whole model beside the adapter, and be its own base.
        if base != source and (family := table.family_of(base)) != table.CHAT:
            name = family.partition(":")[2].lower()
            raise config.refuse(f"its base, {base.name}, is of the {name} family, and should be a plain chat model")
        backbone = read_backbone(base)
        lora = adapter.read_adapter(source, "", backbone)
        if not source.has("tokenizer_config.json"):
            return backbone, lora, base
        own = load_tokenizer(source)
        if len(own) > backbone.vocabulary and len(own) > len(load_tokenizer(base)):
            raise source.refuse(
                "tokenizer.json",
                f"has {len(own)} tokens, and the base model has embeddings for {backbone.vocabulary}. Merge the "
                "adapter into the model that it was trained on, and serve that",
            )
        return backbone, lora, source if own.chat_template else base

    def open_processor(
        self, backbone: Backbone, check: Callable[[Processor], None] | None = None, trained: Mapping[str, Any] = {}
    ) -> Processor | None:
        """Returns the model's image processor, if it passes `check`. `trained` holds the arguments of its training."""
        source = backbone.source.inside(backbone.config_folder) if backbone.config_folder else backbone.source
        settings, has_files = self.settings, any((source.folder / name).is_file() for name in processor.FILES)
        if settings.engine == "vllm-http" or not (settings.max_images and backbone.vision_parameters and has_files):
            if settings.image_args:
                raise SettingsError(f"Setting image_args has no use, since {source.name} is served without images.")
            return None
        if trained and settings.image_args:
            raise SettingsError(
                f"Setting image_args is not for {source.name}, which was trained on images of one size."
            )
        try:
            opened = Processor(source, {**trained, **settings.image_args}, settings.max_images)
            if check:
                check(opened)
            elif not opened.inline_marker:
                raise ValueError("this format's prompt has a marker only for Qwen's images.")
        except Exception as error:
            if settings.image_args:
                raise SettingsError(f"Setting image_args: the model's processor fails: {one_line(error)}") from error
            logging.getLogger("sayso").warning("%s is served without images: %s", source.name, one_line(error))
            return None
        return opened


def text_of(content: Content | None) -> str:
    return "" if content is None else as_text(content)


def described(name: str, description: Content | None) -> str:
    """Returns an option as most families write it."""
    return f"{name}: {text}" if (text := text_of(description)) else name
