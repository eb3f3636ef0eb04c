"""Answers as callers read them, derived from the probabilities. Nothing is rounded."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from sayso.core.decision import Content, Origin, Question, Request, Result, Usage, Verdict


def is_absent(value: object) -> bool:
    return value is None


# Every dialect's answers have these three fields.
FitName = Annotated[str | None, Field(exclude_if=is_absent, description="The fit that made this answer, if any did.")]
Act = Annotated[
    bool | None,
    Field(exclude_if=is_absent, description="If that fit has a threshold: whether the model may be trusted alone."),
]
ModelName = Annotated[str | None, Field(exclude_if=is_absent, description="In a cascade: the model that answered.")]
NO_FIT = Verdict()
# Other servers round their probabilities, to as few as two places.
_ROUNDING = 0.005


class _Answer(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class NoulAnswer(_Answer):
    type: Literal["noul"] = "noul"
    noul: float = Field(description="The probability of yes.")
    x_fit: FitName = None
    x_act: Act = None
    x_model: ModelName = None


class ChoiceAnswer(_Answer):
    type: Literal["choice"] = "choice"
    choice: str = Field(description="The likeliest option; the first of them in a tie.")
    confidence: float = Field(description="0 when all options are equally likely, 1 when one is certain.")
    probabilities: dict[str, float]
    x_fit: FitName = None
    x_act: Act = None
    x_model: ModelName = None


class ScoreAnswer(_Answer):
    type: Literal["score"] = "score"
    score: float = Field(description="The expected level, counting from 0.")
    confidence: float = Field(description="1 when one level is certain, falling to 0 as they spread.")
    legend: dict[str, Content] = Field(description="The levels as they were sent.")
    probabilities: dict[str, float]
    x_fit: FitName = None
    x_act: Act = None
    x_model: ModelName = None


Answer = Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer, Field(discriminator="type")]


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
    return all(0 <= value <= 1 for value in p) and abs(math.fsum(p) - 1) <= min(_ROUNDING * len(p), 0.5) + 1e-9


def choice_confidence(p: Sequence[float]) -> float:
    n = len(p)
    return _clamp((max(p) - 1 / n) / (1 - 1 / n)) if n > 1 else 1.0


def score_confidence(p: Sequence[float]) -> float:
    n, mode = len(p), p.index(max(p))
    spread = math.fsum(value * abs(level - mode) for level, value in enumerate(p))
    uniform_spread = sum(abs(level - (n - 1) / 2) for level in range(n)) / n
    return _clamp(1 - spread / uniform_spread) if n > 1 else 1.0


def answer(question: Question, p: Sequence[float], verdict: Verdict = NO_FIT) -> Answer:
    probabilities = dict(zip(question.options, p, strict=True))
    origin: dict[str, Any] = {"x_fit": verdict.fit, "x_act": verdict.act, "x_model": verdict.model}
    if question.kind == "noul":
        return NoulAnswer(noul=probabilities["true"], **origin)
    if question.kind == "choice":
        best = max(probabilities, key=probabilities.__getitem__)
        return ChoiceAnswer(choice=best, confidence=choice_confidence(p), probabilities=probabilities, **origin)
    return ScoreAnswer(
        score=_clamp(math.fsum(level * value for level, value in enumerate(p)), len(p) - 1),
        confidence=score_confidence(p),
        legend=question.options,
        probabilities=probabilities,
        **origin,
    )


def answers(request: Request, result: Result) -> list[Answer]:
    return list(itertools.starmap(answer, zip(request.questions, result.probabilities, result.verdicts, strict=True)))


def decision_of(model: str, request: Request, result: Result, in_order: Iterable[Answer]) -> Decision:
    by_name = {question.name: each for question, each in zip(request.questions, in_order, strict=True)}
    return Decision(model, by_name, result.usage, estimated_options(request, result), origin=result_origin(result))


def result_origin(result: Result) -> Origin | None:
    parts = tuple(part.origin for part in result.parts if part.origin)
    return Origin(result.model or "", None, parts=parts) if parts else result.origin


def estimated_options(request: Request, result: Result) -> dict[str, list[str]]:
    pairs = zip(request.questions, result.readouts, strict=False)
    return {q.name: [list(q.options)[at] for at in readout.estimated] for q, readout in pairs if readout.estimated}
