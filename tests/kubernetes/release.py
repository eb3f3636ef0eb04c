"""Drives one release of the chart, named sayso in the namespace prod, from inside the first node."""

import json
import os
import random
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests import samples
from tests.helm.chart import CHART, EXAMPLES, eventually, run

NODE = "10.244.0.1"
URL = "http://sayso.prod.svc.cluster.local:8000"
KUBECONFIG = os.environ["KUBECONFIG"]
START_SECONDS = 600
RATE = 5
# Each request connects anew, so that the Service may choose another pod.
HTTP = httpx.Client(base_url=URL, headers={"connection": "close"}, timeout=30, trust_env=False)


def kubectl(*args):
    return run("kubectl", "-n", "prod", *args, KUBECONFIG=KUBECONFIG).stdout


def helm(*args):
    return run("helm", "-n", "prod", *args, KUBECONFIG=KUBECONFIG).stdout


def get(kinds, *flags):
    return json.loads(kubectl("get", kinds, "-o", "json", *flags))["items"]


def name_of(found):
    return found["metadata"]["name"]


def has_condition(found, kind):
    conditions = found.get("status", {}).get("conditions") or ()
    return any((c["type"], c["status"]) == (kind, "True") for c in conditions)


def pods(role=None):
    return get("pods", "-l", f"app.kubernetes.io/component={role}" if role else "ray.io/cluster")


def ready(role):
    return [pod for pod in pods(role) if has_condition(pod, "Ready") and "deletionTimestamp" not in pod["metadata"]]


def containers():
    """The id of every running container. A restart of one changes it."""
    return {status["containerID"] for pod in pods() for status in pod["status"]["containerStatuses"]}


def endpoints(service):
    """The pods to which a Service sends requests."""
    slices = get("endpointslices", "-l", f"kubernetes.io/service-name={service}")
    return {e["targetRef"]["name"] for found in slices for e in found["endpoints"] or () if e["conditions"]["ready"]}


def processes(pod, title):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_in_pod = pod["metadata"]["uid"] in Path(f"/proc/{process.pid}/cgroup").read_text()
            if is_in_pod and process.name().startswith(title):
                found.append(process)
    return found


def has_proxy(pod):
    with suppress(httpx.TransportError):
        return (
            "podIP" in pod["status"]
            and HTTP.get(f"http://{pod['status']['podIP']}:8000/-/healthz", timeout=2).is_success
        )


def nodes_of(found):
    return [pod["spec"].get("nodeName") for pod in found]


def overview():
    return kubectl("get", "rayservices,rayclusters,jobs,pods,services") + kubectl("describe", "rayservices")[-3000:]


def wait(condition, seconds=START_SECONDS):
    """Asks only every 3 s, because each kubectl takes CPU from the pods."""
    return eventually(condition, overview, seconds, period=3)


class Release:
    def __init__(self, bucket, model, revision):
        self.bucket, self.model, self.revision, self.gateways = bucket, model, revision, 2
        self.key, self.limited_key = secrets.token_hex(16), secrets.token_hex(16)
        self.values = f"model.name={model}", f"model.revision={revision}"

    def keys_file(self, *keys):
        return "\n".join([*(f"{key} tenant=support" for key in keys), f"{self.limited_key} rate={RATE}"])

    def apply(self, *values, file=None):
        """Installs or upgrades. Values of earlier calls are forgotten."""
        files = (
            "-f",
            EXAMPLES["cpu-trial"],
            "-f",
            Path(__file__).with_name("values.yaml"),
            *(("-f", file) if file else ()),
        )
        gateways = f"gateway.count={self.gateways}"
        helm("upgrade", "--install", "sayso", CHART, *files, "--set", ",".join([*self.values, gateways, *values]))

    def apply_catalog(self, models, *more_values, **values):
        """Each model is the bucket's, on the transformers engine, with the given values of its own."""
        own = {"model": self.model, "revision": self.revision, "engine": "transformers"}
        with tempfile.NamedTemporaryFile("w") as file:
            print(
                json.dumps({"models": {name: own | more for name, more in models.items()}, **values}),
                file=file,
                flush=True,
            )
            self.apply("model.name=,model.revision=,replicas.max=1", *more_values, file=file.name)

    def uninstall(self):
        if get("rayservices"):
            helm("uninstall", "sayso")
            wait(lambda: not pods() and not get("rayservices"))

    def settle(self, workers):
        """Waits until there is one cluster, with its gateways and so many workers, and every replica answers."""

        def is_settled():
            services, counts = get("rayservices"), {"head": 1, "gateway": self.gateways, "worker": workers}
            return (
                [has_condition(service, "Ready") for service in services] == [True]
                and len(get("rayclusters")) == 1
                and len(pods()) == sum(counts.values())
                and all(len(ready(role)) == count for role, count in counts.items())
                and (not workers or len(self.replicas()) == workers)
            )

        wait(is_settled)

    def start(self, *values, workers=1, gateways=2):
        self.gateways = gateways
        self.apply(f"replicas.min={workers}", *values)
        self.settle(workers)

    def request(self, path, body=None, key=None):
        """Makes one try. Returns None if no reply comes."""
        headers, method = {"authorization": f"Bearer {key or self.key}"}, "POST" if body else "GET"
        with suppress(httpx.TransportError):
            return HTTP.request(method, path, json=body, headers=headers)

    def ask(self, key=None, model="jev-latest"):
        body = {"model": model, "state": f"Box {random.random()}", "questions": {"q": samples.noul()}}
        return self.request("/v1/systemone", body, key)

    def statuses(self, **options):
        """Asks often enough to reach every gateway."""
        return {reply and reply.status_code for reply in (self.ask(**options) for _ in range(12))}

    def replicas(self):
        replies = [self.ask() for _ in range(12)]
        return {reply.headers["x-sayso-replica"] for reply in replies if reply and reply.is_success}
