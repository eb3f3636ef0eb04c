"""The app: the dialects' routes, health, keys, errors and the OpenAPI document."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from sayso.core.requests import StateRequest, SystemOneRequest
from sayso.errors import SaysoError
from sayso.operation import metrics
from sayso.operation.settings import MAX_IMAGES, Settings
from sayso.operation.tracing import Tracer
from sayso.server import features, feedback, playground
from sayso.server.backend import Health
from sayso.server.body.reading import Bodies
from sayso.server.catalog import listing
from sayso.server.catalog.catalog import Catalog
from sayso.server.decision_log.writer import DecisionLog
from sayso.server.dialects import decide, openai, rerank, systemone, systemone_batch
from sayso.server.dialects.openai_request import DecisionsRequest
from sayso.server.errors import ErrorBody, respond
from sayso.server.handler import EXPOSED_HEADERS, RequestHandler
from sayso.server.keys import Key, Keys, check_features_route
from sayso.server.observe import exchange, observed


def create_app(
    catalog: Catalog,
    settings: Settings,
    record: metrics.Recorder = metrics.discard,
    exposition: Callable[[Key | None], bytes] | None = None,
    fixed_keys: Sequence[Key] = (),
    tracer: Tracer | None = None,
) -> FastAPI:
    """If given, `exposition` returns a key's text of /metrics. `fixed_keys` are accepted beside the key file's."""
    if settings.models:
        # Each model has its own limit, which its replicas apply.
        settings = settings.model_copy(update={"max_images": MAX_IMAGES})
    # The offline variant serves the docs page's scripts itself, so a browser contacts no other host.
    app = FastAPIOffline(
        title="Sayso",
        version=version("sayso"),
        summary="Typed questions about a state, answered with probabilities.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.bodies = Bodies()
    has_keys = settings.api_keys_file or fixed_keys
    app.state.keys = keys = Keys(settings.api_keys_file, fixed_keys, record, strict=False) if has_keys else None
    if keys and settings.api_keys_file:
        keys.reloader.watch()
    guards = [Depends(_Guard(keys))] if keys else []
    handler = RequestHandler(catalog, settings, _decision_log(settings, record))
    for dialect in (systemone, systemone_batch, openai, decide, rerank, feedback):
        app.include_router(dialect.routes(handler), dependencies=guards)
    app.include_router(listing.routes(catalog, settings), dependencies=guards)
    if settings.features_route:
        check_features_route(settings, has_keys=bool(keys))
        app.include_router(features.routes(handler), dependencies=guards)
    if settings.playground:
        app.include_router(playground.routes())
    if exposition:

        @app.get("/metrics", include_in_schema=False, dependencies=guards)
        async def scrape(http: Request) -> PlainTextResponse:
            return PlainTextResponse(exposition(exchange(http.scope).key), media_type="text/plain; version=0.0.4")

    @app.get("/health", summary="Say whether a replica can answer", responses={503: {"model": ErrorBody}})
    async def health() -> Health:
        return await catalog.health()

    _shorten(app)
    for kind in (SaysoError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
    # These wrap Starlette's last error handler, so that a 500 has an id and CORS headers too.
    build_stack, build_document = app.build_middleware_stack, app.openapi
    app.build_middleware_stack = lambda: observed(  # type: ignore[method-assign]
        _with_cors(build_stack(), settings.cors_origins), settings, catalog, tracer
    )
    app.openapi = lambda: _with_request_schemas(build_document())  # type: ignore[method-assign]
    return app


def _decision_log(settings: Settings, record: metrics.Recorder) -> DecisionLog | None:
    if not settings.decision_log:
        return None
    folder, capacity = Path(settings.decision_log).expanduser().absolute(), int(settings.decision_log_gib * 2**30)
    return DecisionLog(folder, capacity, record, with_states=settings.decision_log_states)


def _with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app, origins, ("GET", "POST"), allow_headers=["*"], expose_headers=EXPOSED_HEADERS, allow_private_network=True
    )


class _Guard(HTTPBearer):
    """Routes read their bodies themselves, so this runs before any of a body is read."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(scheme_name=HTTPBearer.__name__, auto_error=False)
        self._keys = keys

    async def __call__(self, request: Request) -> None:
        bearer = await super().__call__(request)
        exchange(request.scope).key = key = self._keys.check(bearer.credentials if bearer else None)
        if request.method == "POST":
            self._keys.spend(key)


def _shorten(app: FastAPI) -> None:
    """Lets the routes that read their own request and write their own response go first, and past FastAPI's steps.

    Those would find nothing to do, and take a tenth of the time that the server spends on a request.
    """

    async def answer(route: APIRoute, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        for guard in route.dependencies:
            await guard.dependency(http)  # type: ignore[misc]
        response = await route.endpoint(http)
        await response(scope, receive, send)

    for route in app.routes[::-1]:
        if isinstance(route, APIRoute) and route.endpoint.__annotations__ == {"http": Request, "return": Response}:
            route.app = partial(answer, route)
            app.routes.remove(route)
            app.routes.insert(0, route)


def _with_request_schemas(document: dict[str, Any]) -> dict[str, Any]:
    system_one = SystemOneRequest, StateRequest, systemone_batch.BatchRequest
    others = DecisionsRequest, decide.DecideRequest, decide.WarmRequest, rerank.RerankRequest
    for request in (*system_one, *others, feedback.FeedbackRequest):
        schema = request.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= {**schema.pop("$defs", {}), schema["title"]: schema}
    return document
