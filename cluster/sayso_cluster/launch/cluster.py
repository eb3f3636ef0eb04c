"""Starts a cluster from its settings, and stops it afterwards."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from sayso.operation.settings import Settings
from sayso.runtime.engines import hardware
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.formats.planner import Checkpoint
from sayso.server.catalog.failures import Failures
from sayso_cluster import head, names
from sayso_cluster.launch import haproxy, local, preflight
from sayso_cluster.launch.frozen_proxy import ending_frozen_proxies
from sayso_cluster.sizing import check_total_gpus, fit_to_cluster, for_hosts, shared_out


class Cluster(ExitStack):
    """It runs from `start` to the end of its block. Ray is imported only once `local` has set its environment."""

    def __init__(self, settings: Settings, report: Callable[[str], None], *, verbose: bool) -> None:
        super().__init__()
        self._settings, self._report, self._verbose = settings, report, verbose
        self._checkpoints: dict[str, Checkpoint] = {}
        self._models: dict[str, Settings] = {}
        self._ray: local.LocalRay | None = None
        self.failures = Failures(settings)
        self.logs: Path | None = None

    def start(self) -> None:
        preflight.check_settings(settings := self._settings)
        for name, own in settings.catalog.items():
            self._report(f"Checking {own.model}")
            with self.failures.of(name):
                self._checkpoints[name] = open_checkpoint(own)
        if settings.head:
            self._start_head(settings.head)
        elif settings.ray_address:
            self._join_ray(settings.ray_address)
        else:
            self._start_alone()
        from sayso_cluster.launch.deploy import deployed

        applications = _applications(settings, self._models)
        self.enter_context(deployed(applications, settings, self._report, self.logs, self._verbose, self.failures))

    def watch(self, warn: Callable[[str], None]) -> NoReturn:
        """Waits until it is interrupted, or until the Ray that was started for it dies."""
        from sayso_cluster.launch.deploy import reporting_restarts
        from sayso_cluster.launch.hosts import following_hosts

        self.enter_context(reporting_restarts(warn, self.logs, self.failures.causes))
        if self._ray:
            self.enter_context(ending_frozen_proxies(self._settings.url, warn))
        if self._settings.head:
            self.enter_context(following_hosts(self._settings, self._models, warn))
        while True:
            time.sleep(1)
            if self._ray:
                self._ray.check()

    def _start_alone(self) -> None:
        gpus, cores = hardware.gpu_count(), len(hardware.cores())
        self._take(shared_out(self._settings, cores), preflight.fit_to_machine)
        check_total_gpus(self._models.values(), gpus)
        self._take(self._models, self._fetch)
        self._start_ray(max(cores, sum(map(_cores, self._models.values()))), gpus)

    def _join_ray(self, address: str) -> None:
        self._report(f"Joining Ray at {address}")
        self.enter_context(local.join_ray(address, verbose=self._verbose))
        import ray

        from sayso_cluster.app import cores_of_nodes

        nodes, free, gpus = cores_of_nodes(), ray.available_resources(), ray.cluster_resources().get("GPU", 0)
        self._take(shared_out(self._settings, max(nodes)), lambda own, _: fit_to_cluster(own, gpus, nodes, free))
        check_total_gpus(self._models.values(), free.get("GPU", 0))

    def _start_head(self, address: str) -> None:
        """Sizes the models for the first host that can run them."""
        computes = self._settings.head_replicas
        self._take(self._settings.catalog, self._fetch if computes else lambda own, _: own)
        listener = self.enter_context(preflight.listen(*head.split(address), "--head"))
        # The other hosts may not be able to look its name up.
        self._settings = self._settings.model_copy(update={"head": "{}:{}".format(*listener.getsockname())})
        cpus, gpus = (len(hardware.cores()), hardware.gpu_count()) if computes else (0, 0)
        self._start_ray(cpus, gpus, listener.getsockname()[0])
        from sayso_cluster.launch import hosts

        self._report("Hashing the weights")
        self.enter_context(hosts.admitting(listener, self._settings, self._models, self._checkpoints))
        opening = "Starting. Other hosts may now run" if computes else "Waiting for a host to run"
        self._report(f"{opening}: sayso join {address}")
        self._take(for_hosts(self._settings, *hosts.first_that_computes()), lambda own, _: own)

    def _take(self, models: Mapping[str, Settings], step: Callable[[Settings, Checkpoint], Settings]) -> None:
        """Keeps what `step` makes of each model that has not failed, at the revision that was checked."""
        self._models = {}
        for name, own in models.items():
            if name not in self.failures.causes:
                checked = own.model_copy(update={"revision": self._checkpoints[name].source.revision})
                with self.failures.of(name):
                    self._models[name] = step(checked, self._checkpoints[name])

    def _fetch(self, own: Settings, checkpoint: Checkpoint) -> Settings:
        """The download happens once and shows its progress, which it could not do in the replicas."""
        if not own.is_remote:
            self._report("Fetching the weights")
            checkpoint.weights.fetch()
        return own

    def _start_ray(self, cpus: int, gpus: int, address: str | None = None) -> None:
        self._report("Starting Ray")
        mode, port, verbose = haproxy.is_wanted(self._settings), self._settings.metrics_port, self._verbose
        ray = local.start_ray(cpus=cpus, gpus=gpus, haproxy=mode, metrics_port=port, address=address, verbose=verbose)
        self._ray = self.enter_context(ray)
        self.logs = self._ray.logs


def _cores(settings: Settings) -> int:
    return settings.replica_bounds[1] * (settings.cpus_per_replica or 1)


def _applications(settings: Settings, models: Mapping[str, Settings]) -> dict[str, Any]:
    from sayso_cluster import app

    if not settings.models:
        return {names.APPLICATION: app.build(models[settings.name].model_dump())}
    applications, first_core = {}, 0
    for name, own in models.items():
        applications[names.application(name)] = app.assemble_model(app.one_model(own.model_dump()), first_core)
        first_core += _cores(own)
    front = settings.model_copy(update={"deadline_seconds": max(own.deadline for own in models.values())})
    absent = [name for name in settings.models if name not in models]
    return applications | {names.APPLICATION: app.assemble_gateways(front, absent)}
