"""What every dialect does between reading its request and writing its response."""

import dataclasses
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel

from sayso.core import decision
from sayso.core.answers import result_origin
from sayso.errors import STATUSES, DeadlineError, EngineError, OverloadedError, SaysoError, UnavailableError
from sayso.operation.settings import Settings
from sayso.server.backend import Answered
from sayso.server.body.image_urls import ImageCollector
from sayso.server.catalog.catalog import Catalog
from sayso.server.catalog.routes import Route
from sayso.server.decision_log.writer import DecisionLog, Sender
from sayso.server.errors import ErrorBody, SchemaErrorBody
from sayso.server.observe import exchange

# The headers of an answer that a page of another origin may read.
EXPOSED_HEADERS = (
    "x-sayso-replica",
    "x-sayso-computed-tokens",
    "x-sayso-cached-tokens",
    "x-sayso-estimated-labels",
    "x-sayso-origin",
    "x-typesafe-request-id",
    "retry-after",
)


def reply(answered: Answered, text: str | bytes) -> Response:
    headers = cost_headers([answered.result])
    if origin := result_origin(answered.result):
        headers["x-sayso-origin"] = _header(origin)
    return Response(text, headers=headers, media_type="application/json")


@lru_cache(256)
def _header(origin: decision.Origin) -> str:
    """The JSON is ASCII on one line, whatever a model is named."""
    return json.dumps(dataclasses.asdict(origin), separators=(",", ":"))


def cost_headers(results: Sequence[decision.Result]) -> dict[str, str]:
    headers = {
        "x-sayso-replica": ",".join(sorted({result.replica for result in results})),
        "x-sayso-computed-tokens": str(sum(result.usage.computed_tokens for result in results)),
        "x-sayso-cached-tokens": str(sum(result.usage.cached_tokens for result in results)),
    }
    if estimated := sum(result.estimated_labels for result in results):
        headers["x-sayso-estimated-labels"] = str(estimated)
    return headers


@dataclass(frozen=True, slots=True)
class RequestHandler:
    """The steps that the dialects share."""

    catalog: Catalog
    settings: Settings
    log: DecisionLog | None = None

    def image_collector(self) -> ImageCollector:
        return ImageCollector(self.settings, self.settings.image_hosts)

    def choose_route(self, http: Request, asked: str | None) -> Route:
        """Every request does this before it is decided. It keeps its route even if the routes change meanwhile."""
        this = exchange(http.scope)
        this.name, this.route = self.catalog.find(asked, this.key)
        this.model = this.route.model
        return this.route

    async def decide(self, http: Request, request: decision.Request) -> Answered:
        [answered] = await self._decide(http, {0: request})
        if isinstance(answered, Answered):
            return answered
        try:
            raise answered
        finally:
            # With the traceback, this name would make a cycle that keeps the body until the garbage collector runs.
            del answered

    async def decide_many(
        self, http: Request, requests: Sequence[decision.Request | SaysoError]
    ) -> list[Answered | SaysoError]:
        """Answers requests that differ only in their states. An error stays in its place."""
        this, keys = exchange(http.scope), http.app.state.keys
        # The first state was paid for when the key was checked.
        limited = [None, *(keys.refusal(this.key) if keys else None for _ in requests[1:])]
        entries = dict(enumerate(refusal or request for refusal, request in zip(limited, requests, strict=True)))
        asked = {at: entry for at, entry in entries.items() if isinstance(entry, decision.Request)}
        found = dict(zip(asked, await self._decide(http, asked) if asked else (), strict=True))
        # Clients retry these statuses, and the alerts count them.
        faults = [each for each in found.values() if isinstance(each, OverloadedError | UnavailableError | EngineError)]
        if faults and not this.answered:
            raise faults[0]
        this.states = len(requests)
        return [entry if isinstance(entry, SaysoError) else found[at] for at, entry in entries.items()]

    async def _decide(self, http: Request, asked: dict[int, decision.Request]) -> list[Answered | SaysoError]:
        """The keys are the states' positions in their batch."""
        this, requests, deadline = exchange(http.scope), list(asked.values()), self.settings.deadline
        assert this.name and this.route
        if (waited := time.monotonic() - this.since) > deadline / 2:
            raise OverloadedError("Reading the request took over half of its deadline. Try again shortly.")
        if this.key or this.trace:
            tenant = {"tenant": this.key.tenant, "low_priority": this.key.low_priority} if this.key else {}
            requests = [request.changed(trace=this.trace, **tenant) for request in requests]
        this.model = this.route.first_model(requests[0])
        outcomes = await self.catalog.decide(this.name, this.route, requests, deadline - waited)
        found: list[Answered | SaysoError] = []
        for at, request, outcome in zip(asked, requests, outcomes, strict=True):
            if isinstance(outcome, decision.Result):
                found.append(answered := Answered(at, request, outcome.model or this.model, outcome))
                this.answered.append(answered)
                if self.log and outcome.probabilities:
                    self.log.add(sender_of(http, this.id), at, answered.model, request, outcome)
            else:
                # A backend knew only the time that was left. A traceback's frames hold the states and the error itself.
                is_late = isinstance(outcome, DeadlineError)
                found.append(DeadlineError.after(deadline) if is_late else outcome.with_traceback(None))
        if this.route.shadow and this.answered and requests[0].operation == "answer":
            self._shadow(http, this.name, this.route.shadow)
        return found

    def _shadow(self, http: Request, route: str, model: str) -> None:
        this = exchange(http.scope)
        sender = sender_of(http, this.id)

        def log(live: Answered, result: decision.Result) -> None:
            if self.log:
                self.log.add(sender, live.index, model, live.request, result, is_shadow=True)

        # The holdings end once the response has been sent.
        this.holdings.callback(self.catalog.shadows.start, route, self.catalog.models[model], this.answered, log)


def sender_of(http: Request, request_id: str) -> Sender:
    this = exchange(http.scope)
    tenant = (this.key.name, this.key.tenant) if this.key else (None, "")
    return Sender(request_id, *tenant, this.client_id, this.name)


def documented(
    request: type[BaseModel], response: type[BaseModel], error: type[BaseModel] = ErrorBody
) -> dict[str, Any]:
    """Returns a route's OpenAPI arguments. FastAPI cannot infer them, because each route reads its own body."""
    schema = {"$ref": f"#/components/schemas/{request.__name__}"}
    errors = {status: {"model": error} for status, _ in STATUSES.values()}
    return {
        "response_model": response,
        # The other dialects answer a broken schema with a 400.
        "responses": errors | {422: {"model": SchemaErrorBody}} if error is ErrorBody else errors,
        "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}},
    }
