"""`POST /v1/features`: what `sayso learn` reads from a server. It is served only if the operator turns it on."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from sayso.core.requests import StateRequest
from sayso.errors import UnsupportedRequestError
from sayso.server.body.reading import read_body, validated
from sayso.server.handler import RequestHandler, documented, reply


class FeaturesResponse(BaseModel):
    model: str
    features: list[float] = Field(description="What a learned fit reads of this state.")


def routes(handler: RequestHandler) -> APIRouter:
    router, document = APIRouter(), documented(StateRequest, FeaturesResponse)

    @router.post("/v1/features", summary="Read a state's features, to learn from", **document)
    async def features(http: Request) -> Response:
        body, parts = await read_body(http)
        query = await validated(http, StateRequest, body)
        if not handler.choose_route(http, query.model).model:
            raise UnsupportedRequestError("Features are one model's, so name a model and not a split or a cascade.")
        request = await query.with_images(handler.image_collector(), parts)
        answered = await handler.decide(http, request)
        response = FeaturesResponse.model_construct(model=answered.model, features=list(answered.result.features))
        return reply(answered, response.model_dump_json())

    return router
