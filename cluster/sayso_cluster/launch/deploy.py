"""Runs the applications on the Ray that this process is connected to, and watches them start."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ApplicationStatusOverview

from sayso.errors import EngineError, ResourceError
from sayso.operation.settings import DRAIN_SECONDS, Settings
from sayso.server.catalog.failures import Failures
from sayso_cluster import names
from sayso_cluster.launch import failures
from sayso_cluster.launch.watching import every

_CLOSE_SECONDS = 10
_WATCH_SECONDS = 2
_LOGGING = {"enable_access_log": False}


@contextmanager
def deployed(
    applications: Mapping[str, serve.Application],
    settings: Settings,
    report: Callable[[str], None],
    logs: Path | None,
    verbose: bool,
    failed: Failures,
) -> Iterator[None]:
    """The block starts once every replica has answered a question, except those of the models that join `failed`.

    At its end, requests in flight may finish.
    """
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
        options: dict[str, Any] = {"logging_config": _LOGGING, "external_scaler_enabled": bool(settings.head)}
        targets = [
            serve.RunTarget(each, name, "/" if name == names.APPLICATION else None, **options)
            for name, each in applications.items()
        ]
        serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
        _wait(applications, report, logs, failed)
        yield
        # In HAProxy mode a handle works only on an event loop.
        asyncio.run(_drain(applications))
    finally:
        # A local Ray is about to be ended whole, which is quicker than stopping half-started replicas.
        if settings.ray_address:
            serve.shutdown()


async def _drain(applications: Collection[str]) -> None:
    """Replaces Serve's own drain, which removes the route first. New requests would get a 404, and not retry."""
    closings = [(application, names.ENGINE, "close", _CLOSE_SECONDS) for application in applications]
    for application, deployment, method, seconds in [
        (names.APPLICATION, names.GATEWAY, "drain", DRAIN_SECONDS),
        *closings,
    ]:
        if _has_replicas(application, deployment):
            with suppress(TimeoutError):
                calls = serve.get_deployment_handle(deployment, application).broadcast(method)
                await calls.results_async(timeout_s=seconds, return_exceptions=True)
    # The last answers are still on their way through the proxy.
    await asyncio.sleep(0.5)


def _has_replicas(application: str, deployment: str) -> bool:
    status = serve.status().applications.get(application)
    states = status.deployments[deployment].replica_states if status and deployment in status.deployments else {}
    return any(state == "RUNNING" for state in states)


def _wait(applications: Collection[str], report: Callable[[str], None], logs: Path | None, failed: Failures) -> None:
    while True:
        known, states = serve.status().applications, Counter[str]()
        statuses = {name: known.get(name) for name in applications if names.model_of(name) not in failed.causes}
        if all(status and _is_ready(status) for status in statuses.values()):
            return
        for name, status in statuses.items():
            # Ray's retries would take minutes to fail in the same way.
            if status and (failure := failures.start_failure(status, logs)):
                with failed.of(model) if (model := names.model_of(name)) else nullcontext():
                    raise EngineError(f"A replica did not start. {failure}")
            elif status and (engine := status.deployments.get(names.ENGINE)):
                states.update(engine.replica_states)
        if states:
            ready = sum(count for state, count in states.items() if state == "RUNNING")
            report(f"Loading the model: {ready} of {states.total()} replicas ready")
        time.sleep(0.25)


def _is_ready(status: ApplicationStatusOverview) -> bool:
    """A controller that has been restarted says RUNNING while the replicas still load."""
    states = [state for deployment in status.deployments.values() for state in deployment.replica_states]
    return status.status == "RUNNING" and bool(states) and all(state == "RUNNING" for state in states)


def reporting_restarts(
    warn: Callable[[str], None], logs: Path | None, failed: Mapping[str, str]
) -> AbstractContextManager[None]:
    """Says why a replica cannot start, once for each cause, and when all are ready again."""
    said = {names.application(model): cause for model, cause in failed.items()}

    def look() -> None:
        # Ray may be restarting Serve's controller.
        with suppress(RayError):
            for name, status in serve.status().applications.items():
                whose = f" of {model}" if (model := names.model_of(name)) else ""
                if _is_ready(status):
                    if said.pop(name, None):
                        warn(f"Every replica{whose} is ready again.")
                elif (failure := failures.start_failure(status, logs)) and not said.get(name, "").endswith(failure):
                    warn(f"A replica{whose} did not start, and Ray will try again. {failure}")
                    said[name] = failure

    return every(_WATCH_SECONDS, look)
