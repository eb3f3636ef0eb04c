"""How many replicas there are, and what each one gets."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from sayso.errors import ResourceError, SettingsError
from sayso.operation.settings import Settings


def size(settings: Settings, gpus: float, cores: float) -> Settings:
    """Fills in the sizes that were left out, for a cluster with this many GPUs and cores."""
    if settings.is_remote:
        # Such a replica only tokenizes and waits.
        sizes = {"replicas": len(settings.engine_url), "gpus_per_replica": 0}
        return settings.model_copy(update=sizes | {"cpus_per_replica": settings.cpus_per_replica or 1})
    each = settings.gpus_per_replica
    if each is None:
        needs_gpu = settings.device == "cuda" or settings.tensor_parallel > 1
        each = settings.tensor_parallel if needs_gpu or (gpus and settings.device == "auto") else 0
    elif (each > 1 or settings.tensor_parallel > 1) and each != settings.tensor_parallel:
        raise SettingsError(f"Setting gpus_per_replica is {each:g}, but tensor_parallel is {settings.tensor_parallel}.")
    replicas = settings.replicas or (max(1, int(gpus // math.ceil(each))) if each else 1)
    cpus = settings.cpus_per_replica or (1 if each else max(1, int(cores // settings.replica_bounds[1])))
    return settings.model_copy(update={"replicas": replicas, "gpus_per_replica": each, "cpus_per_replica": cpus})


def shared_out(settings: Settings, cores: int) -> dict[str, Settings]:
    """Returns each model's settings. In a catalog, a model has one replica and a share of the cores by default."""
    if not settings.models:
        return settings.catalog
    counts = {name: own.replicas or len(own.engine_url) or 1 for name, own in settings.catalog.items()}
    models = {name: own.model_copy(update={"replicas": counts[name]}) for name, own in settings.catalog.items()}
    share = max(1, cores // sum(own.replica_bounds[1] for own in models.values()))
    return {
        name: own.model_copy(update={"cpus_per_replica": own.cpus_per_replica or share}) for name, own in models.items()
    }


def for_hosts(settings: Settings, gpus: int, cores: int) -> dict[str, Settings]:
    """Returns each model's settings in a cluster of hosts that are like its first one."""
    models = {}
    for name, own in settings.catalog.items():
        one = size(own.model_copy(update={"replicas": None}), gpus, cores // len(settings.catalog))
        replicas = max(1, room(one, gpus, cores)) if fills_hosts(settings) else own.replicas or len(own.engine_url) or 1
        models[name] = one.model_copy(update={"replicas": replicas})
    return models


def fit_to_cluster(settings: Settings, gpus: float, nodes: Sequence[int], free: Mapping[str, float]) -> Settings:
    """Sizes a model for a running Ray, which has `gpus` in all, each node's cores, and the `free` resources."""
    settings = size(settings, gpus, max(nodes))
    # Only the first replicas must fit now: the cluster may gain nodes for the others.
    replicas, each = max(1, settings.replica_bounds[0]), settings.cpus_per_replica or 1
    check_gpus(settings.model_copy(update={"replicas": replicas}), free.get("GPU", 0))
    if replicas * each > free.get("CPU", 0) or replicas > sum(cores // each for cores in nodes):
        raise ResourceError(
            f"Too few CPUs: {replicas} x {each} for each replica does not fit the {free.get('CPU', 0):g} that "
            "this Ray cluster has free. Lower --replicas or --cpus-per-replica."
        )
    return settings


def fills_hosts(settings: Settings) -> bool:
    """Says whether each host that joins adds replicas. If not, it takes those that have had no place."""
    return not (settings.replicas or settings.models or settings.is_remote)


def room(sized: Settings, gpus: int, cores: int) -> int:
    """Returns the replicas that a host gets by default: one for each GPU, or without GPUs what its cores hold."""
    by_cores = cores // (sized.cpus_per_replica or 1)
    return min(by_cores, gpus // math.ceil(sized.gpus_per_replica)) if sized.gpus_per_replica else by_cores


def remark_on_host(sized: Collection[Settings], gpus: int, cores: int) -> str:
    """Returns a clause that says why a host will stand idle, if it will."""
    if not any(room(own, gpus, cores) for own in sized):
        return ", but has too few cores or GPUs for a replica. The head's --cpus-per-replica sets the cores"
    if gpus and not any(own.gpus_per_replica or own.is_remote for own in sized):
        return ", but the replicas run on CPUs. To use its GPUs, start the head with --gpus-per-replica 1"
    return ""


def check_total_gpus(models: Iterable[Settings], gpus: float) -> None:
    """Refuses a catalog whose first replicas cannot all start."""
    if (needed := sum(max(1, own.replica_bounds[0]) * (own.gpus_per_replica or 0) for own in models)) > gpus + 1e-9:
        raise ResourceError(
            f"Too few GPUs: the models start on {needed:g} in all, and {gpus:g} found. Let some share one with a "
            "gpus_per_replica below 1, or put a small one on the CPU with 0."
        )


def check_gpus(settings: Settings, gpus: float) -> None:
    """Refuses replicas that cannot be placed. Ray would wait for them for ever."""
    each, replicas = settings.gpus_per_replica or 0, settings.replica_bounds[1]
    # A fraction cannot span two GPUs.
    needed = math.ceil(replicas / int(1 / each)) if 0 < each < 1 else replicas * each
    if needed > gpus:
        raise ResourceError(
            f"Too few GPUs: {replicas} x {each:g} for each replica needs {needed:g}, and {gpus:g} found. "
            "Lower --replicas, or share GPUs with --gpus-per-replica."
        )
