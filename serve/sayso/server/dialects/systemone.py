"""The System One dialect: `POST /v1/systemone`."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from sayso.core.answers import Answer, Decision, answer_fields, estimated_options, worded
from sayso.core.decision import Usage
from sayso.core.requests import SystemOneRequest
from sayso.server.backend import Answered
from sayso.server.body.reading import read_body, validated
from sayso.server.handler import RequestHandler, documented, reply


class TokenUsage(BaseModel):
    input_tokens: int = Field(description="The state once, plus each question's own tokens.")
    output_tokens: int = Field(description="One for each question.")


class SystemOneResponse(BaseModel):
    model: str
    answers: dict[str, Answer]
    usage: TokenUsage
    x_estimated_options: dict[str, list[str]] = Field({}, description="By question, options that the engine left out.")


def response_to(decided: Decision) -> dict[str, Any]:
    return _response(decided.model, decided.answers, decided.usage, decided.estimated_options)


def written(answered: Answered) -> dict[str, Any]:
    request, result = answered.request, answered.result
    found = map(answer_fields, worded(request, result), result.probabilities, result.verdicts)
    answers = {question.name: each for question, each in zip(request.questions, found, strict=True)}
    return _response(answered.model, answers, result.usage, estimated_options(request, result))


def _response(model: str, answers: object, usage: Usage, estimated: dict[str, list[str]]) -> dict[str, Any]:
    """Returns the fields of a `SystemOneResponse`. That class is only the schema, since it is slow to build."""
    tokens = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    fields = {"model": model, "answers": answers, "usage": tokens}
    return fields | {"x_estimated_options": estimated} if estimated else fields


async def respond(handler: RequestHandler, http: Request, body: Any, parts: Mapping[str, bytearray]) -> Response:
    query = await validated(http, SystemOneRequest, body)
    handler.choose_route(http, query.model)
    request = await query.with_images(handler.image_collector(), parts)
    answered = await handler.decide(http, request)
    return reply(answered, to_json(written(answered)))


def routes(handler: RequestHandler) -> APIRouter:
    router, document = APIRouter(), documented(SystemOneRequest, SystemOneResponse)

    @router.post("/api/alpha/decisions", summary="The same as /v1/systemone, at OpenRouter's path", **document)
    @router.post("/v1/systemone", summary="Answer questions about a state", **document)
    async def system_one(http: Request) -> Response:
        return await respond(handler, http, *await read_body(http))

    return router
