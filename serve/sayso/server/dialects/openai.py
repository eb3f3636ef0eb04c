"""OpenAI's dialect: `POST /v1/decisions`."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from sayso.core.answers import (
    Act,
    Answer,
    ChoiceAnswer,
    FitId,
    FitName,
    ModelName,
    NoulAnswer,
    Refer,
    ScoreAnswer,
    verdict_fields,
)
from sayso.core.decision import Verdict
from sayso.errors import InvalidRequestError, UnsupportedRequestError
from sayso.server.backend import Answered
from sayso.server.body.reading import read_body, validated
from sayso.server.dialects import systemone
from sayso.server.dialects.openai_request import Asked, ChoiceQuestion, DecisionsRequest, ScoreQuestion
from sayso.server.errors import OpenAIErrorBody
from sayso.server.handler import RequestHandler, documented, reply
from sayso.server.observe import exchange


class _Result(BaseModel):
    name: str | None
    x_fit: FitName = None
    x_fit_id: FitId = None
    x_act: Act = None
    x_refer: Refer = None
    x_model: ModelName = None


class PredicateResult(_Result):
    type: Literal["predicate"] = "predicate"
    probability: float


class ChoiceProbability(BaseModel):
    value: bool | str
    probability: float


class ChoiceResult(_Result):
    type: Literal["choice"] = "choice"
    choice: bool | str
    confidence: float
    probabilities: list[ChoiceProbability]


class LevelProbability(BaseModel):
    value: int
    label: str
    probability: float


class ScoreResult(_Result):
    type: Literal["score"] = "score"
    score: float
    confidence: float
    probabilities: list[LevelProbability]


class InputTokensDetails(BaseModel):
    cached_tokens: int = Field(description="The input tokens that were not computed.")
    cache_write_tokens: int = 0


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int = 0


class DecisionsUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails = OutputTokensDetails()
    total_tokens: int


class DecisionsResponse(BaseModel):
    model: str
    answers: list[Annotated[PredicateResult | ChoiceResult | ScoreResult, Field(discriminator="type")]]
    usage: DecisionsUsage


def _result(asked: Asked, answer: Answer, verdict: Verdict) -> PredicateResult | ChoiceResult | ScoreResult:
    common: dict[str, Any] = {"name": asked.name, **verdict_fields(verdict)}
    if isinstance(answer, NoulAnswer):
        return PredicateResult(**common, probability=answer.noul)
    ps = answer.probabilities.values()
    if isinstance(answer, ChoiceAnswer):
        assert isinstance(asked, ChoiceQuestion)
        choices = [ChoiceProbability(value=c.value, probability=p) for c, p in zip(asked.choices, ps, strict=True)]
        best = max(choices, key=lambda choice: choice.probability).value
        return ChoiceResult(**common, choice=best, confidence=answer.confidence, probabilities=choices)
    assert isinstance(asked, ScoreQuestion)
    assert isinstance(answer, ScoreAnswer)
    levels = [LevelProbability(value=at, label=asked.levels[at].label, probability=p) for at, p in enumerate(ps)]
    return ScoreResult(**common, score=answer.score, confidence=answer.confidence, probabilities=levels)


def _write(query: DecisionsRequest, answered: Answered) -> str:
    tokens = answered.result.usage
    usage = DecisionsUsage(
        input_tokens=tokens.input_tokens,
        input_tokens_details=InputTokensDetails(cached_tokens=max(0, tokens.input_tokens - tokens.computed_tokens)),
        output_tokens=tokens.output_tokens,
        total_tokens=tokens.input_tokens + tokens.output_tokens,
    )
    results = list(map(_result, query.questions, answered.answers, answered.result.verdicts))
    return DecisionsResponse(model=answered.model, answers=results, usage=usage).model_dump_json()


def routes(handler: RequestHandler) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/v1/decisions",
        summary="Answer questions about an input",
        **documented(DecisionsRequest, DecisionsResponse, OpenAIErrorBody),
    )
    async def decisions(http: Request) -> Response:
        body, parts = await read_body(http)
        if isinstance(body, dict) and "state" in body:
            if "input" in body:
                raise UnsupportedRequestError("Give input, or for System One state, but not both.")
            # Perplexity's clients send a System One body to this route.
            exchange(http.scope).is_system_one = True
            return await systemone.respond(handler, http, body, parts)
        if parts:
            raise UnsupportedRequestError("This dialect takes images as input_image parts, not in a multipart body.")
        query = await validated(http, DecisionsRequest, body)
        handler.choose_route(http, query.model)
        request = await query.to_request(handler.image_collector())
        try:
            answered = await handler.decide(http, request)
        except InvalidRequestError as error:
            # A replica raises this only for a choice that is too wide, and names the place as System One does.
            [problem], names = error.problems, [question.name for question in request.questions]
            problem["loc"] = ["questions", names.index(str(problem["loc"][1])), "choice", "choices"]
            raise
        return reply(answered, _write(query, answered))

    return router
