"""On a head: lets hosts join, and gives each one its gateways and replicas."""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import ray
from cachetools.func import ttl_cache
from ray.exceptions import RayError
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client

from sayso.operation.settings import ModelSettings, Settings
from sayso.runtime.calibration.source import followed_file
from sayso.runtime.formats.planner import Checkpoint
from sayso_cluster import head, names
from sayso_cluster.app import pin_model
from sayso_cluster.launch import haproxy
from sayso_cluster.launch.head_server import answering
from sayso_cluster.launch.watching import every
from sayso_cluster.sizing import fills_hosts, remark_on_host, room

_LOOK_SECONDS = 1


@ttl_cache(1, _LOOK_SECONDS)
def _nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def _hosts() -> dict[str, tuple[int, int]]:
    """Returns the GPUs and cores at each address. A host that has restarted is two nodes for a while."""
    found = {node["NodeManagerAddress"]: node["Resources"] for node in _nodes().values()}
    return {address: (int(has.get("GPU", 0)), int(has.get("CPU", 0))) for address, has in found.items()}


def admitting(
    listener: socket.socket, settings: Settings, models: Mapping[str, Settings], checkpoints: Mapping[str, Checkpoint]
) -> AbstractContextManager[None]:
    pinned = {name: pin_model(own) for name, own in models.items()}
    # A replica that gets no GPU cannot see its host's.
    pinned |= {
        name: own.model_copy(update={"device": "cpu"}) for name, own in pinned.items() if own.gpus_per_replica == 0
    }
    shared = ModelSettings.model_fields.keys() - {"calibration"}
    description = head.Description(
        version=head.versions(),
        ray_address=ray.get_runtime_context().gcs_address,
        haproxy=haproxy.is_wanted(settings),
        port=settings.port,
        metrics_port=settings.metrics_port,
        decision_log=Path(settings.decision_log).expanduser().absolute() if settings.decision_log else None,
        models={
            name: head.Model(settings=own.model_dump(include=shared), fingerprint=head.fingerprint(checkpoints[name]))
            for name, own in pinned.items()
        },
    )
    files = [Path(file).expanduser().absolute() for file in (settings.routes_file, settings.api_keys_file) if file]
    files += [file for own in pinned.values() if (file := followed_file(own.calibration))]
    return answering(listener, description, files, lambda node: node in _nodes())


def first_that_computes() -> tuple[int, int]:
    """Waits for a host that may run replicas, and returns its GPUs and cores."""
    while not (found := [(gpus, cores) for gpus, cores in _hosts().values() if cores]):
        time.sleep(_LOOK_SECONDS)
    return max(found)


def following_hosts(
    settings: Settings, models: Mapping[str, Settings], warn: Callable[[str], None]
) -> AbstractContextManager[None]:
    """The counts never fall. What a lost host had then waits for a place, and Ray stops nothing that works."""
    known, counts = {ray.util.get_node_ip_address()}, dict.fromkeys((names.GATEWAY, names.ENGINE), 0)

    def look() -> None:
        nonlocal known
        hosts = _hosts()
        for address in hosts.keys() - known:
            warn(f"The host {address} has joined{remark_on_host(models.values(), *hosts[address])}.")
        for address in known - hosts.keys():
            warn(f"The host {address} has left.")
        known = set(hosts)
        wanted = {names.GATEWAY: settings.gateways * len(hosts)}
        if fills_hosts(settings):
            wanted[names.ENGINE] = sum(room(models[settings.name], *host) for host in hosts.values())
        for deployment, count in wanted.items():
            # Ray may be restarting Serve's controller.
            with suppress(RayError):
                if count > counts[deployment]:
                    _scale(deployment, count)
                    counts[deployment] = count

    return every(_LOOK_SECONDS, look)


def _scale(deployment: str, count: int) -> None:
    """This is Serve's call for external scalers, whose public form needs Ray's dashboard."""
    client: Any = _get_global_client()
    scaled = DeploymentID(deployment, names.APPLICATION)
    ray.get(client._controller.update_deployment_replicas.remote(scaled, count), timeout=30)
