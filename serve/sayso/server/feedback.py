"""`POST /v1/feedback`: the right labels for a request that was answered earlier, by any gateway."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError, WrapValidator

from sayso.core.decision import MAX_LEARNED_OPTIONS, MAX_QUESTIONS
from sayso.core.misspelling import refusal, refuse_lookalikes
from sayso.core.questions import FEW_ENOUGH, Text
from sayso.errors import UnsupportedRequestError
from sayso.server.body.reading import read_query
from sayso.server.dialects.systemone_batch import MAX_STATES
from sayso.server.handler import RequestHandler, documented, sender_of

MAX_CHARACTERS = 2**18
_Names = Annotated[list[Text], Field(max_length=MAX_LEARNED_OPTIONS, fail_fast=True)]
_EXAMPLE: dict[str, Any] = {"request_id": "9f0c" * 8, "labels": {"refund": True, "team": "billing", "urgency": 1}}


def _one_problem(label: object, check: Callable[[object], object]) -> object:
    """Pydantic would report a problem for each type, under that type's internal name."""
    try:
        return check(label)
    except ValidationError:
        shapes = f"true, false, a whole number, Unicode text, or a list of up to {MAX_LEARNED_OPTIONS} options' names"
        raise refusal("label_type", f"A label should be {shapes}") from None


_Label = Annotated[StrictBool | StrictInt | Text | _Names, WrapValidator(_one_problem)]


class FeedbackRequest(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    request_id: str = Field(
        pattern=r"^[0-9a-f]{32}(\.[0-9]{1,3})?$",
        description="The response's x-typesafe-request-id. In place of index, a dot and that number may follow it.",
    )
    index: StrictInt = Field(0, ge=0, lt=MAX_STATES, description="For a batch, the state's position from 0.")
    labels: Annotated[dict[Text, _Label], Field(min_length=1), FEW_ENOUGH] = Field(
        description="By question: true or false, an option's name, a level's text or number, or a list for a set.",
        json_schema_extra={"maxProperties": MAX_QUESTIONS},
    )

    _lookalikes = refuse_lookalikes(index=("state_index", "position", "row"))


class FeedbackResponse(BaseModel):
    recorded: int = Field(description="The number of labels.")


def routes(handler: RequestHandler) -> APIRouter:
    router, document = APIRouter(), documented(FeedbackRequest, FeedbackResponse)

    @router.post("/v1/feedback", summary="Record the right labels for an earlier request", **document)
    async def feedback(http: Request) -> FeedbackResponse:
        query = await read_query(http, FeedbackRequest)
        if not handler.log:
            raise UnsupportedRequestError("This server keeps no feedback, because its setting decision_log is off.")
        if (size := sum(len(name) + len(str(label)) for name, label in query.labels.items())) > MAX_CHARACTERS:
            raise UnsupportedRequestError(f"The labels have {size:,} characters, and the limit is {MAX_CHARACTERS:,}.")
        request_id, _, index = query.request_id.partition(".")
        await handler.log.add_feedback(sender_of(http, request_id), int(index or query.index), query.labels)
        return FeedbackResponse(recorded=len(query.labels))

    return router
