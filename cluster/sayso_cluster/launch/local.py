"""Starts or joins Ray, and keeps it from contacting any host outside the cluster. Every start goes through here."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from sayso.client.transport import is_loopback
from sayso.errors import ResourceError, one_line
from sayso_cluster.head import SILENCE_SECONDS, TOKEN_VARIABLE, token
from sayso_cluster.launch import folders
from sayso_cluster.launch.dead_actors import ending_dead_actors
from sayso_cluster.launch.haproxy import local_environment

# Requests pass through the object store only when they are large, and only briefly.
OBJECT_STORE_BYTES = 2**29
_REAL_HOME = "RAY_WORKER_HOME"
# How long the other hosts go on answering while the head is silent.
_HEADLESS_SECONDS = 600
_ACROSS_HOSTS = {
    # Ray gives a node up after so many checks, which take 13 s each, and a proxy after three.
    "RAY_health_check_failure_threshold": str(round(SILENCE_SECONDS / 13)),
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": str(SILENCE_SECONDS // 3),
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": str(SILENCE_SECONDS // 3),
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.5",
    # A connection that is closed during a silence would count as a failed check afterwards.
    "RAY_grpc_keepalive_timeout_ms": str(1000 * SILENCE_SECONDS),
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(_HEADLESS_SECONDS),
    # By default a host that leaves waits 30 s for its idle proxy.
    "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1",
}


@dataclass(frozen=True, slots=True)
class LocalRay:
    logs: Path
    # By name, the processes that Ray cannot replace.
    vital: dict[str, psutil.Process]

    def check(self) -> None:
        for name, process in self.vital.items():
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    continue
            raise ResourceError(f"Ray's {name} process has died, perhaps for lack of memory. Logs: {self.logs}")


def _prepare(*, loopback: bool) -> None:
    """Sets the variables that Ray reads when it is imported."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}
    # Otherwise a call that one of Serve's threads makes during the shutdown starts a new Ray, with Ray's defaults.
    environment["RAY_ENABLE_AUTO_CONNECT"] = "0"
    if loopback:
        # Despite its name, this keeps the node's address at 127.0.0.1 on every system, unless it is given one.
        # Ray would otherwise look for its address on the route to a public name server.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in environment.items()):
        raise RuntimeError("Ray was imported before sayso_cluster.launch.local could keep it on loopback.")
    os.environ.update(environment)
    # Under `uv run`, Ray would otherwise upload the working folder and build an environment for each worker.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    # Without this, a frozen replica keeps its GPU for the minute that it is given to drain.
    os.environ["RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS"] = "1"
    # With port reuse, a second server would silently share a taken port.
    os.environ["SERVE_SOCKET_REUSE_PORT_ENABLED"] = "0"


def node_environment(private: Path, *, haproxy: bool, across_hosts: bool) -> dict[str, str]:
    """Returns the variables of a Ray node that Sayso starts, and writes its token into the `private` folder."""
    _prepare(loopback=True)
    # Some of Ray's ports listen on every interface, so they need a token. Prometheus can be given the operator's.
    is_given = across_hosts or os.environ.get(TOKEN_VARIABLE)
    (private / "token").write_text(token() if is_given else secrets.token_hex(32))
    return {
        "RAY_AUTH_MODE": "token",
        TOKEN_VARIABLE: str(private / "token"),
        _REAL_HOME: str(Path.home()),
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "sayso_cluster.gateway.proxy.prepare_local",
        # Ray replaces a dead proxy after three checks, which by default are 10 s apart.
        "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.1",
        # By default a frozen proxy lives for 5 s after Ray has given it up. Its replacement would find the ports taken.
        "RAY_kill_worker_timeout_milliseconds": "100",
        # By default Ray lowers its workers' priority, and any other program, a client too, would hold up the answers.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        # With that callback, port reuse only lets Ray's proxy take a port that has just been closed.
        **(local_environment(private) if haproxy else {"SERVE_SOCKET_REUSE_PORT_ENABLED": "1"}),
        **(_ACROSS_HOSTS if across_hosts else {}),
    }


def _quiet(verbose: bool) -> dict[str, Any]:
    return {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.ERROR}


@contextmanager
def start_ray(
    *,
    cpus: int,
    gpus: int = 0,
    resources: dict[str, float] | None = None,
    haproxy: bool = False,
    metrics_port: int | None = None,
    address: str | None = None,
    verbose: bool = False,
) -> Iterator[LocalRay]:
    """Runs Ray on loopback, or at `address` for other hosts to join. No process of it outlives the block."""
    with folders.private_folder() as private:
        earlier = set(psutil.Process().children(recursive=True))
        # Ray's head asks cloud metadata addresses where it runs, even with usage statistics off,
        # unless it finds this file in its home.
        (private / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(node_environment(private, haproxy=haproxy, across_hosts=bool(address)))
        import ray

        # This checks its patches here. A failure in one of Ray's workers would only make Ray start another.
        from sayso_cluster.gateway import proxy

        home = str(Path.home())
        # Each host puts in its own.
        runtime_env: dict[str, Any] = {"env_vars": {"HOME": f"${{{_REAL_HOME}}}"}}
        if haproxy:
            runtime_env["worker_process_setup_hook"] = f"{proxy.__name__}.prepare_local_haproxy"
        try:
            os.environ["HOME"] = str(private)
            try:
                context: Any = ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    resources=resources,
                    include_dashboard=False,
                    _node_ip_address=address,
                    _metrics_export_port=metrics_port,
                    object_store_memory=OBJECT_STORE_BYTES,
                    runtime_env=runtime_env,
                    **_quiet(verbose),
                )
            except Exception as error:
                raise ResourceError(f"Ray did not start: {one_line(error)}") from error
            finally:
                os.environ["HOME"] = home
            started = {process.name(): process for process in set(psutil.Process().children()) - earlier}
            vital = {name: process for name, process in started.items() if name in ("gcs_server", "raylet")}
            session = Path(context["session_dir"])
            with folders.session_folder(session), ending_dead_actors(context["node_id"], vital["raylet"]):
                yield LocalRay(session / "logs", vital)
        finally:
            # They are listed first, because an engine's processes are no longer ours once their replica has gone.
            ours = set(psutil.Process().children(recursive=True)) - earlier
            try:
                ray.shutdown()
            finally:
                end(ours)


def end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


@contextmanager
def join_ray(address: str, *, verbose: bool = False) -> Iterator[None]:
    """Connects to a running cluster. Its token comes from Ray's own RAY_AUTH_* variables."""
    _prepare(loopback=is_loopback(address.rpartition(":")[0]))
    import ray

    try:
        ray.init(address=address, **_quiet(verbose))
    except Exception as error:
        raise ResourceError(f"Cannot join Ray at {address}: {one_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()
