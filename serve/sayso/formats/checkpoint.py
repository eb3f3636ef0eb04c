"""A checkpoint that is ready to turn requests into prompts."""

from collections.abc import Callable
from dataclasses import dataclass

from sayso.checkpoint import Weights
from sayso.checkpoint.backbone import Backbone
from sayso.checkpoint.source import Source
from sayso.decision import KINDS, Kind, Provenance, Question, Request, as_text
from sayso.engines.protocol import Prompt
from sayso.errors import SettingsError, TooLongError, UnsupportedRequestError
from sayso.formats.tokenizer import ChatTokenizer
from sayso.settings import ModelSettings

DEFAULT_CONTEXT_LIMIT = 32_768


@dataclass(frozen=True, slots=True)
class Wording:
    """One question as the model reads it."""

    text: str
    labels: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    format: str
    source: Source
    release_id: str | None
    release_date: str
    weights: Weights
    tokenizer: ChatTokenizer
    word: Callable[[Question], Wording]
    temperature: float
    calibrated: bool
    max_options: int
    untrained_types: tuple[Kind, ...]
    refused_types: tuple[Kind, ...] = ()

    def prompts(self, request: Request) -> list[Prompt]:
        """One prompt for each question, or an error if any of them cannot be answered whole."""
        for question in request.questions:
            self._check_supported(question)
        state = as_text(request.state)
        wordings = [self.word(question) for question in request.questions]
        for question, wording in zip(request.questions, wordings, strict=True):
            # Before tokenizing, so that megabytes of text are refused at once.
            self._check_fits(question, self.tokenizer.fewest_tokens(len(state) + len(wording.text)), "at least ")
        parts = self.tokenizer.encode(state, [w.text for w in wordings], is_json=not isinstance(request.state, str))
        prompts = [Prompt(prefix, suffix, w.labels) for (prefix, suffix), w in zip(parts, wordings, strict=True)]
        for question, prompt in zip(request.questions, prompts, strict=True):
            self._check_fits(question, len(prompt))
        return prompts

    def _check_supported(self, question: Question) -> None:
        if question.kind in self.refused_types:
            raise UnsupportedRequestError(
                f"Question {question.name!r} is a {question.kind}, which this model was not trained on, "
                "and allow_untrained_types is off."
            )
        if len(question.options) > self.max_options:
            raise UnsupportedRequestError(
                f"Question {question.name!r} has {len(question.options)} options, and this model takes "
                f"at most {self.max_options} options per choice."
            )

    def _check_fits(self, question: Question, length: int, qualifier: str = "") -> None:
        # The answer's own token needs a position too.
        if length + 1 > (limit := self.weights.context_limit):
            raise TooLongError(
                f"The state with question {question.name!r} needs {qualifier}{length + 1} tokens, but this "
                f"model's maximum context length is {limit}. Shorten the state or the question."
            )

    def provenance(self, engine: str) -> Provenance:
        base = self.weights.backbone.source if self.weights.adapter else None
        return Provenance(
            model=self.source.name,
            revision=self.source.revision,
            release_id=self.release_id,
            release_date=self.release_date,
            base_model=base.name if base else None,
            base_revision=base.revision if base else None,
            format=self.format,
            engine=engine,
            temperature=self.temperature,
            calibrated=self.calibrated,
            context_limit_tokens=self.weights.context_limit,
            max_options=self.max_options,
            supported_types=tuple(kind for kind in KINDS if kind not in self.refused_types),
            untrained_types=self.untrained_types,
        )


def context_limit(backbone: Backbone, settings: ModelSettings, trained_limit: int | None = None) -> int:
    most = min(filter(None, (backbone.context_limit, trained_limit)), default=None)
    if settings.context_limit and most and settings.context_limit > most:
        raise SettingsError(f"Setting context_limit is {settings.context_limit}, but this model takes at most {most}.")
    return settings.context_limit or min(filter(None, (most, backbone.short_context, DEFAULT_CONTEXT_LIMIT)))
