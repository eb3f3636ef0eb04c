"""Starts a cluster from its settings, and stops it afterwards."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NoReturn

from sayso.engines import hardware
from sayso.errors import ResourceError
from sayso.formats import open_checkpoint
from sayso.settings import Settings
from sayso_cluster.launch import haproxy, local, preflight
from sayso_cluster.launch.frozen_proxy import ending_frozen_proxies
from sayso_cluster.sizing import check_gpus, size


@dataclass(frozen=True, slots=True)
class Cluster:
    url: str
    ray: local.LocalRay | None

    def watch(self, warn: Callable[[str], None]) -> NoReturn:
        """Waits until it is interrupted, or until the Ray that was started for it dies."""
        from sayso_cluster.launch.deploy import reporting_restarts

        with ExitStack() as stack:
            stack.enter_context(reporting_restarts(warn, self.ray.logs if self.ray else None))
            if self.ray:
                stack.enter_context(ending_frozen_proxies(self.url, warn))
            while True:
                time.sleep(1)
                if self.ray:
                    self.ray.check()


@contextmanager
def launch(settings: Settings, report: Callable[[str], None], *, verbose: bool = False) -> Iterator[Cluster]:
    preflight.check_settings(settings)
    report(f"Checking {settings.model}")
    checkpoint = open_checkpoint(settings)
    settings = settings.model_copy(update={"revision": checkpoint.source.revision})

    with ExitStack() as stack:
        ray = None
        if settings.ray_address:
            report(f"Joining Ray at {settings.ray_address}")
            stack.enter_context(local.join_ray(settings.ray_address, verbose=verbose))
            settings = _fit_to_cluster(settings)
        else:
            settings = preflight.fit_to_machine(settings, checkpoint)
            if not settings.is_remote:
                # The download happens once and shows its progress, which it could not do in the replicas.
                report("Fetching the weights")
                checkpoint.weights.fetch()
            report("Starting Ray")
            cpus = max(len(hardware.cores()), settings.replica_bounds[1] * (settings.cpus_per_replica or 1))
            ray = stack.enter_context(
                local.start_ray(
                    cpus=cpus,
                    gpus=hardware.gpu_count(),
                    haproxy=haproxy.is_wanted(settings),
                    metrics_port=settings.metrics_port,
                    verbose=verbose,
                )
            )

        # Ray may be imported only now that `local` has set its environment.
        from sayso_cluster.app import build
        from sayso_cluster.launch.deploy import deployed

        stack.enter_context(
            deployed(build(settings.model_dump()), settings, report, ray.logs if ray else None, verbose)
        )
        yield Cluster(settings.url, ray)


def _fit_to_cluster(settings: Settings) -> Settings:
    import ray

    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    free = ray.available_resources()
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
