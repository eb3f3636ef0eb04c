"""Plays KubeRay's part on a local Ray: `python -m tests.helm.kuberay CONFIG METRICS_PORT --port PORT`.

It applies a Serve config as Ray's REST API does, and again whenever the file changes.
"""

import hashlib
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import yaml

from sayso_cluster.launch.frozen_proxy import ending_frozen_proxies
from sayso_cluster.launch.local import start_ray


def applied(text):
    return f"Applied {hashlib.sha256(text.encode()).hexdigest()}"


def main():
    config, metrics_port, _, port = sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    resources = dict.fromkeys(re.findall(r"sayso_(?:gateway|worker-[-\w]+)", Path(config).read_text()), 2)
    options = {"resources": resources, "haproxy": "RAY_SERVE_ENABLE_HA_PROXY" in os.environ}
    with (
        start_ray(cpus=4, metrics_port=int(metrics_port), **options),
        ending_frozen_proxies(f"http://127.0.0.1:{port}", print),
        suppress(KeyboardInterrupt),
    ):
        # Ray may be imported only now.
        from ray import serve
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        # A config's own default is every interface.
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
        last = None
        while True:
            if (text := Path(config).read_text()) != last:
                _get_global_client().deploy_apps(ServeDeploySchema.model_validate(yaml.safe_load(text)))
                time.sleep(2)
                while (states := {each.status for each in serve.status().applications.values()}) != {"RUNNING"}:
                    if "DEPLOY_FAILED" in states:
                        raise SystemExit(str(serve.status()))
                    time.sleep(0.25)
                print(applied(last := text), flush=True)
            time.sleep(0.25)


if __name__ == "__main__":
    main()
