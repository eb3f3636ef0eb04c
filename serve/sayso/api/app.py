"""The app: the dialects' routes, health, keys, errors and the OpenAPI document."""

from importlib.metadata import version
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sayso import metrics
from sayso.api import systemone
from sayso.api.backend import Backend
from sayso.api.errors import ErrorBody, respond
from sayso.api.keys import Keys
from sayso.api.observe import observed
from sayso.errors import SaysoError
from sayso.settings import Settings

_BEARER = HTTPBearer(auto_error=False)


class Health(BaseModel):
    status: Literal["ok"]
    backend: str


def create_app(backend: Backend, settings: Settings, record: metrics.Recorder = metrics.discard) -> FastAPI:
    # The offline variant serves the docs page's scripts itself, so a browser contacts no other host.
    app = FastAPIOffline(
        title="Sayso",
        version=version("sayso"),
        summary="Typed questions about a state, answered with probabilities.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    guards = [_guard(Keys(settings.api_keys_file))] if settings.api_keys_file else []
    app.include_router(systemone.routes(backend, settings), dependencies=guards)

    @app.get("/health", summary="Say whether a replica can answer", responses={503: {"model": ErrorBody}})
    async def health() -> Health:
        return Health(status="ok", backend=await backend.health())

    for kind in (SaysoError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
    # Outside Starlette's handler of last resort, so that a 500 has an id too.
    build_stack, build_document = app.build_middleware_stack, app.openapi
    app.build_middleware_stack = lambda: observed(build_stack(), settings, record)  # type: ignore[method-assign]
    app.openapi = lambda: _with_request_schemas(build_document())  # type: ignore[method-assign]
    return app


def _guard(keys: Keys) -> Any:
    """Routes read their bodies themselves, so this runs before any of a body is read."""

    async def check(bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> None:
        keys.check(bearer.credentials if bearer else None)

    return Depends(check)


def _with_request_schemas(document: dict[str, Any]) -> dict[str, Any]:
    schema = systemone.SystemOneRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    definitions = schema.pop("$defs")
    document["components"]["schemas"] |= {**definitions, schema["title"]: schema}
    return document
