"""The Ray Serve applications. A Serve config names `build`, or `build_gateways` and a `build_model` for each model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from sayso.errors import SettingsError
from sayso.operation.settings import DRAIN_SECONDS, Settings, is_bucket
from sayso.runtime.calibration.source import followed_file, pin
from sayso.runtime.checkpoint.source import is_commit, resolve
from sayso.runtime.engines import hardware
from sayso.server import keys
from sayso.server.catalog import routes
from sayso_cluster import autoscaling
from sayso_cluster.gateway.deployment import Gateway
from sayso_cluster.head import SILENCE_SECONDS
from sayso_cluster.names import ENGINE, GATEWAY
from sayso_cluster.sizing import size
from sayso_cluster.worker.deployment import Worker

# Above what a replica takes in, so that it is the one to refuse, and a health check always has a place.
REQUESTS_PER_REPLICA = 2048
# Ray replaces a replica after three failures in a row.
_HEALTH: dict[str, Any] = {"health_check_period_s": 3, "health_check_timeout_s": 10}
# Across hosts, a silent network must not cost every replica its loaded model. The gateways avoid them meanwhile.
_HEALTH_ACROSS_HOSTS = _HEALTH | {"health_check_timeout_s": SILENCE_SECONDS // 3}
# A gateway drops a connection whose packets go unanswered. Otherwise TCP would make a silence last up to twice as long.
_RECONNECTING = {"RAY_grpc_client_keepalive_timeout_ms": "5000"}
_DRAINING: dict[str, Any] = {"graceful_shutdown_timeout_s": DRAIN_SECONDS, "graceful_shutdown_wait_loop_s": 0.5}
QUEUED_PER_GATEWAY = 1024
REQUESTS_PER_GATEWAY = 16_384
_ROUTER: dict[str, Any] = {"request_router_class": "sayso_cluster.gateway.router.StateRouter"}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the settings of docs/settings.md. Of the variables, only SAYSO_API_KEYS is read here."""
    settings = one_model(args)
    return _gateways(settings, _replicas(settings))


def build_model(args: Mapping[str, Any]) -> serve.Application:
    """Returns one model of a catalog. `args` are its settings, and `served_name` is its name there."""
    return assemble_model(one_model(args))


def build_gateways(args: Mapping[str, Any]) -> serve.Application:
    """Returns a catalog's gateways. `args` are the server's settings, in which `models` is a list of names."""
    if not isinstance(names := args.get("models"), list):
        raise SettingsError("Setting models should be a list of names here. Each model has its own application.")
    return assemble_gateways(Settings.parse({**args, "models": {name: {"model": name} for name in names}}))


def one_model(args: Mapping[str, Any]) -> Settings:
    """Returns the settings with the model pinned and the sizes filled in."""
    settings = Settings.parse(args)
    if settings.models:
        raise SettingsError("A catalog is several applications: build_gateways, and build_model for each model.")
    settings = pin_model(settings)
    if not ray.is_initialized():
        return size(settings, hardware.gpu_count(), len(hardware.cores()))
    # A replica's cores must all be on one node.
    return size(settings, ray.cluster_resources().get("GPU", 0), max(cores_of_nodes()))


def cores_of_nodes() -> list[int]:
    return [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]


class Unused:
    """Stands in front of a model's replicas, and never has a replica of its own.

    In HAProxy mode, Ray gives an application's first deployment a port of its own, and refuses it a custom router.
    """

    def __init__(self, engine: object) -> None:
        pass


def assemble_model(settings: Settings, first_core: int = 0) -> serve.Application:
    never = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    unused: Any = serve.deployment(name="unused", autoscaling_config=never, ray_actor_options={"num_cpus": 0})(Unused)
    application: serve.Application = unused.bind(_replicas(settings, first_core))
    return application


def assemble_gateways(settings: Settings, absent: Sequence[str] = ()) -> serve.Application:
    """`absent` are the models that are known not to load."""
    file = Path(settings.routes_file).expanduser() if settings.routes_file else None
    # In a Serve config, a whole path may exist only on the gateways' nodes.
    found = routes.read_file(file) if file and (file.exists() or not file.is_absolute()) else None
    return _gateways(settings, None, absent, user_config={"routes": found})


def _replicas(settings: Settings, first_core: int = 0) -> serve.Application:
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
        request_router_config=RequestRouterConfig(**_ROUTER),
        **_DRAINING,
        **(_HEALTH_ACROSS_HOSTS if settings.head else _HEALTH),
    )(Worker)
    file, pinned = followed_file(settings.calibration), settings.calibration and pin(settings.calibration)
    # A small file's text travels with the settings, for replicas that cannot read it. A large one is only followed.
    is_only_followed = file and str(pinned).startswith(str(file))
    settings = settings.model_copy(update={"calibration": None if is_only_followed else pinned})
    application: serve.Application = engine.bind(settings, file, first_core)
    return application


def _gateways(
    settings: Settings, engine: serve.Application | None, absent: Sequence[str] = (), **more: Any
) -> serve.Application:
    count: dict[str, Any] = {"num_replicas": settings.gateways}
    if not settings.head and autoscaling.most_gateways(settings) > settings.gateways:
        count = {"autoscaling_config": autoscaling.gateway_config(settings)}
    actor: dict[str, Any] = {"num_cpus": 0}
    if settings.head:
        count |= {"max_replicas_per_node": settings.gateways, **_HEALTH_ACROSS_HOSTS}
        actor["runtime_env"] = {"env_vars": _RECONNECTING}
    gateway: Any = serve.deployment(
        name=GATEWAY,
        **count,
        ray_actor_options=actor,
        max_ongoing_requests=REQUESTS_PER_GATEWAY,
        **_DRAINING,
        **more,
    )(serve.ingress()(Gateway))
    settings = _with_whole_paths(settings, "api_keys_file", "decision_log", "routes_file")
    application: serve.Application = gateway.bind(settings, engine, keys.from_environment(), absent)
    return application


def pin_model(settings: Settings) -> Settings:
    """Makes the settings mean the same model on every replica, also on one that starts much later."""
    update: dict[str, Any] = {"served_name": settings.name}
    # A whole path may exist only on the replicas' nodes.
    if not is_commit(settings.revision) and not Path(settings.model).is_absolute():
        source = resolve(settings.model, settings.revision)
        update |= {"model": source.name, "revision": source.revision}
    return _with_whole_paths(settings.model_copy(update=update), "base_model")


def _with_whole_paths(settings: Settings, *names: str) -> Settings:
    paths = {name: path for name in names if (path := getattr(settings, name)) and not is_bucket(path)}
    return settings.model_copy(update={name: str(Path(path).expanduser().absolute()) for name, path in paths.items()})
