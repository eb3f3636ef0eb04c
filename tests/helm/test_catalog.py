"""What the chart renders for several models, against the code that will read it."""

import pytest

from sayso.operation.settings import Settings
from sayso.server.catalog import routes
from tests.commands import ROOT
from tests.helm.chart import CATALOG, CHART, LEAST, cluster, render, run, serve_config

FITS = ROOT / "tests/stored/v1/calibration.json"


def rendered(*flags):
    objects = render("-f", CATALOG, *flags)
    return cluster(objects), {each["name"]: each for each in serve_config(objects)["applications"]}


def test_each_model_has_its_own_application_settings_and_pods():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr as derive
    from ray.serve.schema import ServeDeploySchema

    from sayso_cluster.app import build_gateways

    run("helm", "lint", "--strict", CHART, "-f", CATALOG)
    spec, applications = rendered(
        "--set", "settings.max_images=4,models.small.max_images=0,models.large.replicas.min=0"
    )
    ServeDeploySchema.model_validate({"applications": list(applications.values())})
    front = applications.pop("sayso")
    assert build_gateways(front["args"])
    assert routes.parse(front["deployments"][0]["user_config"]["routes"], front["args"]["models"], "support")
    groups = derive({"metadata": {"name": "sayso", "namespace": "prod"}, "spec": spec})["available_node_types"]
    found = {}
    for application in applications.values():
        settings, [engine] = Settings.parse(application["args"]), application["deployments"]
        options, scaling = engine["ray_actor_options"], engine["autoscaling_config"]
        needs = {"CPU": options["num_cpus"], "GPU": options["num_gpus"], **options["resources"]}
        homes = [name for name, g in groups.items() if all(g["resources"].get(k, 0) >= n for k, n in needs.items())]
        found[settings.name] = homes, needs["GPU"], settings.max_images, scaling["min_replicas"]
    assert found == {"small": (["worker-small"], 0, 0, 2), "large": (["worker-large"], 1, 4, 0)}
    assert [group["replicas"] for group in spec["workerGroupSpecs"]] == [2, 0, 2]
    [_, budget] = render("-f", CATALOG)["PodDisruptionBudget"]
    assert budget["spec"]["selector"]["matchLabels"]["ray.io/group"] == "worker-small"


@pytest.mark.parametrize(
    ("flags", "restarted"),
    [
        (("--set-file", f"models.small.calibration={FITS}"), []),
        (("--set", "routes.new.split.small=1"), []),
        (("--set", "models.large.replicas.max=9"), []),
        (("--set", "models.large.model=example/other,models.large.dtype=float16"), ["sayso-large"]),
        (("--set", "settings.playground=false"), ["sayso"]),
    ],
    ids=str,
)
def test_a_change_keeps_the_cluster_and_restarts_only_its_own_application(flags, restarted):
    (spec, before), (new_spec, after) = rendered(), rendered(*flags)
    assert spec == new_spec and before != after
    assert [name for name in before if before[name]["args"] != after[name]["args"]] == restarted


def test_a_model_whose_name_sorts_last_only_adds_a_group():
    (spec, before), (new_spec, after) = rendered(), rendered("--set", "models.third.model=example/third")
    assert new_spec["workerGroupSpecs"].pop()["groupName"] == "worker-third" and spec == new_spec
    assert [name for name in before if before[name] != after[name]] == ["sayso"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("model.name=example/model", "With models, leave out model"),
        ("defaultModel=", "defaultModel should name a route or one of the models: large, small"),
        ("routes.new=huge", 'routes.new names "huge", and the models are large, small'),
        ("routes.small=large", "has a model's name"),
        ("routes.support.model=small", "exactly one of"),
        ("routes.new.split.small=0", "needs a weight above 0"),
        ("routes.new.model=small,routes.new.shadow=small", "names one model twice"),
        ("models.small.revision=main", "models.small.revision is"),
        ("models.small.replicas.min=5", "models.small.replicas.min, 5, is above models.small.replicas.max, 4"),
        ("models.small.calibration=s3://models/fits.json", "models.small.calibration must end in #sha256=HASH"),
        ("models.small.calibration=/fits.json#sha256=abc", "models.small.calibration has a malformed hash"),
        (f"models.small.calibration=s3://models#sha256={'0' * 64}", "models.small.calibration names no file"),
        ("models.small.playground=false", "playground"),
        ("models.Big.model=example/big", "Big"),
    ],
)
def test_a_mistake_is_refused_with_its_place(flags, message):
    result = run("helm", "template", "sayso", CHART, "-f", CATALOG, "--set", flags, check=False)
    assert result.returncode == 1 and message in result.stderr


def test_routes_need_a_catalog():
    assert "need models" in run("helm", "template", CHART, *LEAST, "--set", "routes.a=b", check=False).stderr
