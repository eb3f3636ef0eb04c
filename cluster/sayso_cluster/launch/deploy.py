"""Runs the application on the Ray that this process is connected to, and watches it start."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ApplicationStatusOverview

from sayso.errors import EngineError, ResourceError
from sayso.settings import DRAIN_SECONDS, Settings
from sayso_cluster.app import ENGINE, GATEWAY
from sayso_cluster.launch import failures

NAME = "sayso"
_CLOSE_SECONDS = 10
_WATCH_SECONDS = 2
_LOGGING = {"enable_access_log": False}


@contextmanager
def deployed(
    application: serve.Application,
    settings: Settings,
    report: Callable[[str], None],
    logs: Path | None,
    verbose: bool,
) -> Iterator[None]:
    """The block starts once every replica has answered a question. At its end, requests in flight may finish."""
    if not verbose:
        logging.getLogger("ray.serve").addFilter(lambda record: False)
    if others := list(serve.status().applications):
        raise ResourceError(
            f"This Ray cluster already serves {', '.join(others)}. Remove that first, or add "
            "sayso_cluster.app:build to its Serve config."
        )
    try:
        try:
            serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=_LOGGING)
        except Exception as error:
            raise ResourceError(
                f"Cannot serve on {settings.host}, port {settings.port}: {failures.cause(str(error))}"
            ) from error
        target = serve.RunTarget(application, name=NAME, logging_config=_LOGGING)
        serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
        _wait(report, logs)
        yield
        # In HAProxy mode a handle works only on an event loop.
        asyncio.run(_drain())
    finally:
        # A local Ray is about to be ended whole, which is quicker than stopping half-started replicas.
        if settings.ray_address:
            serve.shutdown()


async def _drain() -> None:
    """Replaces Serve's own drain, which removes the route first. New requests would get a 404, and not retry."""
    for deployment, method, seconds in ((GATEWAY, "drain", DRAIN_SECONDS), (ENGINE, "close", _CLOSE_SECONDS)):
        if _has_replicas(deployment):
            with suppress(TimeoutError):
                calls = serve.get_deployment_handle(deployment, NAME).broadcast(method)
                await calls.results_async(timeout_s=seconds, return_exceptions=True)
    # The last answers are still on their way through the proxy.
    await asyncio.sleep(0.5)


def _has_replicas(deployment: str) -> bool:
    status = serve.status().applications.get(NAME)
    states = status.deployments[deployment].replica_states if status and deployment in status.deployments else {}
    return any(state == "RUNNING" for state in states)


def _wait(report: Callable[[str], None], logs: Path | None) -> None:
    while (status := serve.status().applications.get(NAME)) is None or not _is_ready(status):
        if status:
            # Ray's retries would take minutes to fail in the same way.
            if failure := failures.start_failure(status, logs):
                raise EngineError(f"A replica did not start. {failure}")
            if engine := status.deployments.get(ENGINE):
                states = engine.replica_states
                ready = sum(count for state, count in states.items() if state == "RUNNING")
                if states:
                    report(f"Loading the model: {ready} of {sum(states.values())} replicas ready")
        time.sleep(0.25)


def _is_ready(status: ApplicationStatusOverview) -> bool:
    """A controller that has been restarted says RUNNING while the replicas still load."""
    states = [state for deployment in status.deployments.values() for state in deployment.replica_states]
    return status.status == "RUNNING" and bool(states) and all(state == "RUNNING" for state in states)


@contextmanager
def reporting_restarts(warn: Callable[[str], None], logs: Path | None) -> Iterator[None]:
    """Watches from a thread, because asking for Serve's status blocks while Ray is down."""
    stopped = threading.Event()
    threading.Thread(target=_report_restarts, args=(warn, logs, stopped), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _report_restarts(warn: Callable[[str], None], logs: Path | None, stopped: threading.Event) -> None:
    """Says why a replica cannot start, once for each cause, and when all are ready again."""
    said = None
    while not stopped.wait(_WATCH_SECONDS):
        try:
            status = serve.status().applications.get(NAME)
        except RayError:
            # Ray is restarting Serve's controller.
            continue
        if status and _is_ready(status):
            if said:
                warn("Every replica is ready again.")
            said = None
        elif status and (failure := failures.start_failure(status, logs)) not in (None, said):
            warn(f"A replica did not start, and Ray will try again. {failure}")
            said = failure
