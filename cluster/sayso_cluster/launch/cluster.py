"""Starts a cluster from its settings, and stops it afterwards."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from sayso.errors import ResourceError
from sayso.operation.settings import Settings
from sayso.runtime.engines import hardware
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.formats.planner import Checkpoint
from sayso.server.catalog.failures import Failures
from sayso_cluster import head, names
from sayso_cluster.launch import haproxy, local, preflight
from sayso_cluster.launch.frozen_proxy import ending_frozen_proxies
from sayso_cluster.sizing import check_gpus, check_total_gpus, for_hosts, shared_out, size


@dataclass(frozen=True, slots=True)
class Cluster:
    settings: Settings
    # By model, its settings with the sizes filled in.
    models: Mapping[str, Settings]
    ray: local.LocalRay | None
    # By model, why it did not load.
    failed: Mapping[str, str]

    def watch(self, warn: Callable[[str], None]) -> NoReturn:
        """Waits until it is interrupted, or until the Ray that was started for it dies."""
        from sayso_cluster.launch.deploy import reporting_restarts
        from sayso_cluster.launch.hosts import following_hosts

        with ExitStack() as stack:
            stack.enter_context(reporting_restarts(warn, self.ray.logs if self.ray else None, self.failed))
            if self.ray:
                stack.enter_context(ending_frozen_proxies(self.settings.url, warn))
            if self.settings.head:
                stack.enter_context(following_hosts(self.settings, self.models, warn))
            while True:
                time.sleep(1)
                if self.ray:
                    self.ray.check()


@contextmanager
def launch(settings: Settings, report: Callable[[str], None], *, verbose: bool = False) -> Iterator[Cluster]:
    preflight.check_settings(settings)
    failures, checkpoints = Failures(settings), {}
    for name, own in settings.catalog.items():
        report(f"Checking {own.model}")
        with failures.of(name):
            checkpoints[name] = open_checkpoint(own)

    with ExitStack() as stack:
        start = _on_hosts if settings.head else _on_one_ray
        ray, models = start(settings, checkpoints, failures, stack, report, verbose)

        # Ray may be imported only now that `local` has set its environment.
        from sayso_cluster.launch.deploy import deployed

        applications = _applications(settings, models)
        stack.enter_context(deployed(applications, settings, report, ray.logs if ray else None, verbose, failures))
        yield Cluster(settings, models, ray, failures.causes)


def _on_one_ray(
    settings: Settings,
    checkpoints: Mapping[str, Checkpoint],
    failures: Failures,
    stack: ExitStack,
    report: Callable[[str], None],
    verbose: bool,
) -> tuple[local.LocalRay | None, dict[str, Settings]]:
    """Starts Ray on this machine or connects to a running one, and sizes the models for it."""
    if settings.ray_address:
        report(f"Joining Ray at {settings.ray_address}")
        stack.enter_context(local.join_ray(settings.ray_address, verbose=verbose))
    gpus, cores = _free_in_cluster() if settings.ray_address else (hardware.gpu_count(), len(hardware.cores()))
    models = {}
    for name, own in shared_out(settings, cores).items():
        if checkpoint := checkpoints.get(name):
            with failures.of(name):
                models[name] = _sized(own, checkpoint)
    check_total_gpus(models.values(), gpus)
    if settings.ray_address:
        return None, models
    models = _fetched(models, checkpoints, failures, report)
    report("Starting Ray")
    cpus = max(cores, sum(map(_cores, models.values())))
    return stack.enter_context(_start_ray(settings, cpus, hardware.gpu_count(), verbose)), models


def _on_hosts(
    settings: Settings,
    checkpoints: Mapping[str, Checkpoint],
    failures: Failures,
    stack: ExitStack,
    report: Callable[[str], None],
    verbose: bool,
) -> tuple[local.LocalRay | None, dict[str, Settings]]:
    """Starts a head, and sizes the models for the first host that can run them."""
    models = {name: own for name, own in settings.catalog.items() if name in checkpoints}
    cpus, gpus = 0, 0
    if settings.head_replicas:
        models, cpus, gpus = (
            _fetched(models, checkpoints, failures, report),
            len(hardware.cores()),
            hardware.gpu_count(),
        )
    listener = stack.enter_context(preflight.listen(*head.split(settings.head or ""), "--head"))
    report("Starting Ray")
    ray = stack.enter_context(_start_ray(settings, cpus, gpus, verbose, listener.getsockname()[0]))
    from sayso_cluster import app
    from sayso_cluster.launch import hosts

    report("Hashing the weights")
    revisions = {name: {"revision": checkpoints[name].source.revision} for name in models}
    pinned = {name: app.pin_model(own.model_copy(update=revisions[name])) for name, own in models.items()}
    stack.enter_context(hosts.admitting(listener, settings, pinned, checkpoints))
    report(f"Waiting for a host to run: sayso join {settings.head}")
    sized = for_hosts(settings, *hosts.first_that_computes())
    return ray, {name: sized[name].model_copy(update=revisions[name]) for name in models}


def _fetched(
    models: Mapping[str, Settings],
    checkpoints: Mapping[str, Checkpoint],
    failures: Failures,
    report: Callable[[str], None],
) -> dict[str, Settings]:
    for name in [name for name, own in models.items() if not own.is_remote]:
        # The download happens once and shows its progress, which it could not do in the replicas.
        report("Fetching the weights")
        with failures.of(name):
            checkpoints[name].weights.fetch()
    return {name: own for name, own in models.items() if name not in failures.causes}


def _start_ray(
    settings: Settings, cpus: int, gpus: int, verbose: bool, address: str | None = None
) -> AbstractContextManager[local.LocalRay]:
    mode, port = haproxy.is_wanted(settings), settings.metrics_port
    return local.start_ray(cpus=cpus, gpus=gpus, haproxy=mode, metrics_port=port, address=address, verbose=verbose)


def _sized(settings: Settings, checkpoint: Checkpoint) -> Settings:
    settings = settings.model_copy(update={"revision": checkpoint.source.revision})
    return _fit_to_cluster(settings) if settings.ray_address else preflight.fit_to_machine(settings, checkpoint)


def _cores(settings: Settings) -> int:
    return settings.replica_bounds[1] * (settings.cpus_per_replica or 1)


def _applications(settings: Settings, models: Mapping[str, Settings]) -> dict[str, Any]:
    from sayso_cluster import app

    if not settings.models:
        return {names.APPLICATION: app.build(models[settings.name].model_dump())}
    applications, first_core = {}, 0
    for name, own in models.items():
        applications[names.application(name)] = app.assemble_model(
            app.one_model(own.model_dump()), first_core=first_core
        )
        first_core += _cores(own)
    front = settings.model_copy(update={"deadline_seconds": max(own.deadline for own in models.values())})
    absent = [name for name in settings.models if name not in models]
    return applications | {names.APPLICATION: app.assemble_gateways(front, absent)}


def _free_in_cluster() -> tuple[float, int]:
    """Returns the free GPUs, and the cores of the largest node."""
    import ray

    from sayso_cluster.app import cores_of_nodes

    return ray.available_resources().get("GPU", 0), max(cores_of_nodes())


def _fit_to_cluster(settings: Settings) -> Settings:
    import ray

    from sayso_cluster.app import cores_of_nodes

    nodes, free = cores_of_nodes(), ray.available_resources()
    settings = size(settings, ray.cluster_resources().get("GPU", 0), max(nodes))
    # Only the first replicas must fit now: the cluster may gain nodes for the others.
    replicas, each = max(1, settings.replica_bounds[0]), settings.cpus_per_replica or 1
    check_gpus(settings.model_copy(update={"replicas": replicas}), free.get("GPU", 0))
    if replicas * each > free.get("CPU", 0) or replicas > sum(cores // each for cores in nodes):
        raise ResourceError(
            f"Too few CPUs: {replicas} x {each} for each replica does not fit the {free.get('CPU', 0):g} that "
            "this Ray cluster has free. Lower --replicas or --cpus-per-replica."
        )
    return settings
