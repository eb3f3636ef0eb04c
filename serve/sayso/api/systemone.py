"""The System One dialect: `POST /v1/systemone` and `GET /v1/models`."""

import asyncio
import dataclasses
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from sayso import decision
from sayso.answers import Answer, answers
from sayso.api.assets import Asset, read_images
from sayso.api.backend import Backend
from sayso.api.body import read_body
from sayso.api.errors import STATUSES, ErrorBody, SchemaErrorBody
from sayso.api.observe import exchange
from sayso.errors import UnsupportedRequestError
from sayso.questions import Query, Text, validate
from sayso.settings import Settings

_EXAMPLE: dict[str, Any] = {
    "state": "Order 4417 arrived broken. Please send my money back.",
    "questions": {
        "refund": {"type": "noul", "instructions": "Does the customer want a refund?"},
        "team": {"type": "choice", "criteria": {"billing": "Charges and refunds", "shipping": None}},
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "high"]},
    },
}


class SystemOneRequest(Query):
    """Unknown fields are ignored."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: Text | None = Field(None, description="The served name or an alias. It may be left out.")
    prompt_cache_key: Text | None = Field(None, description="Requests with one key go to one replica.")
    assets: dict[Annotated[Text, Field(min_length=1)], Asset] | None = Field(
        None, description="Images, each under the placeholder that stands for it in the state or in a question."
    )
    images: list[str] | None = Field(None, description="Images that open the state, as data URLs.")

    def with_images(self, parts: Mapping[str, bytearray], limit: int) -> decision.Request:
        images = read_images(self.assets or {}, self.images or (), parts, limit)
        return dataclasses.replace(self.to_request(self.prompt_cache_key), images=images)


class TokenUsage(BaseModel):
    input_tokens: int = Field(description="The state once, plus each question's own tokens.")
    output_tokens: int = Field(description="One for each question.")


class SystemOneResponse(BaseModel):
    model: str
    answers: dict[str, Answer]
    usage: TokenUsage


class ModelCard(BaseModel):
    name: str
    description: str
    release_date: str
    x_provenance: decision.Provenance


class OpenAIModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    owned_by: str = "sayso"


class ModelList(BaseModel):
    models: list[ModelCard]
    object: Literal["list"] = "list"
    data: list[OpenAIModel]


def write_response(model: str, by_name: dict[str, Answer], usage: decision.Usage) -> str:
    tokens = TokenUsage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
    return SystemOneResponse.model_construct(model=model, answers=by_name, usage=tokens).model_dump_json()


def routes(backend: Backend, settings: Settings) -> APIRouter:
    router = APIRouter()
    name = settings.name

    def check_model(asked: str | None) -> None:
        if asked and asked not in (name, settings.model) and not any(fnmatchcase(asked, a) for a in settings.aliases):
            known = ", ".join([name, *settings.aliases])
            raise UnsupportedRequestError(f"Unknown model {asked[:200]!r}. This server answers to: {known}.")

    # The body is read by hand, for its limits and its encodings, so its schema is given by hand too.
    schema = {"$ref": f"#/components/schemas/{SystemOneRequest.__name__}"}

    @router.post(
        "/v1/systemone",
        summary="Answer questions about a state",
        response_model=SystemOneResponse,
        responses={
            422: {"model": SchemaErrorBody},
            **{status: {"model": ErrorBody} for status, _ in STATUSES.values()},
        },
        openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}},
    )
    async def system_one(http: Request) -> Response:
        body, parts = await read_body(http)
        query = validate(SystemOneRequest, body)
        check_model(query.model)
        if parts or query.assets or query.images:
            request = await asyncio.to_thread(query.with_images, parts, settings.max_images)
        else:
            request = query.to_request(query.prompt_cache_key)
        result = await backend.decide(request)
        headers = {
            "x-sayso-replica": result.replica,
            "x-sayso-computed-tokens": str(result.usage.computed_tokens),
            "x-sayso-cached-tokens": str(result.usage.cached_tokens),
        }
        this = exchange(http.scope)
        this.result, this.answers = result, answers(request, result)
        text = write_response(result.model or name, this.answers, result.usage)
        return Response(text, headers=headers, media_type="application/json")

    @router.get("/v1/models", summary="Describe the served model", responses={503: {"model": ErrorBody}})
    async def models() -> ModelList:
        provenance = await backend.provenance()
        trust = "Calibrated" if provenance.calibrated else "Uncalibrated"
        card = ModelCard(
            name=name,
            description=f"{trust} {provenance.format} checkpoint, served by Sayso on {provenance.engine}.",
            release_date=provenance.release_date,
            x_provenance=provenance,
        )
        return ModelList(models=[card], data=[OpenAIModel(id=name)])

    return router
