"""`GET /v1/models`, and the router of both lists."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sayso.core.answers import is_absent
from sayso.core.decision import Provenance
from sayso.operation.settings import Settings
from sayso.server.catalog import questions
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


def routes(catalog: Catalog, settings: Settings) -> APIRouter:
    router = questions.routes(catalog)

    @router.get("/v1/models", summary="Describe the served models and routes", responses={503: {"model": ErrorBody}})
    async def models(http: Request, model: str | None = None) -> ModelList:
        """With `model`, only what a request with that `model` would reach is listed."""
        key = exchange(http.scope).key
        names = catalog.names_for(key) if model is None else [catalog.find(model, key)[0]]
        if settings.models:
            cards = await _catalog_cards(catalog, names, settings.aliases)
        else:
            cards = [_card(name, await catalog.provenance(name), settings.aliases) for name in names]
        return ModelList(models=cards, data=[OpenAIModel(id=name) for name in names])

    return router
