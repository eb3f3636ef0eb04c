"""Answers as callers read them, derived from the probabilities. Nothing is rounded."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from sayso.core.decision import (
    SET_CUT,
    Content,
    Kind,
    Origin,
    Question,
    Referral,
    Request,
    Result,
    Usage,
    Verdict,
    own_copy,
)
from sayso.errors import UnsupportedRequestError

# Pydantic calls this for each field of each answer, and a function of our own would be several times slower.
is_absent = partial(operator.is_, None)
# Every dialect's answers have these five fields.
FitName = Annotated[str | None, Field(exclude_if=is_absent, description="The fit that made this answer, if any did.")]
FitId = Annotated[str | None, Field(exclude_if=is_absent, description="It changes whenever that fit does.")]
Act = Annotated[
    bool | None,
    Field(exclude_if=is_absent, description="If that fit has a threshold: whether the model may be trusted alone."),
]
Refer = Annotated[Referral | None, Field(exclude_if=is_absent, description="If x_act is false: why.")]
ModelName = Annotated[str | None, Field(exclude_if=is_absent, description="In a cascade: the model that answered.")]
_VERDICT_FIELDS = ("x_fit", "x_fit_id", "x_act", "x_refer", "x_model")
NO_FIT = Verdict()
# Other servers round their probabilities, to as few as two places.
_ROUNDING = 0.005
# Each answer repeats its options' names, and a score's levels. So a small request could ask for a huge response.
MAX_ECHOED_CHARACTERS = 2**25


class _Answer(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class NoulAnswer(_Answer):
    type: Literal["noul"] = "noul"
    noul: float = Field(description="The probability of yes.")
    x_fit: FitName = None
    x_fit_id: FitId = None
    x_act: Act = None
    x_refer: Refer = None
    x_model: ModelName = None


class ChoiceAnswer(_Answer):
    type: Literal["choice"] = "choice"
    choice: str = Field(description="The likeliest option; the first of them in a tie.")
    confidence: float = Field(description="0 when all options are equally likely, 1 when one is certain.")
    probabilities: dict[str, float]
    x_fit: FitName = None
    x_fit_id: FitId = None
    x_act: Act = None
    x_refer: Refer = None
    x_model: ModelName = None


class ScoreAnswer(_Answer):
    type: Literal["score"] = "score"
    score: float = Field(description="The expected level, counting from 0.")
    confidence: float = Field(description="1 when one level is certain, falling to 0 as they spread.")
    legend: dict[str, Content] = Field(description="The levels as they were sent.")
    probabilities: dict[str, float]
    x_fit: FitName = None
    x_fit_id: FitId = None
    x_act: Act = None
    x_refer: Refer = None
    x_model: ModelName = None


class SetAnswer(_Answer):
    type: Literal["set"] = "set"
    set: list[str] = Field(description="The options that are likelier to apply than not, in the request's order.")
    probabilities: dict[str, float] = Field(description="Each option's own probability. They need not add up to 1.")
    x_fit: FitName = None
    x_fit_id: FitId = None
    x_act: Act = None
    x_refer: Refer = None
    x_model: ModelName = None


Answer = Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer | SetAnswer, Field(discriminator="type")]
_ANSWER: TypeAdapter[Answer] = TypeAdapter(Answer)


@dataclass(frozen=True, slots=True)
class Decision:
    """The answers to one request, under the questions' names and in their order."""

    model: str
    answers: dict[str, Answer]
    usage: Usage
    estimated_options: dict[str, list[str]] = field(default_factory=dict)
    """By question, the options whose probabilities rest on an estimate. Only llama-server can leave any."""
    request_id: str | None = field(default=None, compare=False)
    """The id that a server gave the request, for feedback on it. A `Decider` gives none."""
    origin: Origin | None = field(default=None, compare=False)
    """Which weights and fits made it. A server that is not Sayso does not say."""


@dataclass(frozen=True, slots=True)
class Features:
    """What a learned fit reads of one state. No fit changes them, so only the origin's `model_sha256` matters."""

    values: Sequence[float]
    origin: Origin | None


def _clamp(value: float, top: float = 1.0) -> float:
    return min(max(value, 0.0), top)


def is_distribution(p: Sequence[float]) -> bool:
    is_in_range = min(p, default=0) >= 0 and max(p, default=0) <= 1
    return is_in_range and abs(math.fsum(p) - 1) <= min(_ROUNDING * len(p), 0.5) + 1e-9


def chosen(probabilities: Mapping[str, float]) -> list[str]:
    """Returns the options that a set's answer has."""
    return [option for option, p in probabilities.items() if p > SET_CUT]


def top_probability(kind: Kind, p: Sequence[float]) -> float:
    """Returns the probability of the likeliest answer. For a set, that takes its options to be independent."""
    return math.prod([max(each, 1 - each) for each in p]) if kind == "set" else max(p)


def confidence(kind: Kind, p: Sequence[float]) -> float:
    """A noul counts as a choice between two options, and a set as a choice among all its subsets."""
    if kind == "set":
        chance = 0.5 ** len(p)
        return _clamp((top_probability(kind, p) - chance) / (1 - chance))
    if (n := len(p)) == 1:
        return 1.0
    if kind != "score":
        return _clamp((max(p) - 1 / n) / (1 - 1 / n))
    mode = p.index(max(p))
    spread = math.fsum(value * abs(level - mode) for level, value in enumerate(p))
    uniform_spread = sum(abs(level - (n - 1) / 2) for level in range(n)) / n
    return _clamp(1 - spread / uniform_spread)


def check_echoed(characters: int) -> None:
    if characters > MAX_ECHOED_CHARACTERS:
        raise UnsupportedRequestError(
            f"The answers would take {characters:,} characters, and the limit is {MAX_ECHOED_CHARACTERS:,}. "
            "Send fewer states or questions at once."
        )


def verdict_fields(verdict: Verdict) -> dict[str, Any]:
    """Returns those of the five fields that apply."""
    values = verdict.fit, verdict.fit_id, verdict.act, verdict.refer, verdict.model
    return {name: value for name, value in zip(_VERDICT_FIELDS, values, strict=True) if value is not None}


def answer_fields(question: Question, p: Sequence[float], verdict: Verdict) -> dict[str, Any]:
    """Returns an `Answer` as JSON. A server writes that, and has no use for the object."""
    probabilities, kind = dict(zip(question.options, p, strict=True)), question.kind
    fields: dict[str, Any]
    if kind == "noul":
        fields = {"noul": probabilities["true"]}
    elif kind == "choice":
        best = list(probabilities)[p.index(max(p))]
        fields = {"choice": best, "confidence": confidence(kind, p), "probabilities": probabilities}
    elif kind == "set":
        fields = {"set": chosen(probabilities), "probabilities": probabilities}
    else:
        fields = {
            "score": _clamp(math.fsum(level * value for level, value in enumerate(p)), len(p) - 1.0),
            "confidence": confidence(kind, p),
            # Many requests share one question, and a caller may change what it is given.
            "legend": {name: own_copy(level) for name, level in question.options.items()},
            "probabilities": probabilities,
        }
    return {"type": kind, **fields, **verdict_fields(verdict)}


def answer(question: Question, p: Sequence[float], verdict: Verdict = NO_FIT) -> Answer:
    return _ANSWER.validate_python(answer_fields(question, p, verdict))


def worded(request: Request, result: Result) -> list[Question]:
    """Returns the request's questions, with the wording that was answered in place of each saved question's name.

    It is empty for a request that only warms.
    """
    return [verdict.question or question for question, verdict in zip(request.questions, result.verdicts, strict=False)]


def answers(request: Request, result: Result) -> list[Answer]:
    return list(map(answer, worded(request, result), result.probabilities, result.verdicts))


def decision_of(model: str, request: Request, result: Result) -> Decision:
    by_name = {question.name: each for question, each in zip(request.questions, answers(request, result), strict=True)}
    return Decision(model, by_name, result.usage, estimated_options(request, result), origin=result_origin(result))


def result_origin(result: Result) -> Origin | None:
    parts = tuple(part.origin for part in result.parts if part.origin)
    return Origin(result.model or "", None, parts=parts) if parts else result.origin


def estimated_options(request: Request, result: Result) -> dict[str, list[str]]:
    pairs = zip(worded(request, result), result.readouts, strict=True) if result.readouts else ()
    return {q.name: [list(q.options)[at] for at in readout.estimated] for q, readout in pairs if readout.estimated}
