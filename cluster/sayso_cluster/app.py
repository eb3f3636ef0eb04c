"""The Ray Serve application. `sayso_cluster.app:build` is the import path for a Serve config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from sayso.api import keys
from sayso.calibration.source import pin
from sayso.checkpoint.source import is_commit, resolve
from sayso.engines import hardware
from sayso.settings import DRAIN_SECONDS, Settings, is_bucket
from sayso_cluster import autoscaling
from sayso_cluster.gateway.deployment import Gateway
from sayso_cluster.sizing import size
from sayso_cluster.worker.deployment import Worker

ENGINE = "engine"
GATEWAY = "gateway"
# Above what a replica takes in, so that it is the one to refuse, and a health check always has a place.
REQUESTS_PER_REPLICA = 2048
# Ray replaces a replica after three failures in a row.
_HEALTH: dict[str, Any] = {"health_check_period_s": 3, "health_check_timeout_s": 10}
QUEUED_PER_GATEWAY = 1024
REQUESTS_PER_GATEWAY = 16_384
_ROUTER: dict[str, Any] = {"request_router_class": "sayso_cluster.gateway.router.StateRouter"}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the settings of docs/settings.md. Of the variables, only SAYSO_API_KEYS is read here."""
    settings = _pin(Settings.parse(args))
    if ray.is_initialized():
        resources = ray.cluster_resources()
        # A replica's cores must all be on one node.
        cores = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        settings = size(settings, resources.get("GPU", 0), cores)
    else:
        settings = size(settings, hardware.gpu_count(), len(hardware.cores()))
    return assemble(settings)


def assemble(
    settings: Settings, worker: type[Worker] = Worker, front: type[Gateway] = Gateway, *, by_state: bool = True
) -> serve.Application:
    """`settings` are sized. The other arguments let a benchmark swap one part."""
    draining: dict[str, Any] = {
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "graceful_shutdown_wait_loop_s": 0.5,
    }
    least, most = settings.replica_bounds
    count: dict[str, Any] = {"num_replicas": most}
    if least < most:
        count = {"autoscaling_config": autoscaling.config(settings)}
    engine: Any = serve.deployment(
        name=ENGINE,
        **count,
        ray_actor_options={"num_cpus": settings.cpus_per_replica, "num_gpus": settings.gpus_per_replica},
        max_ongoing_requests=REQUESTS_PER_REPLICA,
        max_queued_requests=QUEUED_PER_GATEWAY,
        request_router_config=RequestRouterConfig(**_ROUTER) if by_state else RequestRouterConfig(),
        **draining,
        **_HEALTH,
    )(worker)
    count = {"num_replicas": settings.gateways}
    if settings.max_gateways:
        count = {"autoscaling_config": autoscaling.gateway_config(settings)}
    gateway: Any = serve.deployment(
        name=GATEWAY,
        **count,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=REQUESTS_PER_GATEWAY,
        **draining,
    )(serve.ingress()(front))
    application: serve.Application = gateway.bind(settings, engine.bind(settings), keys.from_environment())
    return application


def _pin(settings: Settings) -> Settings:
    """Makes the settings mean the same files on every replica, also on one that starts much later."""
    update: dict[str, Any] = {"served_name": settings.name}
    # A whole path may exist only on the replicas' nodes.
    if not is_commit(settings.revision) and not Path(settings.model).is_absolute():
        source = resolve(settings.model, settings.revision)
        update |= {"model": source.name, "revision": source.revision}
    for name in ("base_model", "api_keys_file", "decision_log"):
        if (path := getattr(settings, name)) and not is_bucket(path):
            update[name] = str(Path(path).expanduser().absolute())
    if settings.calibration:
        update["calibration"] = pin(settings.calibration)
    return settings.model_copy(update=update)
