"""The app: the dialects' routes, health, errors, request ids and the OpenAPI document."""

import secrets
from importlib.metadata import version
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sayso.api import systemone
from sayso.api.backend import Backend
from sayso.api.errors import ErrorBody, error_response, refusal
from sayso.errors import SaysoError
from sayso.settings import Settings


class Health(BaseModel):
    status: Literal["ok"]
    backend: str


def create_app(backend: Backend, settings: Settings) -> FastAPI:
    # The offline variant serves the docs page's scripts itself, so a browser contacts no other host.
    app = FastAPIOffline(
        title="Sayso",
        version=version("sayso"),
        summary="Typed questions about a state, answered with probabilities.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.include_router(systemone.routes(backend, settings))

    @app.get("/health", summary="Say whether a replica can answer", responses={503: {"model": ErrorBody}})
    async def health() -> Health:
        return Health(status="ok", backend=await backend.health())

    for kind in (SaysoError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)
    # Outside Starlette's handler of last resort, so that a 500 has an id too.
    build_stack, build_document = app.build_middleware_stack, app.openapi
    app.build_middleware_stack = lambda: _with_request_id(build_stack())  # type: ignore[method-assign]
    app.openapi = lambda: _with_request_schemas(build_document())  # type: ignore[method-assign]
    return app


async def _handle(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = refusal(error.status_code, "api_usage_error", f"{error.detail}. The routes are listed at /docs.")
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ClientDisconnect):
        return refusal(400, "api_usage_error", "The connection closed before the body ended.")
    return error_response(error)


def _with_request_id(app: ASGIApp) -> ASGIApp:
    async def tagged(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_tagged(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_id = (b"x-typesafe-request-id", secrets.token_hex(16).encode())
                message["headers"] = [*message.get("headers", ()), request_id]
            await send(message)

        await app(scope, receive, send_tagged)

    return tagged


def _with_request_schemas(document: dict[str, Any]) -> dict[str, Any]:
    schema = systemone.SystemOneRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    definitions = schema.pop("$defs")
    document["components"]["schemas"] |= {**definitions, schema["title"]: schema}
    return document
