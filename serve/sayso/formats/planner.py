"""A checkpoint that is ready to turn requests into prompts."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from sayso.calibration.file import Calibration
from sayso.calibration.scale import Scale
from sayso.checkpoint import Weights
from sayso.checkpoint.source import Source
from sayso.core import documents, images
from sayso.core.decision import KINDS, MAX_QUESTION_CHARACTERS, Kind, Provenance, Question, Request, as_text
from sayso.core.prompts import Cost, Prompt
from sayso.errors import TooLongError, UnsupportedRequestError
from sayso.formats.prompts import rotation
from sayso.formats.prompts.placeholders import Gallery, mark
from sayso.formats.prompts.tokenizer import PromptTokenizer, check_total

# Calibration files hold a hash of this request's prompts, so changing it would invalidate them all.
_SPECIMEN = Request(
    "A state.",
    (
        Question("", "noul", "Is it?", {"false": None, "true": None}),
        Question("", "noul", None, {"false": "Not so", "true": "So"}),
        Question("", "choice", "Which?", {"one": "The first", "other": None}),
        Question("", "score", "How much?", {"0": "Little", "1": "Much"}),
    ),
)


@dataclass(frozen=True, slots=True)
class Plan:
    """How one question is answered."""

    prompts: list[Prompt]
    scale: Scale


class Writer(Protocol):
    """A prompt format, as a dataclass."""

    @property
    def tokenizer(self) -> PromptTokenizer: ...

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        """Returns a plan for each question. With a `gallery`, the request's text holds its images' markers."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """What a family's `read` returns: the weights to load, and how to write prompts for them."""

    format: str
    source: Source
    release_date: str
    weights: Weights
    writer: Writer
    temperature: float | dict[str, float]
    max_options: int
    calibrated: bool = True
    untrained_types: tuple[Kind, ...] = ()
    refused_types: tuple[Kind, ...] = ()
    prompt_layout: str = "state-first"
    # `open_checkpoint` fills in these three.
    release_id: str | None = None
    rotations: int = 1
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        self.writer.tokenizer.context_limit = self.weights.context_limit

    @property
    def max_images(self) -> int:
        return self.weights.processor.max_images if self.weights.processor else 0

    def plans(self, request: Request) -> list[Plan]:
        """Returns a plan for each question, or raises if any question cannot be answered in full."""
        images.check_count(len(request.images), self.max_images)
        state = len(as_text(request.state))
        shifts = [rotation.shifts(question, self.rotations) for question in request.questions]
        characters = list(map(_characters, request.questions))
        _check_characters(request.questions, characters, shifts)
        for question, own in zip(request.questions, characters, strict=True):
            self._check_supported(question)
            # This check comes before tokenizing, so that megabytes of text are refused at once.
            self._check_fits(question, self.writer.tokenizer.fewest_tokens(state + own), "at least ")
        plans = self._write(request, shifts)
        for question, plan in zip(request.questions, plans, strict=True):
            self._check_fits(question, max(map(len, plan.prompts)), with_images=bool(request.images))
        check_total(Cost.of([prompt for plan in plans for prompt in plan.prompts], self.weights.causal).tokens())
        if self.calibration:
            pairs = zip(request.questions, plans, strict=True)
            plans = [Plan(plan.prompts, self.calibration.scale(question, plan.scale)) for question, plan in pairs]
        return plans

    def prepared_for(self, request: Request) -> Self:
        """Returns a copy that has tokenized this request's questions, for use with many states."""
        with self.writer.tokenizer.remembering() as tokenizer:
            writer = dataclasses.replace(self.writer, tokenizer=tokenizer)  # type: ignore[type-var]
            prepared = dataclasses.replace(self, writer=writer)
            prepared.plans(request)
        return prepared

    def _write(self, request: Request, shifts: list[list[int]]) -> list[Plan]:
        if self.rotations > 1:
            turns = (rotation.rotated(q, by) for q, each in zip(request.questions, shifts, strict=True) for by in each)
            request = dataclasses.replace(request, questions=tuple(turns))
        plans = self.writer.write(*(mark(request, self._check_pictures) if request.images else (request, None)))
        if self.rotations == 1:
            return plans
        written = iter(plans)
        groups = [[(next(written), shift) for shift in each] for each in shifts]
        return [
            Plan([rotation.in_wire_order(plan.prompts[0], shift) for plan, shift in group], group[0][0].scale)
            for group in groups
        ]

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
        """Runs before the processor, which can take seconds and a gigabyte for each picture."""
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
            model_id=self.source.id,
            tokenizer_revision=self.writer.tokenizer.revision,
            prompt_sha256=self._prompt_digest(),
            format=self.format,
            engine=engine,
            temperature=self.temperature,
            calibrated=self.calibrated or bool(self.calibration),
            calibration_sha256=self.calibration.sha256 if self.calibration else None,
            rotations=self.rotations,
            prompt_layout=self.prompt_layout,
            context_limit_tokens=self.weights.context_limit,
            max_options=self.max_options,
            max_images=self.max_images,
            supported_types=tuple(kind for kind in KINDS if kind not in self.refused_types),
            untrained_types=self.untrained_types,
            shares_prefixes=self.weights.causal and self.prompt_layout == "state-first",
            input_mode="text+image" if self.max_images else "text",
        )

    def _prompt_digest(self) -> str:
        """Returns a hash that changes with the template, tokenizer, wording or the checkpoint's own calibration."""
        described = []
        for plan in self.writer.write(_SPECIMEN, None):
            prompts = [(prompt.tokens, prompt.labels) for prompt in plan.prompts]
            described.append([prompts, plan.scale.temperature, plan.scale.bias, plan.scale.isolated])
        return documents.digest(described)


def _check_characters(questions: Sequence[Question], characters: list[int], shifts: list[list[int]]) -> None:
    prompts = (len(q.options) if q.kind == "score" else len(each) for q, each in zip(questions, shifts, strict=True))
    total = sum(count * each for count, each in zip(prompts, characters, strict=True))
    if total > MAX_QUESTION_CHARACTERS:
        raise TooLongError(
            f"The questions have {total} characters in all, and the limit is {MAX_QUESTION_CHARACTERS}, far over the "
            "model's maximum context length. Ask fewer or shorter ones."
        )


def _characters(question: Question) -> int:
    """Returns a lower bound on a question's characters in one prompt. Each level of a score may get its own."""
    options = [len(name) + len(as_text(description or "")) for name, description in question.options.items()]
    return len(as_text(question.instructions or "")) + (max(options) if question.kind == "score" else sum(options))
