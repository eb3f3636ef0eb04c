"""`GET /v1/questions`."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import BaseModel

from sayso.core.saved import SavedQuestion
from sayso.errors import SaysoError
from sayso.server.catalog.catalog import Catalog
from sayso.server.errors import ErrorBody
from sayso.server.observe import exchange


class QuestionList(BaseModel):
    questions: list[SavedQuestion]


async def _of_models(catalog: Catalog, models: set[str]) -> dict[str, list[SavedQuestion]]:
    """A model that is down lists nothing. That is an error only if all of them are."""
    errors: list[SaysoError] = []

    async def ask(model: str) -> list[SavedQuestion]:
        try:
            return await catalog.questions(model)
        except SaysoError as error:
            errors.append(error)
            return []

    found = dict(zip(models, await asyncio.gather(*map(ask, models)), strict=True))
    if errors and len(errors) == len(models):
        raise errors[0]
    return found


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/questions", summary="List the saved questions", responses={503: {"model": ErrorBody}})
    async def questions(http: Request, model: str | None = None) -> QuestionList:
        """It lists them for each model and route that the key may ask, or only for `model`."""
        key = exchange(http.scope).key
        names = catalog.names_for(key) if model is None else [catalog.find(model, key)[0]]
        answering = {name: catalog.routes[name].answering for name in names}
        saved = await _of_models(catalog, {each for models in answering.values() for each in models})
        listed: dict[tuple[str, str], SavedQuestion] = {}
        for name, models in answering.items():
            for question in (question for each in models for question in saved[each]):
                listed.setdefault((name, question.name), question.model_copy(update={"model": name}))
        return QuestionList(questions=list(listed.values()))

    return router
