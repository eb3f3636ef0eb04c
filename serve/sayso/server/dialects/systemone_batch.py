"""`POST /v1/systemone/batch`: the same questions about many states."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from sayso.core import decision
from sayso.core.answers import check_echoed, result_origin
from sayso.core.misspelling import refuse_lookalikes
from sayso.core.questions import ParsedQuestions, Text, UncheckedState, about_each
from sayso.errors import SaysoError, UnsupportedRequestError
from sayso.server.backend import Answered
from sayso.server.body.reading import off_loop_if_large, read_query
from sayso.server.dialects.systemone import SystemOneResponse, TokenUsage, written
from sayso.server.errors import classify
from sayso.server.handler import RequestHandler, cost_headers, documented

MAX_STATES = 1024
MAX_ANSWERS = 16_384
_EXAMPLE: dict[str, Any] = {
    "states": ["Order 4417 arrived broken. Please send my money back.", "Thank you, it came on time."],
    "questions": {"refund": {"type": "noul", "instructions": "Does the customer want a refund?"}},
}


class BatchRequest(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: Text | None = Field(None, description="A model, a route or an alias. It may be left out.")
    states: list[UncheckedState] = Field(min_length=1, max_length=MAX_STATES, description="Each is text or JSON.")
    questions: ParsedQuestions

    _lookalikes = refuse_lookalikes(images=("image_url", "image_urls"), assets=(), videos=(), audio=(), instructions=())


class StateError(BaseModel):
    status: int = Field(description="The HTTP status that this state would have got in a request of its own.")
    error_type: str
    message: str


class FailedState(BaseModel):
    error: StateError


class AnsweredState(SystemOneResponse):
    """It also has what the headers of a request of its own would say."""

    x_origin: decision.Origin | None = Field(description="Which weights and fits answered this state.")
    x_computed_tokens: int
    x_cached_tokens: int


class BatchResponse(BaseModel):
    results: list[AnsweredState | FailedState] = Field(description="One for each state, in their order.")
    total_usage: TokenUsage = Field(description="The sums over the states that were answered.")


def _check_size(states: int, questions: tuple[decision.Question, ...]) -> None:
    if (answers := states * len(questions)) > MAX_ANSWERS:
        raise UnsupportedRequestError(
            f"The batch asks for {answers:,} answers, and the limit is {MAX_ANSWERS:,}. Send fewer states at once."
        )
    check_echoed(states * sum(question.echoed for question in questions))


def _entry(outcome: Answered | SaysoError) -> dict[str, Any]:
    """Returns the fields of an `AnsweredState` or a `FailedState`."""
    if isinstance(outcome, SaysoError):
        return {"error": dict(zip(StateError.model_fields, classify(outcome), strict=True))}
    usage, origin = outcome.result.usage, result_origin(outcome.result)
    headers = {"x_origin": origin, "x_computed_tokens": usage.computed_tokens, "x_cached_tokens": usage.cached_tokens}
    return written(outcome) | headers


def routes(handler: RequestHandler) -> APIRouter:
    router, document = APIRouter(), documented(BatchRequest, BatchResponse)

    @router.post("/v1/systemone/batch", summary="Answer the same questions about many states", **document)
    async def batch(http: Request) -> Response:
        query = await read_query(http, BatchRequest)
        handler.choose_route(http, query.model)
        _check_size(len(query.states), query.questions)
        shared = decision.Request("", query.questions, in_batch=True, batch_size=len(query.states))
        requests = await off_loop_if_large(http, about_each, query.states, shared)
        outcomes = await handler.decide_many(http, requests)
        results = [outcome.result for outcome in outcomes if isinstance(outcome, Answered)]
        total = TokenUsage(
            input_tokens=sum(result.usage.input_tokens for result in results),
            output_tokens=sum(result.usage.output_tokens for result in results),
        )
        body = to_json({"results": list(map(_entry, outcomes)), "total_usage": total})
        return Response(body, headers=cost_headers(results), media_type="application/json")

    return router
