"""A checkpoint that is ready to turn requests into prompts."""

from dataclasses import dataclass
from typing import Any, Protocol

from sayso import images
from sayso.calibration import Scale
from sayso.checkpoint import Weights
from sayso.checkpoint.source import Source
from sayso.decision import KINDS, Kind, Provenance, Question, Request, as_text
from sayso.engines.protocol import Prompt
from sayso.errors import TooLongError, UnsupportedRequestError
from sayso.formats.placeholders import Gallery, mark
from sayso.formats.tokenizer import PromptTokenizer


@dataclass(frozen=True, slots=True)
class Plan:
    """How one question is answered."""

    prompts: list[Prompt]
    scale: Scale


class Writer(Protocol):
    """A prompt format."""

    @property
    def tokenizer(self) -> PromptTokenizer: ...

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        """With a `gallery`, the request's text holds its markers."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    format: str
    source: Source
    release_id: str | None
    release_date: str
    weights: Weights
    writer: Writer
    temperature: float | dict[str, float]
    max_options: int
    calibrated: bool = True
    untrained_types: tuple[Kind, ...] = ()
    refused_types: tuple[Kind, ...] = ()

    @property
    def max_images(self) -> int:
        return self.weights.processor.max_images if self.weights.processor else 0

    def plans(self, request: Request) -> list[Plan]:
        """One for each question, or an error if any of them cannot be answered whole."""
        images.check_count(len(request.images), self.max_images)
        state = len(as_text(request.state))
        for question in request.questions:
            self._check_supported(question)
            # Before tokenizing, so that megabytes of text are refused at once.
            self._check_fits(question, self.writer.tokenizer.fewest_tokens(state + _characters(question)), "at least ")
        plans = self.writer.write(*(mark(request, self._check_pictures) if request.images else (request, None)))
        for question, plan in zip(request.questions, plans, strict=True):
            self._check_fits(question, max(map(len, plan.prompts)), with_images=bool(request.images))
        return plans

    def prompts(self, request: Request) -> list[Prompt]:
        return [prompt for plan in self.plans(request) for prompt in plan.prompts]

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

    def _check_pictures(self, pictures: list[Any]) -> None:
        """Before the processor, which can take seconds and a gigabyte for each."""
        assert self.weights.processor
        if (tokens := self.weights.processor.fewest_tokens(pictures)) >= (limit := self.weights.context_limit):
            raise TooLongError(
                f"The images need {tokens} tokens, but this model's maximum context length is {limit}. "
                "Send fewer or smaller ones."
            )

    def _check_fits(self, question: Question, length: int, qualifier: str = "", *, with_images: bool = False) -> None:
        # The answer's own token needs a position too.
        if length + 1 > (limit := self.weights.context_limit):
            raise TooLongError(
                f"The state with question {question.name!r} needs {qualifier}{length + 1} tokens, but this "
                f"model's maximum context length is {limit}. Shorten the state or the question"
                + (", or send fewer or smaller images." if with_images else ".")
            )

    def provenance(self, engine: str) -> Provenance:
        base = self.weights.backbone.source
        has_base = base != self.source
        return Provenance(
            model=self.source.name,
            revision=self.source.revision,
            release_id=self.release_id,
            release_date=self.release_date,
            base_model=base.name if has_base else None,
            base_revision=base.revision if has_base else None,
            format=self.format,
            engine=engine,
            temperature=self.temperature,
            calibrated=self.calibrated,
            context_limit_tokens=self.weights.context_limit,
            max_options=self.max_options,
            max_images=self.max_images,
            supported_types=tuple(kind for kind in KINDS if kind not in self.refused_types),
            untrained_types=self.untrained_types,
            shares_prefixes=self.weights.causal,
            input_mode="text+image" if self.max_images else "text",
        )


def _characters(question: Question) -> int:
    """No more than one of its prompts holds. A format may give each of a score's levels a prompt of its own."""
    options = [len(name) + len(as_text(description or "")) for name, description in question.options.items()]
    return len(as_text(question.instructions or "")) + (max(options) if question.kind == "score" else sum(options))
