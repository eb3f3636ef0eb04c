"""A checkpoint that is ready to turn requests into prompts."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from sayso.core import documents, images
from sayso.core.answers import check_echoed
from sayso.core.decision import (
    MAX_OPTIONS,
    MAX_QUESTION_CHARACTERS,
    Provenance,
    Question,
    Request,
    as_text,
)
from sayso.core.questions import option_limit
from sayso.core.saved import SavedQuestion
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
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.source import TUNING_FILE, Source
from sayso.runtime.formats import sets
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.plan import EACH_ALONE, FEATURE_ANSWER, FEATURE_LABELS, FEATURE_QUESTION, SPECIMEN, Plan
from sayso.runtime.formats.prompts import rotation
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import QUICK_CHARACTERS, OverTotalError, check_total
from sayso.runtime.prompts import Cost, Prompt

# The tokens of a request that is too large to write are estimated from this many of its questions.
_SAMPLED_QUESTIONS = 8
NO_FEATURES = "The llama-server engine may leave labels out, so it cannot give the features that a learned fit reads."


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A family's checkpoint, with the fits that it serves."""

    family: Family
    # These are the family's, with their hash once that is known.
    weights: Weights
    release_id: str | None
    calibration: ServedFits | None = None

    @property
    def source(self) -> Source:
        return self.family.source

    @property
    def max_options(self) -> int:
        return 0 if self._needs_fits else self.family.max_options

    @property
    def _needs_fits(self) -> bool:
        return self.family.yields_to_fits and bool(self.calibration and self.calibration.feature_counts)

    @property
    def has_features(self) -> bool:
        return self.family.settings.engine != "llama-server"

    @property
    def _shares_states(self) -> bool:
        return self.weights.shares_prefixes and self.family.prompt_layout == "state-first"

    @property
    def max_images(self) -> int:
        return self.weights.processor.max_images if self.weights.processor else 0

    @property
    def feature_count(self) -> int:
        return len(self._feature_labels) or self.weights.backbone.hidden_size

    @property
    def _feature_labels(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.weights.labels))[:FEATURE_LABELS]

    def plans(self, request: Request) -> list[Plan]:
        """Returns a plan for each question, or raises if any question cannot be answered in full.

        The plans of learned questions share one prompt. A request for features gets one plan, with that prompt.
        """
        if request.operation == "features":
            return self._unfitted_plans(request, request.questions, with_features=True)
        fits = self.calibration if request.operation == "answer" else None
        questions = tuple(self.family.worded(question, fits) for question in request.questions)
        matches = self._matches(questions, fits) if fits else [None] * len(questions)
        pairs = list(zip(questions, matches, strict=True))
        if saved := [match.question if match else question for question, match in pairs if question.saved]:
            check_echoed(max(1, request.batch_size) * sum(question.echoed for question in saved))
        asked = (match.question if match else question for question, match in pairs if not _is_learned(match))
        plans = self._unfitted_plans(request, tuple(asked), with_features=any(map(_is_learned, matches)))
        in_order = iter(plans)
        plans = [_fitted(plans[-1] if _is_learned(match) else next(in_order), match) for match in matches]
        for at, sent in enumerate(request.questions if saved else ()):
            if questions[at].options and not sent.options:
                plans[at] = dataclasses.replace(plans[at], question=questions[at])
        return plans

    def _matches(self, questions: Sequence[Question], fits: ServedFits) -> list[Match | None]:
        matches = fits.match_jointly(questions) if self.family.answers_jointly else list(map(fits.match, questions))
        for question, match in zip(questions, matches, strict=True):
            if not (match and match.fit.question) and self._needs_fits:
                _check_width(question, MAX_OPTIONS)
                raise _lacking_fit(question, "a sentence encoder that serves learned fits answers no other question")
        return matches

    def saved_questions(self, model: str) -> list[SavedQuestion]:
        return self.family.saved_questions(self.calibration, model)

    def _unfitted_plans(
        self, request: Request, questions: tuple[Question, ...], *, with_features: bool = False
    ) -> list[Plan]:
        """Asks `questions` in place of the request's. With `with_features`, one more plan follows theirs."""
        for question in questions:
            self._check_supported(question)
        if any(map(self._is_asked_as_nouls, questions)):
            nouls = sets.expanded(questions)
            return sets.gathered(questions, self._unfitted_plans(request, nouls, with_features=with_features))
        if with_features and self.family.answers_jointly and questions:
            # The features must not depend on the questions, nor the answers on the features' question.
            return self._unfitted_plans(request, questions) + self._unfitted_plans(request, (), with_features=True)
        request = request.changed(questions=(*questions, FEATURE_QUESTION) if with_features else questions)
        images.check_count(len(request.images), self.max_images)
        try:
            if self.family.reads_state_alone:
                # Such a model is so quick that the other checks, which are about the questions, would slow it.
                plans = list(self.family.write(request, None))
                self._check_fits(FEATURE_QUESTION, len(plans[0].prompts[0]))
                return plans
            self._check_characters(request)
            plans = self._write(request)
            if with_features:
                plans[-1] = Plan([self._feature_prompt(plans[-1].prompts[0])])
            for question, plan in zip(request.questions, plans, strict=True):
                self._check_fits(question, max(map(len, plan.prompts)), with_images=bool(request.images))
            check_total(Cost.of(distinct_prompts(plans), self.weights.shares_prefixes).tokens())
        except OverTotalError as error:
            total = max(error.counted, self._estimate_total(request))
            if self.family.answers_jointly:
                self._check_fits(request.questions[0], total, "about ")
            raise TooLongError(
                f"The request needs about {total} tokens in all, and the limit is {error.limit}. "
                "Send fewer questions or options."
            ) from None
        return plans

    def _check_characters(self, request: Request) -> None:
        """This check comes before tokenizing, so that megabytes of text are refused at once."""
        tokenizer, state, total = self.family.tokenizer, len(as_text(request.state)), 0
        for question in request.questions:
            instructions, texts = _texts(question)
            asked, options = len(instructions), list(map(len, texts))
            # Some formats give each option a prompt of its own.
            if question.kind == "score":
                total += len(options) * (asked + max(options))
            else:
                total += len(rotation.shifts(question, self.family.settings.rotations)) * (asked + sum(options))
            length = state + asked + max(options)
            if length > QUICK_CHARACTERS and (fewest := tokenizer.fewest_tokens(length)) > self.weights.context_limit:
                self._check_fits(question, max(fewest, self._estimate_prompt(request, question)), "about ")
        if total > MAX_QUESTION_CHARACTERS:
            raise TooLongError(
                f"The questions have {total} characters in all, and the limit is {MAX_QUESTION_CHARACTERS}, far over "
                "the model's maximum context length. Ask fewer or shorter ones."
            )

    def _estimate_prompt(self, request: Request, question: Question) -> int:
        instructions, options = _texts(question)
        texts = as_text(request.state), instructions, max(options, key=len)
        return sum(map(self.family.tokenizer.estimate_tokens, texts))

    def _estimate_total(self, request: Request) -> int:
        """Writes a few questions, from the short ones to the long ones, and scales their tokens up to all of them.

        It raises if one of their prompts does not fit, since that is the first thing to mend.
        """
        ranked = sorted(request.questions, key=lambda question: len(as_text(question.written())))
        count = min(len(ranked), _SAMPLED_QUESTIONS)
        shared = own = 0
        for question in (ranked[(2 * at + 1) * len(ranked) // (2 * count)] for at in range(count)):
            try:
                [plan] = self._write(request.changed(questions=(question,)))
            except OverTotalError as error:
                self._check_fits(question, self._estimate_prompt(request, question), "about ")
                own += error.counted
                continue
            if not self.family.answers_jointly:
                self._check_fits(question, max(map(len, plan.prompts)), with_images=bool(request.images))
            cost = Cost.of(plan.prompts, self.family.answers_jointly or self._shares_states)
            shared, own = cost.tokens() - cost.own_tokens, own + cost.own_tokens
        return shared + own * len(ranked) // count

    def _feature_prompt(self, asked: Prompt) -> Prompt:
        if not self.has_features:
            raise UnsupportedRequestError(NO_FEATURES)
        if not self.weights.labels:
            return Prompt(asked.prefix, asked.suffix)
        [answer] = self.family.tokenizer.encode_user_text([FEATURE_ANSWER])
        return Prompt(asked.prefix, asked.suffix + answer, self._feature_labels)

    def prepared_for(self, request: Request) -> Self:
        """Returns a copy that has tokenized this request's questions, for use with many states."""
        prepared = dataclasses.replace(self, family=copy.copy(self.family))
        with self.family.tokenizer.remembering() as prepared.family.tokenizer:
            prepared.plans(request)
        return prepared

    def _write(self, request: Request) -> list[Plan]:
        """Stops as soon as the questions' own tokens are too many, so that few are tokenized in vain."""
        asked, rotations = request.questions, self.family.settings.rotations
        if rotations > 1:
            request = request.changed(questions=rotation.rotated(asked, rotations))
        gallery = Gallery(request, self.weights, self.family.tokenizer) if request.images else None
        plans: list[Plan] = []
        total = 0
        for plan in self.family.write(gallery.marked(request) if gallery else request, gallery):
            # Questions that are answered jointly have one prompt.
            if not plans or plan.prompts != plans[-1].prompts:
                check_total(total := total + sum(len(prompt.suffix) for prompt in plan.prompts))
            plans.append(plan)
        return rotation.gathered(asked, plans, rotations) if rotations > 1 else plans

    def prompts(self, request: Request) -> list[Prompt]:
        return distinct_prompts(self.plans(request))

    def _is_asked_as_nouls(self, question: Question) -> bool:
        return question.kind == "set" and "noul" in self.family.supported_types

    def _check_supported(self, question: Question) -> None:
        if not question.options:
            raise unknown_name(question, ())
        _check_width(question, max(MAX_OPTIONS, self.family.max_options))
        if self._is_asked_as_nouls(question):
            return
        if not self.family.supports(question):
            if self.family.scope:
                raise _lacking_fit(question, self.family.scope)
            raise _unfitted(
                f"Question {question.name!r} is a {question.kind}, which this model was not trained on, "
                "and allow_untrained_types is off."
            )
        if (count := len(question.options)) > self.family.max_options:
            raise _unfitted(
                f"Question {question.name!r} has {count} options, and this model takes "
                f"at most {self.family.max_options} options per choice."
            )

    def _check_fits(self, question: Question, length: int, qualifier: str = "", *, with_images: bool = False) -> None:
        # A language model's answer needs a position too.
        if (needed := length + 1 if self.weights.labels else length) > (limit := self.weights.context_limit):
            is_asked = question is not FEATURE_QUESTION
            asked = "the request's questions" if self.family.answers_jointly else f"question {question.name!r}"
            what = f"The state with {asked}" if is_asked else "The state"
            raise TooLongError(
                f"{what} needs {qualifier}{needed} tokens, but this model's maximum context length is {limit}. "
                + ("Shorten the state or the question" if is_asked else "Shorten it")
                + (", or send fewer or smaller images." if with_images else ".")
            )

    def provenance(self, engine: str) -> Provenance:
        family, base, fits = self.family, self.weights.backbone.source, self.calibration
        has_base = base != self.source
        return Provenance(
            model=self.source.name,
            revision=self.source.revision,
            release_id=self.release_id,
            release_date=family.release_date,
            base_model=base.name if has_base else None,
            base_revision=base.revision if has_base else None,
            model_id=self.source.id,
            weights_sha256=self.weights.sha256,
            tokenizer_revision=family.tokenizer.revision,
            prompt_sha256=self._prompt_digest(),
            format=family.format,
            engine=engine,
            temperature=family.temperature,
            calibrated=family.calibrated or bool(fits),
            calibration_sha256=fits.file.sha256 if fits else None,
            calibration_file_sha256=fits.file_sha256 if fits else None,
            fits=tuple(fit.summary() for fit in fits.file.fits) if fits else (),
            rotations=family.settings.rotations,
            prompt_layout=family.prompt_layout,
            context_limit_tokens=self.weights.context_limit,
            max_options=self.max_options,
            max_images=self.max_images,
            supported_types=() if self._needs_fits else family.supported_types,
            untrained_types=family.untrained_types,
            shares_prefixes=self._shares_states,
            answers_jointly=family.answers_jointly,
            tuned=self.source.has(TUNING_FILE),
            input_mode="text+image" if self.max_images else "text",
        )

    def _prompt_digest(self) -> str:
        """Returns a hash that changes with the template, tokenizer, wording or the checkpoint's own calibration."""
        described: list[object] = [self.weights.encoder.reading] if self.weights.encoder else []
        for plan in self.family.write(SPECIMEN, None):
            prompts = [(prompt.tokens, prompt.labels) for prompt in plan.prompts]
            described.append([prompts, plan.scale.temperature, plan.scale.bias, plan.scale.isolated])
            described += [[plan.columns, plan.prompts[0].marks]] if plan.columns else []
        return with_prose(documents.digest(described)) if self.family.writes_prose else documents.digest(described)


def distinct_prompts(plans: Sequence[Plan]) -> list[Prompt]:
    return list(dict.fromkeys(prompt for plan in plans for prompt in plan.prompts))


def _unfitted(message: str) -> RequestError:
    """Returns the refusal of a question that the model would answer if it had a learned fit for it."""
    return lacking_fit(UnsupportedRequestError(message))


def _check_width(question: Question, limit: int) -> None:
    if (count := len(question.options)) > limit:
        place: list[str | int] = ["questions", question.name, question.kind, "criteria"]
        problem = Problem(loc=place, msg=option_limit(question.kind, count), type="too_long")
        raise lacking_fit(InvalidRequestError([problem]))


def _lacking_fit(question: Question, scope: str) -> RequestError:
    return _unfitted(
        f"Question {question.name!r} {NO_LEARNED_FIT}, and {scope}. Make a fit from labelled rows with sayso learn, "
        "and serve it with --calibration. If there is one, sayso ask --diff shows how this question differs from it."
    )


def _is_learned(match: Match | None) -> bool:
    return bool(match and match.fit.head)


def _fitted(plan: Plan, match: Match | None) -> Plan:
    """The plan was written in the fitted order of the options, and is read in the request's."""
    if not match:
        return plan
    scale = (EACH_ALONE if match.fit.type == "set" else plan.scale).then(match.fit.temperature, match.fit.biases)
    if plan.parts:
        scale = dataclasses.replace(scale, bias=match.in_wire_order(scale.bias))
        return dataclasses.replace(sets.joined(match.in_wire_order(plan.parts)), scale=scale, match=match)
    if match.fit.head or not match.order:
        return Plan(plan.prompts, scale, match, plan.columns, plan.options)
    # Only prompts with labels are copied, because one without may be shared with the request's other questions.
    prompts = [dataclasses.replace(p, labels=match.in_wire_order(p.labels)) if p.labels else p for p in plan.prompts]
    scale = dataclasses.replace(scale, bias=match.in_wire_order(scale.bias))
    return Plan(prompts, scale, match, match.in_wire_order(plan.columns), plan.options)


def _texts(question: Question) -> tuple[str, list[str]]:
    options = [name + as_text(description or "") for name, description in question.options.items()]
    return as_text(question.instructions or ""), options
