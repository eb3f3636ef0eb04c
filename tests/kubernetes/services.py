"""What a platform team has ready before the install: KubeRay's operator, a bucket, a Redis, a volume and Secrets."""

import json
import os
import secrets
from contextlib import contextmanager
from pathlib import Path

from tests.bucket import running_bucket
from tests.commands import free_port, sayso
from tests.helm import crds
from tests.helm.chart import running
from tests.kubernetes.release import NODE, Release, get, has_condition, kubectl, wait

MODEL = Path(os.environ["SAYSO_TEST_MODEL"])
RAY_TOKEN, REDIS_PASSWORD = secrets.token_hex(32), secrets.token_hex(16)


def create_secret(name, **data):
    kubectl("create", "secret", "generic", name, *(f"--from-literal={key}={value}" for key, value in data.items()))


def create_claim(name, folder):
    """Both nodes see the volume's folder. It starts as root's, like a new disk."""
    (path := folder / name).mkdir(0o755)
    size, common = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    local = {"local": {"path": str(path)}, "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}}}
    specs = {
        "PersistentVolume": {"capacity": size, **local},
        "PersistentVolumeClaim": {"resources": {"requests": size}},
    }
    for kind, spec in specs.items():
        found = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec | common}
        (file := folder / f"{kind}.json").write_text(json.dumps(found))
        kubectl("create", "-f", file)


@contextmanager
def prepared_release(folder):
    """Yields a Release that is not installed yet. Its model is in the bucket."""
    kuberay = Path(os.environ["SAYSO_TEST_KUBERAY"])
    for group, kind in crds.MONITORING:
        (folder / f"{kind}.json").write_text(json.dumps(crds.definition(group, kind)))
    kubectl("create", "-f", kuberay / "crd", "-f", folder)
    wait(lambda: all(has_condition(crd, "Established") for crd in get("crds")))
    kubectl("create", "priorityclass", "serving", "--value=1000")
    kubectl("create", "namespace", "prod")
    kubectl("label", "namespace", "prod", "pod-security.kubernetes.io/enforce=restricted")
    create_claim("decisions", folder)

    ports = (f"--metrics-addr=127.0.0.1:{free_port()}", f"--health-probe-bind-address=127.0.0.1:{free_port()}")
    redis = ("--bind", NODE, "--requirepass", REDIS_PASSWORD, "--save", "", "--dir", folder)
    with (
        running(kuberay / "operator", "--enable-leader-election=false", *ports, log=folder / "operator.log"),
        running("valkey-server", *redis, log=folder / "valkey.log"),
        running_bucket(folder, NODE) as bucket,
    ):
        url = bucket.upload(MODEL, "tiny")
        revision = json.loads(sayso("inspect", url, "--json", **bucket.env).stdout)["revision"]
        release = Release(bucket, url, revision)
        create_secret("api-keys", keys=release.keys_file(release.key))
        create_secret("ray-token", auth_token=RAY_TOKEN)
        create_secret("redis", password=REDIS_PASSWORD)
        create_secret("bucket", **bucket.env)
        yield release
