"""Each request's id, metrics and log line."""

import asyncio
import json
import os
import re
import secrets
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sayso.core.answers import confidence, worded
from sayso.operation import metrics
from sayso.operation.settings import Settings
from sayso.operation.tracing import Attributes, Tracer
from sayso.server.backend import Answered
from sayso.server.catalog.catalog import Catalog
from sayso.server.catalog.routes import Route
from sayso.server.keys import Key

_KEY = "sayso.exchange"
CLIENT_LEFT = 499
_PLAIN_ID = re.compile(rb"\w[\w.:=+/-]{0,127}")


@dataclass(slots=True)
class Exchange:
    """One request and its response, as the routes and the error handler record them."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    # The id that the client or a proxy gave the request in x-request-id.
    client_id: str | None = None
    # The deadline counts from the request's arrival, or from the end of a large body.
    since: float = field(default_factory=time.monotonic)
    status: int = 500
    error: str | None = None
    # Only a batch has a number of states.
    states: int | None = None
    answered: list[Answered] = field(default_factory=list)
    # The model or route that the request named, and what that name stood for then.
    name: str | None = None
    route: Route | None = None
    # The model that was asked first.
    model: str | None = None
    trace: str | None = None
    # A System One body came to another dialect's route.
    is_system_one: bool = False
    key: Key | None = None
    # Its JSON is too large to be checked on the event loop.
    is_large: bool = False
    # Its share of the gateway's memory, in bytes.
    held: int = 0
    # These are released once the response has been sent.
    holdings: ExitStack = field(default_factory=ExitStack)

    @property
    def failed_states(self) -> int:
        return self.states - len(self.answered) if self.states else 0


def exchange(scope: Scope) -> Exchange:
    found: Exchange = scope[_KEY]
    return found


def observed(app: ASGIApp, settings: Settings, catalog: Catalog, tracer: Tracer | None) -> ASGIApp:
    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        scope[_KEY] = this = Exchange(client_id=_client_id(scope))
        began, is_sent, span = time.perf_counter(), False, None
        if tracer and scope["method"] == "POST":
            span, this.trace = tracer.begin_request(_header(scope, b"traceparent").decode("latin-1"))

        async def send_tagged(message: Message) -> None:
            nonlocal is_sent
            if message["type"] == "http.response.start":
                this.status, is_sent = message["status"], True
                message["headers"] = [*message.get("headers", ()), (b"x-typesafe-request-id", this.id.encode())]
            await send(message)

        try:
            await app(scope, receive, send_tagged)
        except asyncio.CancelledError:
            if not is_sent:
                this.status, this.error = CLIENT_LEFT, "client_left"
            raise
        finally:
            this.holdings.close()
            # An idle connection keeps its last scope, which must not keep the states.
            del scope[_KEY]
            # This is the route's own path, never one that a client made up.
            route, seconds = getattr(scope.get("route"), "path", "other"), time.perf_counter() - began
            _record(catalog, this, route, seconds)
            if tracer and span:
                tracer.end_request(span, f"POST {route}", _attributes(this), this.error if this.status >= 500 else None)
            if this.status >= 500 or (settings.log_requests and route not in ("/health", "/metrics")):
                # Ray may replace sys.stderr with a logger that wraps and holds back each line.
                with suppress(OSError):
                    os.write(2, _line(this, route, seconds).encode())

    return observe


def _client_id(scope: Scope) -> str | None:
    """Anything but a plain id is left out, so that this header cannot carry a client's text into a log."""
    return value.decode() if _PLAIN_ID.fullmatch(value := _header(scope, b"x-request-id")) else None


def _header(scope: Scope, wanted: bytes) -> bytes:
    return next((value for name, value in scope["headers"] if name == wanted), b"")


def _attributes(this: Exchange) -> Attributes:
    found = {"sayso.request_id": this.id, "http.response.status_code": this.status, "sayso.asked": this.name}
    found["sayso.tenant"] = this.key and this.key.name
    return {name: value for name, value in found.items() if isinstance(value, str | int)}


def _record(catalog: Catalog, this: Exchange, route: str, seconds: float) -> None:
    record = catalog.recorder(this.model)
    record(metrics.REQUESTS, 1, route, str(this.status), this.error or "none")
    if this.status < 400:
        record(metrics.REQUEST_SECONDS, seconds, route)
    if this.states:
        record(metrics.FAILED_STATES, this.failed_states)
    counts: Counter[tuple[str, metrics.Metric, str]] = Counter()
    for each in this.answered:
        result = each.result
        for question, p, verdict in zip(
            worded(each.request, result), result.probabilities, result.verdicts, strict=True
        ):
            model = verdict.model or each.model
            catalog.recorder(model)(metrics.CONFIDENCE, confidence(question.kind, p), question.kind)
            counts[model, metrics.QUESTIONS, question.kind] += 1
            counts[model, metrics.FITTED_QUESTIONS, (verdict.fit or "none").partition(":")[0]] += 1
        if this.key and (tenant := this.key.name):
            for part in result.parts or [result]:
                catalog.recorder(part.model)(metrics.TENANT_TOKENS, part.usage.input_tokens, tenant, "input")
                catalog.recorder(part.model)(metrics.TENANT_TOKENS, part.usage.computed_tokens, tenant, "computed")
    for (model, metric, label), count in counts.items():
        catalog.recorder(model)(metric, count, label)


def _line(this: Exchange, route: str, seconds: float) -> str:
    """Returns the log line. It has no error message, because that may quote what a client wrote."""
    fields: dict[str, object] = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "level": "error" if this.status >= 500 else "info",
        "request_id": this.id,
        "route": route,
        "status": this.status,
        "error": this.error,
        "ms": round(1000 * seconds, 1),
    }
    if this.client_id:
        fields["client_request_id"] = this.client_id
    if this.key and this.key.name:
        fields["tenant"] = this.key.name
    if this.model:
        models = {verdict.model or each.model: None for each in this.answered for verdict in each.result.verdicts}
        fields["model"] = ",".join(models) or this.model
    if this.name != this.model:
        fields["model_route"] = this.name
    if this.states:
        fields |= {"states": this.states, "failed_states": this.failed_states}
    if results := [each.result for each in this.answered]:
        fields |= {
            "replica": ",".join(sorted({result.replica for result in results})),
            "questions": sum(len(result.probabilities) for result in results),
            "computed_tokens": sum(result.usage.computed_tokens for result in results),
            "cached_tokens": sum(result.usage.cached_tokens for result in results),
        }
        if fit_ids := {verdict.fit_id for result in results for verdict in result.verdicts if verdict.fit_id}:
            fields["fit_ids"] = sorted(fit_ids)
    return json.dumps(fields) + "\n"
