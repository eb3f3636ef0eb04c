"""Running Helm and the other programs that `.ci/programs` fetches."""

import os
import subprocess
from contextlib import contextmanager
from time import monotonic, sleep

import yaml

from tests.commands import ROOT, program

CHART = ROOT / "helm" / "sayso"
CATALOG = CHART / "examples/catalog.yaml"
# The examples of one model.
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml")) if path != CATALOG}
# Every template and every branch that no example reaches.
EVERYTHING = ROOT / "tests" / "helm" / "everything.yaml"
LEAST = ("--set", "image.repository=sayso,model.name=example/model,allowNoKey=true")


def run(name, *args, check=True, **env):
    # With no KUBECONFIG of its own, Helm would use the developer's cluster.
    env = os.environ | {"KUBECONFIG": os.devnull} | {key: str(value) for key, value in env.items()}
    result = subprocess.run([program(name), *map(str, args)], capture_output=True, text=True, env=env, timeout=900)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def render(*flags):
    """The objects of a release named sayso in the namespace prod, as lists by kind."""
    objects = {}
    for found in filter(None, yaml.safe_load_all(run("helm", "template", "sayso", CHART, "-n", "prod", *flags).stdout)):
        objects.setdefault(found["kind"], []).append(found)
    return objects


def cluster(objects):
    return objects["RayService"][0]["spec"]["rayClusterConfig"]


def serve_config(objects):
    return yaml.safe_load(objects["RayService"][0]["spec"]["serveConfigV2"])


def pods(objects):
    groups = {group["groupName"]: group["template"] for group in cluster(objects)["workerGroupSpecs"]}
    return {"head": cluster(objects)["headGroupSpec"]["template"], **groups}


def variables(container):
    return {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in container["env"]}


@contextmanager
def running(name, *args, log):
    with log.open("w") as file:
        process = subprocess.Popen([program(name), *map(str, args)], stdout=file, stderr=subprocess.STDOUT)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def eventually(condition, explain=str, seconds=120, period=0.25):
    deadline = monotonic() + seconds
    while not (result := condition()):
        assert monotonic() < deadline, explain()
        sleep(period)
    return result
