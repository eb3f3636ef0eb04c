"""Starts or joins Ray, and keeps it from contacting any other host. Every local start goes through here."""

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
from sayso_cluster.launch import folders
from sayso_cluster.launch.dead_actors import ending_dead_actors
from sayso_cluster.launch.haproxy import local_environment

# Requests pass through the object store only when they are large, and only briefly.
_OBJECT_STORE_BYTES = 2**29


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
        # Despite its name, this keeps the node's address at 127.0.0.1 on every system.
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


def _token() -> str:
    """Returns the operator's token, which Prometheus can be given too, or else a new one."""
    if not (path := os.environ.get("RAY_AUTH_TOKEN_PATH")):
        return secrets.token_hex(32)
    try:
        if token := Path(path).read_text().strip():
            return token
    except (OSError, ValueError) as error:
        raise ResourceError(f"Cannot read RAY_AUTH_TOKEN_PATH: {one_line(error)}") from None
    raise ResourceError(f"RAY_AUTH_TOKEN_PATH names {path}, which is empty.")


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
    verbose: bool = False,
) -> Iterator[LocalRay]:
    """Runs a one-node Ray on loopback. No process of it outlives the block."""
    _prepare(loopback=True)
    os.environ["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"] = "sayso_cluster.gateway.proxy.prepare_local"
    # Ray replaces a dead proxy after three checks, which by default are 10 s apart.
    os.environ["RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S"] = "0.1"
    # By default a frozen proxy lives for 5 s after Ray has given it up. Its replacement would find the ports taken.
    os.environ["RAY_kill_worker_timeout_milliseconds"] = "100"  # noqa: SIM112
    # By default Ray lowers its workers' priority, and any other program, a client too, would hold up the answers.
    os.environ.setdefault("RAY_worker_niceness", "0")
    if not haproxy:
        # With that callback, this only lets Ray's proxy take a port that has just been closed.
        os.environ["SERVE_SOCKET_REUSE_PORT_ENABLED"] = "1"
    with folders.private_folder() as private:
        earlier = set(psutil.Process().children(recursive=True))
        # Ray asks cloud metadata addresses where it runs, even with usage statistics off,
        # unless it finds this file in its home.
        (private / "ray_bootstrap_config.yaml").write_text("{}")
        # Some of Ray's ports listen on every interface, so they need a token.
        (private / "token").write_text(_token())
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(private / "token"))
        if haproxy:
            os.environ.update(local_environment(private))
        import ray

        # This checks its patches here. A failure in one of Ray's workers would only make Ray start another.
        from sayso_cluster.gateway import proxy

        home = str(Path.home())
        runtime_env: dict[str, Any] = {"env_vars": {"HOME": home}}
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
                    _metrics_export_port=metrics_port,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env=runtime_env,
                    **_quiet(verbose),
                )
            except Exception as error:
                raise ResourceError(f"Ray did not start: {one_line(error)}") from error
            finally:
                os.environ["HOME"] = home
            started = {process.name(): process for process in set(psutil.Process().children()) - earlier}
            vital = {name: process for name, process in started.items() if name in ("gcs_server", "raylet")}
            with folders.session_folder(session := Path(context["session_dir"])), ending_dead_actors(vital["raylet"]):
                yield LocalRay(session / "logs", vital)
        finally:
            # They are listed first, because an engine's processes are no longer ours once their replica has gone.
            ours = set(psutil.Process().children(recursive=True)) - earlier
            try:
                ray.shutdown()
            finally:
                _end(ours)


def _end(processes: set[psutil.Process]) -> None:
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
