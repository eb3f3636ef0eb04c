"""`GET /v1/models` and `GET /v1/questions`."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sayso.core.answers import is_absent
from sayso.core.decision import Provenance
from sayso.core.saved import SavedQuestion
from sayso.errors import SaysoError
from sayso.operation.settings import Settings
from sayso.server.catalog.catalog import Catalog, Status
from sayso.server.catalog.routes import Route
from sayso.server.errors import ErrorBody
from sayso.server.observe import exchange


class ModelCard(BaseModel):
    name: str
    description: str
    release_date: str
    x_aliases: list[str] = Field(description="The other names that a request may use. A * stands for any text.")
    x_provenance: Provenance | None = Field(
        description="It is null for a split, a cascade, and a catalog's model that this gateway has yet to hear from."
    )
    x_status: Status | None = Field(None, exclude_if=is_absent, description="For a model of a catalog.")
    x_route: Route | None = Field(None, exclude_if=is_absent, description="For a route.")


class OpenAIModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    owned_by: str = "sayso"


class ModelList(BaseModel):
    models: list[ModelCard]
    object: Literal["list"] = "list"
    data: list[OpenAIModel]


class QuestionList(BaseModel):
    questions: list[SavedQuestion]


def _card(name: str, provenance: Provenance | None, aliases: list[str]) -> ModelCard:
    description, date = "No replica of this model has been heard from.", ""
    if provenance:
        trust, date = "Calibrated" if provenance.calibrated else "Uncalibrated", provenance.release_date
        description = f"{trust} {provenance.format} checkpoint, served by Sayso on {provenance.engine}."
    return ModelCard(name=name, description=description, release_date=date, x_aliases=aliases, x_provenance=provenance)


async def _catalog_cards(catalog: Catalog, names: Sequence[str], aliases: list[str]) -> list[ModelCard]:
    routes = {name: catalog.routes[name] for name in names}
    models = {route.models[0] for route in routes.values()}
    described = dict(zip(models, await asyncio.gather(*map(catalog.describe, models)), strict=True))
    cards = []
    for name, route in routes.items():
        status, provenance = described[route.models[0]]
        card = _card(name, provenance, aliases if name == catalog.default else [])
        if name in catalog.models:
            card.x_status = status
        else:
            card.description, card.x_route = f"A route over {' and '.join(route.models)}.", route
            card.x_provenance = provenance if route.model else None
        cards.append(card)
    return cards


async def _questions(catalog: Catalog, names: Sequence[str]) -> list[SavedQuestion]:
    """A model that is down lists nothing. That is an error only if all of them are."""
    answering = [(name, model) for name in names for model in catalog.routes[name].answering]
    models = {model for _, model in answering}
    found = await asyncio.gather(*map(catalog.questions, models), return_exceptions=True)
    saved, listed = dict(zip(models, found, strict=True)), dict[tuple[str, str], SavedQuestion]()
    for name, model in answering:
        if not isinstance(own := saved[model], BaseException):
            for question in own:
                listed.setdefault((name, question.name), question.model_copy(update={"model": name}))
        elif not isinstance(own, SaysoError) or all(isinstance(each, SaysoError) for each in found):
            raise own
    return list(listed.values())


def routes(catalog: Catalog, settings: Settings) -> APIRouter:
    router = APIRouter(responses={503: {"model": ErrorBody}})

    def names_for(http: Request, model: str | None) -> list[str]:
        key = exchange(http.scope).key
        return catalog.names_for(key) if model is None else [catalog.find(model, key)[0]]

    @router.get("/v1/questions", summary="List the saved questions")
    async def questions(http: Request, model: str | None = None) -> QuestionList:
        """It lists them for each model and route that the key may ask, or only for `model`."""
        return QuestionList(questions=await _questions(catalog, names_for(http, model)))

    @router.get("/v1/models", summary="Describe the served models and routes")
    async def models(http: Request, model: str | None = None) -> ModelList:
        """With `model`, only what a request with that `model` would reach is listed."""
        names = names_for(http, model)
        if settings.models:
            cards = await _catalog_cards(catalog, names, settings.aliases)
        else:
            cards = [_card(name, await catalog.provenance(name), settings.aliases) for name in names]
        return ModelList(models=cards, data=[OpenAIModel(id=name) for name in names])

    return router
