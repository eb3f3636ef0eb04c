"""A checkpoint that is ready to turn requests into prompts."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from sayso.core import documents, images
from sayso.core.answers import NO_FIT, check_echoed
from sayso.core.decision import (
    KINDS,
    MAX_OPTIONS,
    MAX_QUESTION_CHARACTERS,
    Kind,
    Provenance,
    Question,
    Request,
    Verdict,
    as_text,
)
from sayso.core.questions import option_limit
from sayso.errors import (
    NO_LEARNED_FIT,
    InvalidRequestError,
    Problem,
    RequestError,
    TooLongError,
    UnsupportedRequestError,
)
from sayso.runtime.calibration.file import with_prose
from sayso.runtime.calibration.fits import Match, ServedFits, lacking_fit, unknown_name
from sayso.runtime.calibration.scale import Scale, log_softmax
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.engines.base import Output
from sayso.runtime.formats.prompts import rotation
from sayso.runtime.formats.prompts.placeholders import Gallery, mark
from sayso.runtime.formats.prompts.tokenizer import QUICK_CHARACTERS, OverTotalError, PromptTokenizer, check_total
from sayso.runtime.prompts import Cost, Prompt

# Calibration files hold a hash of this request's prompts, so changing it would invalidate them all.
SPECIMEN = Request(
    "A state.",
    (
        Question("", "noul", "Is it?", {"false": None, "true": None}),
        Question("", "noul", None, {"false": "Not so", "true": "So"}),
        Question("", "choice", "Which?", {"one": "The first", "other": None}),
        Question("", "score", "How much?", {"0": "Little", "1": "Much"}),
    ),
)
# A language model's features are the logprobs of its first labels, after this question and this start of an answer.
# Learned fits are right only for these three values.
FEATURE_QUESTION = Question("features", "noul", "What is it about?", {"false": None, "true": None})
_FEATURE_ANSWER = 'In one word: "'
_FEATURE_LABELS = 256
# The tokens of a request that is too large to write are estimated from this many of its questions.
_SAMPLED_QUESTIONS = 8
NO_FEATURES = "The llama-server engine may leave labels out, so it cannot give the features that a learned fit reads."


@dataclass(frozen=True, slots=True)
class Plan:
    """How one question is answered."""

    prompts: list[Prompt]
    scale: Scale
    match: Match | None = None
    # For a model with a head of its own: where each option's score is, among the scores of all the prompts in a row.
    columns: tuple[int, ...] = ()

    def readings(self, outputs: Sequence[Output]) -> list[Sequence[float]]:
        """Turns the outputs of this plan's prompts into what its scale reads."""
        if self.match and self.match.fit.head:
            return [self.match.logits(outputs[0].features)]
        if self.columns:
            places = (divmod(column, len(outputs[0].values)) for column in self.columns)
            return [log_softmax([outputs[prompt].values[at] for prompt, at in places])]
        return [output.logprobs for output in outputs]

    def answer(self, outputs: Sequence[Output]) -> tuple[list[float], Verdict]:
        """Returns the probabilities, and what the question's fit makes of them."""
        probabilities = self.scale.apply(self.readings(outputs))
        if not self.match:
            return probabilities, NO_FIT
        return probabilities, self.match.verdict(probabilities, outputs[0].features if self.match.fit.gate else ())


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
    # This limits a question that has no learned fit. A model with 0 answers no such question.
    max_options: int
    calibrated: bool = True
    untrained_types: tuple[Kind, ...] = ()
    refused_types: tuple[Kind, ...] = ()
    prompt_layout: str = "state-first"
    # An answer depends on the request's other questions, or on the questions' names.
    answers_jointly: bool = False
    # A question's objects and arrays are written as prose, and not as JSON.
    writes_prose: bool = False
    # `open_checkpoint` fills in these four.
    release_id: str | None = None
    rotations: int = 1
    has_features: bool = True
    calibration: ServedFits | None = None

    def __post_init__(self) -> None:
        self.writer.tokenizer.context_limit = self.weights.context_limit

    @property
    def max_images(self) -> int:
        return self.weights.processor.max_images if self.weights.processor else 0

    @property
    def feature_count(self) -> int:
        return len(self._feature_labels) or self.weights.backbone.hidden_size

    @property
    def _feature_labels(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.weights.labels))[:_FEATURE_LABELS]

    def plans(self, request: Request) -> list[Plan]:
        """Returns a plan for each question, or raises if any question cannot be answered in full.

        The plans of learned questions share one prompt. A request for features gets one plan, with that prompt.
        """
        if request.operation == "features":
            return self._unfitted_plans(request, request.questions, with_features=True)
        if not self.calibration or request.operation == "warm":
            return self._unfitted_plans(request, request.questions)
        fits, questions = self.calibration, request.questions
        matches = fits.match_jointly(questions) if self.answers_jointly else list(map(fits.match, questions))
        if saved := [match.question for match in matches if match and match.question.saved]:
            check_echoed(max(1, request.batch_size) * sum(question.echoed for question in saved))
        pairs = zip(request.questions, matches, strict=True)
        asked = (match.question if match else question for question, match in pairs if not _is_learned(match))
        plans = self._unfitted_plans(request, tuple(asked), with_features=any(map(_is_learned, matches)))
        in_order = iter(plans)
        return [_fitted(plans[-1] if _is_learned(match) else next(in_order), match) for match in matches]

    def _unfitted_plans(
        self, request: Request, questions: tuple[Question, ...], *, with_features: bool = False
    ) -> list[Plan]:
        """Asks `questions` in place of the request's. With `with_features`, one more plan follows theirs."""
        for question in questions:
            self._check_supported(question)
        if with_features and self.answers_jointly and questions:
            # The features must not depend on the questions, nor the answers on the features' question.
            return self._unfitted_plans(request, questions) + self._unfitted_plans(request, (), with_features=True)
        if with_features or questions is not request.questions:
            request = request.changed(questions=(*questions, FEATURE_QUESTION) if with_features else questions)
        images.check_count(len(request.images), self.max_images)
        state, tokenizer = as_text(request.state), self.writer.tokenizer
        shifts = [rotation.shifts(question, self.rotations) for question in request.questions]
        characters = list(map(_characters, request.questions))
        _check_characters(request.questions, characters, shifts)
        for question, (asked, options) in zip(request.questions, characters, strict=True):
            # Some formats give each option a prompt of its own.
            length = len(state) + asked + max(options)
            # This check comes before tokenizing, so that megabytes of text are refused at once.
            if length > QUICK_CHARACTERS and (fewest := tokenizer.fewest_tokens(length)) > self.weights.context_limit:
                self._check_fits(question, max(fewest, self._estimate_prompt(state, question)), "about ")
        try:
            plans = self._write(request, shifts)
            if with_features:
                plans[-1] = Plan([self._feature_prompt(plans[-1].prompts[0])], Scale(1.0))
            for question, plan in zip(request.questions, plans, strict=True):
                self._check_fits(question, max(map(len, plan.prompts)), with_images=bool(request.images))
            check_total(Cost.of(distinct_prompts(plans), self.weights.shares_prefixes).tokens())
        except OverTotalError as error:
            total = max(error.counted, self._estimate_total(request))
            if self.answers_jointly:
                self._check_fits(request.questions[0], total, "about ")
            raise TooLongError(
                f"The request needs about {total} tokens in all, and the limit is {error.limit}. "
                "Send fewer questions or options."
            ) from None
        return plans

    def _estimate_prompt(self, state: str, question: Question) -> int:
        instructions, options = _texts(question)
        return sum(map(self.writer.tokenizer.estimate_tokens, (state, instructions, max(options, key=len))))

    def _estimate_total(self, request: Request) -> int:
        """Writes a few questions, from the short ones to the long ones, and scales their tokens up to all of them.

        It raises if one of their prompts does not fit, since that is the first thing to mend.
        """
        ranked = sorted(request.questions, key=lambda question: len(as_text(question.written())))
        count = min(len(ranked), _SAMPLED_QUESTIONS)
        shares_state = self.answers_jointly or (self.weights.shares_prefixes and self.prompt_layout == "state-first")
        shared = own = 0
        for question in (ranked[(2 * at + 1) * len(ranked) // (2 * count)] for at in range(count)):
            alone = dataclasses.replace(request, questions=(question,))
            try:
                [plan] = self._write(alone, [rotation.shifts(question, self.rotations)])
            except OverTotalError as error:
                self._check_fits(question, self._estimate_prompt(as_text(request.state), question), "about ")
                own += error.counted
                continue
            if not self.answers_jointly:
                self._check_fits(question, max(map(len, plan.prompts)), with_images=bool(request.images))
            cost = Cost.of(plan.prompts, shares_state)
            shared, own = cost.tokens() - cost.own_tokens, own + cost.own_tokens
        return shared + own * len(ranked) // count

    def _feature_prompt(self, asked: Prompt) -> Prompt:
        if not self.has_features:
            raise UnsupportedRequestError(NO_FEATURES)
        if not self.weights.labels:
            return Prompt(asked.prefix, asked.suffix)
        [answer] = self.writer.tokenizer.encode_user_text([_FEATURE_ANSWER])
        return Prompt(asked.prefix, asked.suffix + answer, self._feature_labels)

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
        return distinct_prompts(self.plans(request))

    def _check_supported(self, question: Question) -> None:
        if not question.options:
            raise unknown_name(question, ())
        if (count := len(question.options)) > MAX_OPTIONS:
            place: list[str | int] = ["questions", question.name, "choice", "criteria"]
            raise lacking_fit(InvalidRequestError([Problem(loc=place, msg=option_limit(count), type="too_long")]))
        if not self.max_options:
            raise _unfitted(
                f"Question {question.name!r} {NO_LEARNED_FIT} Make "
                "one from labelled rows with sayso learn, and serve it with --calibration. If there is one, sayso ask "
                "--diff shows how this question differs from it."
            )
        if question.kind in self.refused_types:
            raise _unfitted(
                f"Question {question.name!r} is a {question.kind}, which this model was not trained on, "
                "and allow_untrained_types is off."
            )
        if count > self.max_options:
            raise _unfitted(
                f"Question {question.name!r} has {count} options, and this model takes "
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
        # A language model's answer needs a position too.
        if (needed := length + 1 if self.weights.labels else length) > (limit := self.weights.context_limit):
            is_asked = question is not FEATURE_QUESTION
            asked = "the request's questions" if self.answers_jointly else f"question {question.name!r}"
            what = f"The state with {asked}" if is_asked else "The state"
            raise TooLongError(
                f"{what} needs {qualifier}{needed} tokens, but this model's maximum context length is {limit}. "
                + ("Shorten the state or the question" if is_asked else "Shorten it")
                + (", or send fewer or smaller images." if with_images else ".")
            )

    def provenance(self, engine: str) -> Provenance:
        base, fits = self.weights.backbone.source, self.calibration
        has_base = base != self.source
        return Provenance(
            model=self.source.name,
            revision=self.source.revision,
            release_id=self.release_id,
            release_date=self.release_date,
            base_model=base.name if has_base else None,
            base_revision=base.revision if has_base else None,
            model_id=self.source.id,
            weights_sha256=self.weights.sha256,
            tokenizer_revision=self.writer.tokenizer.revision,
            prompt_sha256=self._prompt_digest(),
            format=self.format,
            engine=engine,
            temperature=self.temperature,
            calibrated=self.calibrated or bool(fits),
            calibration_sha256=fits.file.sha256 if fits else None,
            calibration_file_sha256=fits.file_sha256 if fits else None,
            fits=tuple(fit.summary() for fit in fits.file.fits) if fits else (),
            rotations=self.rotations,
            prompt_layout=self.prompt_layout,
            context_limit_tokens=self.weights.context_limit,
            max_options=self.max_options,
            max_images=self.max_images,
            supported_types=tuple(kind for kind in KINDS if kind not in self.refused_types),
            untrained_types=self.untrained_types,
            shares_prefixes=self.weights.shares_prefixes and self.prompt_layout == "state-first",
            answers_jointly=self.answers_jointly,
            input_mode="text+image" if self.max_images else "text",
        )

    def _prompt_digest(self) -> str:
        """Returns a hash that changes with the template, tokenizer, wording or the checkpoint's own calibration."""
        described: list[object] = [self.weights.encoder.reading] if self.weights.encoder else []
        for plan in self.writer.write(SPECIMEN, None):
            prompts = [(prompt.tokens, prompt.labels) for prompt in plan.prompts]
            described.append([prompts, plan.scale.temperature, plan.scale.bias, plan.scale.isolated])
            described += [[plan.columns, plan.prompts[0].marks]] if plan.columns else []
        return with_prose(documents.digest(described)) if self.writes_prose else documents.digest(described)


def distinct_prompts(plans: Sequence[Plan]) -> list[Prompt]:
    return list(dict.fromkeys(prompt for plan in plans for prompt in plan.prompts))


def _unfitted(message: str) -> RequestError:
    """Returns the refusal of a question that the model would answer if it had a learned fit for it."""
    return lacking_fit(UnsupportedRequestError(message))


def _is_learned(match: Match | None) -> bool:
    return bool(match and match.fit.head)


def _fitted(plan: Plan, match: Match | None) -> Plan:
    """The plan was written in the fitted order of the options, and is read in the request's."""
    if not match:
        return plan
    scale = plan.scale.then(match.fit.temperature, match.fit.biases)
    if match.fit.head or not match.order:
        return Plan(plan.prompts, scale, match, plan.columns)
    # Only prompts with labels are copied, because one without may be shared with the request's other questions.
    prompts = [dataclasses.replace(p, labels=match.in_wire_order(p.labels)) if p.labels else p for p in plan.prompts]
    scale = dataclasses.replace(scale, bias=match.in_wire_order(scale.bias))
    return Plan(prompts, scale, match, match.in_wire_order(plan.columns))


def _check_characters(
    questions: Sequence[Question], characters: list[tuple[int, list[int]]], shifts: list[list[int]]
) -> None:
    total = sum(
        # Each level of a score may get its own prompt.
        len(options) * (asked + max(options)) if question.kind == "score" else len(turns) * (asked + sum(options))
        for question, (asked, options), turns in zip(questions, characters, shifts, strict=True)
    )
    if total > MAX_QUESTION_CHARACTERS:
        raise TooLongError(
            f"The questions have {total} characters in all, and the limit is {MAX_QUESTION_CHARACTERS}, far over the "
            "model's maximum context length. Ask fewer or shorter ones."
        )


def _characters(question: Question) -> tuple[int, list[int]]:
    """Returns the length of a question's instructions, and of each of its options."""
    instructions, options = _texts(question)
    return len(instructions), list(map(len, options))


def _texts(question: Question) -> tuple[str, list[str]]:
    options = [name + as_text(description or "") for name, description in question.options.items()]
    return as_text(question.instructions or ""), options
