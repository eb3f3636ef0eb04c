"""One process that loads the models and answers HTTP."""

import asyncio
import gc
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import prometheus_client
import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from sayso.core.decision import Outcome, Provenance, Request, Result
from sayso.core.saved import SavedQuestion
from sayso.errors import EngineError, UnavailableError
from sayso.operation import metrics
from sayso.operation.settings import DRAIN_SECONDS, Settings
from sayso.operation.tracing import tracer_for
from sayso.runtime.calibration.source import followed_file
from sayso.runtime.engines.base import Export
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from sayso.server import keys
from sayso.server.app import create_app
from sayso.server.backend import Health, Served
from sayso.server.catalog.catalog import Catalog
from sayso.server.catalog.failures import Absent, Failures
from sayso.server.connection import Connection
from sayso.server.standalone.exporter import Exporter

# Longer than the SDKs keep an idle connection.
_KEEP_ALIVE_SECONDS = 90
# It is told, by model, why each one that failed did not load.
OnReady = Callable[[Mapping[str, str]], None]


class LocalBackend:
    """The API's `Backend` when there is no cluster."""

    def __init__(self, replica: Replica, record: metrics.Recorder) -> None:
        self._replica, self._record = replica, record

    async def decide(self, requests: Sequence[Request], seconds: float) -> list[Outcome]:
        began, outcomes = time.perf_counter(), await self._replica.decide(requests, seconds)
        if len(outcomes) == 1 and isinstance(outcomes[0], Result):
            metrics.record_routing(self._record, outcomes[0], time.perf_counter() - began, "home")
        else:
            self._record(metrics.ROUTED, sum(isinstance(outcome, Result) for outcome in outcomes), "home")
        return outcomes

    async def provenance(self) -> Provenance:
        return self._replica.provenance

    async def questions(self) -> list[SavedQuestion]:
        return self._replica.questions()

    async def health(self) -> Health:
        try:
            return Health(status="ok", backend=(await self._replica.describe()).engine)
        except EngineError as error:
            raise UnavailableError(str(error)) from None


def serve(settings: Settings, listen: Callable[[], socket.socket], on_ready: OnReady) -> None:
    """Returns after Ctrl-C or SIGTERM, once the requests in flight are answered."""
    # asyncio.run would hold Ctrl-C back until the model has loaded.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        loop.run_until_complete(_run(settings, listen, on_ready))
    finally:
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        loop.close()


async def _load(name: str, settings: Settings, record: metrics.Recorder, stack: ExitStack) -> LocalBackend:
    replica = await Replica.load(settings, Limits.for_server(settings.deadline), record=record, export=Export(name))
    stack.callback(replica.close)
    replica.start_reports(settings.traces_url)
    if file := followed_file(settings.calibration):
        await replica.reloader.start(file, strict=False)
    return LocalBackend(replica, record)


async def _run(settings: Settings, listen: Callable[[], socket.socket], on_ready: OnReady) -> None:
    exporter, failures, models = Exporter(), Failures(settings), {}
    with ExitStack() as stack:
        for name, own in settings.catalog.items():
            models[name] = Served(Absent(name), record := exporter.recorder(name))
            with failures.of(name):
                models[name] = Served(await _load(name, own, record, stack), record)
        catalog = Catalog(models, settings, record := exporter.recorder(settings.name))
        stack.callback(catalog.close)
        if settings.routes_file:
            await catalog.reloader.start(Path(settings.routes_file).expanduser(), strict=True)
        if tracer := tracer_for(settings.traces_url, "sayso-gateway"):
            stack.callback(tracer.close)
        app = create_app(catalog, settings, record, exporter.exposition, keys.from_environment(), tracer)
        if settings.metrics_port:
            prometheus_client.start_http_server(settings.metrics_port, "127.0.0.1", exporter.registry)
        config = uvicorn.Config(
            app,
            http=_CancellingConnection,
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        # A full collection would walk every object of the libraries, while all requests wait.
        gc.freeze()
        # By default the requests in flight start collections all the time. Full ones stay about as frequent.
        gc.set_threshold(10_000, 2, 2)
        listener = listen()
        on_ready(failures.causes)
        # uvicorn raises the signal again once it has drained.
        with suppress(KeyboardInterrupt):
            await uvicorn.Server(config).serve([listener])


class _CancellingConnection(Connection):
    """Cancels a request when its client leaves, as Ray does. uvicorn would let the work run on."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._request: asyncio.Task[Any] | None = None
        self.app = partial(self._answer, self.app)

    async def _answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._request = asyncio.current_task()
        with suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.pipeline:
            # uvicorn stops reading after a large body, and would not see the client leave.
            self.flow.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._request:
            self._request.cancel()
