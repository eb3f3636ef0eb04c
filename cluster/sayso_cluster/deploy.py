"""Runs the application on the Ray that this process is connected to, and watches it start."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ray import serve
from ray.serve.schema import ApplicationStatusOverview

from sayso.errors import EngineError, ResourceError, one_line
from sayso.settings import DRAIN_SECONDS, Settings
from sayso_cluster.app import ENGINE, GATEWAY

NAME = "sayso"
_CLOSE_SECONDS = 10
_LOGGING = {"enable_access_log": False}
_OUR_ERROR = re.compile(r"^sayso\.errors\.\w+: (.+)", re.MULTILINE)
_ANY_ERROR = re.compile(r"\b\w*(?:Error|Exception): (.+)")
_NO_MEMORY = re.compile(r"out of memory|OutOfMemory|low on memory|OOM|memory pressure", re.IGNORECASE)


@contextmanager
def deployed(
    application: serve.Application,
    settings: Settings,
    report: Callable[[str], None],
    logs: Path | None,
    verbose: bool,
) -> Iterator[None]:
    """Enters when every replica has answered a question. Leaving lets requests in flight finish."""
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
                f"Cannot serve on {settings.host}, port {settings.port}: {_cause(str(error))}"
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
    """Serve's own drain removes the route first, so that new requests would get a 404, which no client retries."""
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
            _raise_if_failed(status, logs)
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


def _raise_if_failed(status: ApplicationStatusOverview, logs: Path | None) -> None:
    """Stops at the first failure. Ray's retries would take minutes to fail in the same way."""
    messages = [d.message for d in status.deployments.values() if "failed to start" in d.message]
    if not messages and status.status != "DEPLOY_FAILED":
        return
    message = messages[0] if messages else status.message
    cause = _cause(message)
    if logs and "root cause above" in cause:
        cause = f"vLLM did not start: {_first_logged_error(logs) or 'its process died, perhaps for lack of memory'}"
    if _NO_MEMORY.search(cause) or (not _OUR_ERROR.search(message) and _NO_MEMORY.search(message)):
        cause = f"Too little memory: {cause}"
    raise EngineError(f"A replica did not start. {cause.rstrip('.')}." + (f" Logs: {logs}" if logs else ""))


def _cause(traceback: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", traceback)
    found = _OUR_ERROR.findall(text) or _ANY_ERROR.findall(text)
    return one_line(Exception(found[-1] if found else text))


def _first_logged_error(logs: Path) -> str | None:
    """vLLM's own processes write why they failed to the replica's standard error, and nowhere else."""
    for file in sorted(logs.glob("worker-*.err")):
        for line in file.read_text(errors="replace").splitlines():
            if " ERROR " in line and (match := _ANY_ERROR.search(line)):
                return match[1]
    return None
