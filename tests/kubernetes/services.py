"""What a platform team would have running before the install: KubeRay's operator, a bucket, a Redis and Secrets."""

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

    ports = (f"--metrics-addr=127.0.0.1:{free_port()}", f"--health-probe-bind-address=127.0.0.1:{free_port()}")
    redis = ("--bind", NODE, "--requirepass", REDIS_PASSWORD, "--save", "", "--dir", folder)
    with (
        running(kuberay / "operator", "--enable-leader-election=false", *ports, log=folder / "operator.log"),
        running("valkey-server", *redis, log=folder / "valkey.log"),
        running_bucket(folder, NODE) as bucket,
    ):
        url = bucket.upload(MODEL, "tiny")
        revision = json.loads(sayso("inspect", url, "--json", **bucket.env).stdout)["revision"]
        release = Release(url, revision)
        create_secret("api-keys", keys=f"{release.key} tenant=support")
        create_secret("ray-token", auth_token=RAY_TOKEN)
        create_secret("redis", password=REDIS_PASSWORD)
        create_secret("bucket", **bucket.env)
        yield release
