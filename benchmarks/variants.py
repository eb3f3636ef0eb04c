"""Serves the cluster with one part swapped: `python -m benchmarks.variants NAME SETTINGS --port PORT`."""

import json
import signal
import sys
from contextlib import suppress

from sayso.operation.settings import Settings
from sayso.runtime.engines import hardware
from sayso.server.catalog.failures import Failures
from sayso_cluster.launch import haproxy
from sayso_cluster.launch.local import start_ray
from sayso_cluster.sizing import size


def main() -> None:
    name, values, _, port = sys.argv[1:]
    gpus, cores = hardware.gpu_count(), len(hardware.cores())
    settings = size(Settings.parse(json.loads(values) | {"port": port}), gpus, cores)
    cpus = max(cores, 2, settings.replica_bounds[1])
    with start_ray(cpus=cpus, gpus=gpus, haproxy=haproxy.is_wanted(settings)) as ray:
        # Ray may be imported only now.
        from benchmarks.applications import by_name
        from sayso_cluster.launch.deploy import deployed

        with deployed(by_name(name, settings), settings, lambda _: None, ray.logs, False, Failures(settings)):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print("Ready", flush=True)
            with suppress(KeyboardInterrupt):
                signal.pause()


if __name__ == "__main__":
    main()
