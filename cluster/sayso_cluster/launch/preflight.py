"""Checks that run before Ray starts, so that a mistake fails in seconds with a one-line message."""

import socket
import tempfile
from pathlib import Path

from sayso.client.transport import is_loopback
from sayso.errors import ResourceError, SettingsError
from sayso.operation.settings import Settings
from sayso.runtime.engines import hardware
from sayso.runtime.engines.placement import check_memory, place
from sayso.runtime.formats.planner import Checkpoint
from sayso.runtime.replica import precision
from sayso.server import keys
from sayso.server.catalog import routes
from sayso.server.decision_log import lines
from sayso_cluster import head
from sayso_cluster.launch import haproxy
from sayso_cluster.sizing import check_gpus, size

_SHORTEST_TOKEN = 32


def check_settings(settings: Settings) -> None:
    haproxy.check(settings)
    check_head(settings)
    if settings.metrics_port:
        check_metrics_port(settings, settings.metrics_port)
    check_keys(settings)
    if settings.models:
        routes.parse(
            Path(settings.routes_file).expanduser() if settings.routes_file else {},
            settings.models,
            settings.default_model,
        )
    if settings.ray_address:
        check_ray_address(settings.ray_address)
    else:
        listen(settings.host, settings.port).close()
        if settings.decision_log:
            check_decision_log(Path(settings.decision_log).expanduser())


def check_head(settings: Settings) -> None:
    if not settings.head:
        if not settings.head_replicas:
            raise SettingsError("Setting head_replicas needs head, the address at which other hosts join.")
        return
    if settings.ray_address:
        raise SettingsError("Setting head is for a Ray that Sayso starts, so it cannot go with ray_address.")
    if settings.max_gateways:
        raise SettingsError("Setting max_gateways cannot go with head, where gateways is the count for each host.")
    if settings.host != "0.0.0.0":
        raise SettingsError("With head, every host serves the API at its own address. Pass --host 0.0.0.0.")
    if (address := head.split(settings.head))[1] in (settings.port, settings.metrics_port):
        raise SettingsError(f"Setting head needs a port of its own, and not {address[1]}.")
    if len(head.token()) < _SHORTEST_TOKEN:
        raise SettingsError(
            f"The cluster's token lets its holder run code, so it needs at least {_SHORTEST_TOKEN} characters. "
            "Write one with `openssl rand -hex 32`."
        )
    with listen(*address, "--head") as listener:
        if is_loopback(found := listener.getsockname()[0]) or found == "0.0.0.0":
            raise SettingsError(f"Setting head should be the address at which other hosts reach this one, not {found}.")


def check_decision_log(folder: Path) -> None:
    try:
        lines.make_key(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SettingsError(f"Setting decision_log: cannot write in {folder} ({error.strerror or error}).") from None


def check_keys(settings: Settings) -> None:
    fixed = keys.from_environment()
    keys.check_features_route(settings, has_keys=bool(fixed or settings.api_keys_file))
    if settings.api_keys_file:
        keys.Keys(settings.api_keys_file, fixed)
    elif not (fixed or is_loopback(settings.host) or settings.allow_no_key):
        raise SettingsError(
            f"On {settings.host}, anyone who reaches this machine could use the model. Set {keys.VARIABLE} or "
            "--api-keys-file, or pass --allow-no-key."
        )


def listen(host: str, port: int, flags: str = "--port or --host") -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise ResourceError(f"Cannot listen on {host}, port {port}: {reason}. Choose another {flags}.") from None


def check_metrics_port(settings: Settings, port: int) -> None:
    if settings.ray_address:
        raise SettingsError("Setting metrics_port is for a Ray that Sayso starts. A running one keeps its own.")
    if port == settings.port:
        raise SettingsError(f"Settings port and metrics_port are both {port}.")
    listen("127.0.0.1", port, "--metrics-port").close()


def check_ray_address(address: str) -> None:
    """Fails at once on an address that Ray itself would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise SettingsError(f"Setting ray_address should be the head node's HOST:PORT, not {address}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise ResourceError(f"Cannot join Ray at {address}: {error.strerror or error}.") from None


def fit_to_machine(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Sizes the cluster for this machine, and checks its GPUs and memory."""
    if settings.is_remote:
        return size(settings, 0, len(hardware.cores()))
    on_cpu = {"device": "cpu"} if settings.gpus_per_replica == 0 and hardware.gpu_count() else {}
    loading = precision.for_checkpoint(settings.model_copy(update=on_cpu), checkpoint)
    placement = place(loading, checkpoint.weights)
    gpus = hardware.gpu_count() if placement.device == "cuda" else 0
    settings = size(settings, gpus, len(hardware.cores()))
    check_gpus(settings, gpus)
    replicas = settings.replica_bounds[1]
    copies = min(replicas, max(1, int(1 / settings.gpus_per_replica))) if settings.gpus_per_replica else replicas
    check_memory(checkpoint.weights, loading, placement, copies)
    return settings.model_copy(update={"engine": placement.engine})
