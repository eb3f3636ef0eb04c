"""What the chart renders, against the code that will read it."""

import json
import re
import shlex
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from helm.generate.__main__ import files
from sayso.operation.settings import Settings
from sayso.runtime.calibration.source import open_fits
from sayso_cluster.launch import haproxy
from sayso_cluster.sizing import size
from tests.commands import ROOT
from tests.helm.chart import CHART, EVERYTHING, EXAMPLES, LEAST, cluster, pods, render, run, serve_config, variables

VALUES = pytest.mark.parametrize("values", [*EXAMPLES.values(), EVERYTHING], ids=lambda path: path.stem)


def test_the_generated_files_are_up_to_date():
    assert [path.name for path, text in files().items() if path.read_text() != text] == [], "Run `make generate`."


@VALUES
def test_values_pass_lint_and_render_the_same_every_time(values):
    run("helm", "lint", "--strict", CHART, "-f", values)
    assert len({run("helm", "template", "sayso", CHART, "-f", values).stdout for _ in range(5)}) == 1


@VALUES
def test_the_serve_config_has_the_given_settings_and_the_code_s_autoscaling(values):
    from ray.serve.schema import ServeDeploySchema

    from sayso_cluster import autoscaling

    config, given = serve_config(render("-f", values)), yaml.safe_load(values.read_text())
    [application] = ServeDeploySchema.model_validate(config).applications
    assert given.get("settings", {}).items() <= application.args.items()

    replicas = yaml.safe_load((CHART / "values.yaml").read_text())["replicas"] | given.get("replicas", {})
    scaling = {
        "replicas": f"{replicas['min']}:{replicas['max']}",
        "target_tokens": replicas["targetTokens"],
        "scale_up_seconds": replicas["scaleUpSeconds"],
        "scale_down_seconds": replicas["scaleDownSeconds"],
    }
    gateway = yaml.safe_load((CHART / "values.yaml").read_text())["gateway"] | given.get("gateway", {})
    scaling |= {"gateways": gateway["count"], "max_gateways": gateway["maxCount"]}
    settings = Settings.parse(application.args | scaling)
    assert application.deployments[0].autoscaling_config == autoscaling.gateway_config(settings)
    assert application.deployments[1].autoscaling_config == autoscaling.config(settings)


@pytest.mark.parametrize(
    ("flags", "gpus", "replicas"),
    [
        ("worker.gpu=true", 1, 1),
        ("settings.tensor_parallel=4", 4, 1),
        ("worker.replicasPerGpu=3", 1, 3),
        ("worker.replicasPerGpu=6", 1, 6),
        ("worker.gpu=false,worker.resources.requests.cpu=3500m", 0, 1),
        ("worker.gpu=false,worker.resources.requests.cpu=500m", 0, 1),
    ],
)
def test_ray_s_autoscaler_finds_one_group_for_each_deployment_and_fills_its_pods(flags, gpus, replicas):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr as derive

    objects = render(*LEAST, "--set", flags)
    config = derive({"metadata": {"name": "sayso", "namespace": "prod"}, "spec": cluster(objects)})
    [application] = serve_config(objects)["applications"]
    settings = size(Settings.parse(application["args"]), gpus=0, cores=0)
    engine = {"CPU": settings.cpus_per_replica, "GPU": settings.gpus_per_replica}

    def room(needs):
        groups = {name: group["resources"] for name, group in config["available_node_types"].items()}
        fits = {name: min(has.get(key, 0) // n for key, n in needs.items() if n) for name, has in groups.items()}
        return {name: count for name, count in fits.items() if count}

    assert room(engine) == {"worker": replicas}
    assert room(application["deployments"][0]["ray_actor_options"]["resources"]) == {"gateway": 1}
    limits = {role: pod["spec"]["containers"][0]["resources"]["limits"] for role, pod in pods(objects).items()}
    assert [limits[role].get("nvidia.com/gpu", 0) for role in ("head", "gateway", "worker")] == [0, 0, gpus]


def test_a_calibration_file_reaches_the_application_whole():
    path = ROOT / "tests/stored/v1/calibration.json"
    [application] = serve_config(render(*LEAST, "--set-file", f"model.calibration={path}"))["applications"]
    assert open_fits(Settings.parse(application["args"]).calibration).file_sha256 == open_fits(str(path)).file_sha256


@pytest.mark.parametrize("place", ["/models/fits.json", f"s3://models/fits.json#sha256={'0' * 64}"])
def test_a_calibration_files_path_or_url_reaches_the_application(place):
    [application] = serve_config(render(*LEAST, "--set", f"model.calibration={place}"))["applications"]
    assert application["args"]["calibration"] == place


def test_a_file_too_large_for_a_release_is_refused_with_the_other_ways_to_give_it(tmp_path):
    (path := tmp_path / "fits.json").write_text(
        json.dumps({"format": "sayso-calibration", "format_version": 2, "fits": "A" * 400_000})
    )
    result = run("helm", "template", "sayso", CHART, *LEAST, "--set-file", f"model.calibration={path}", check=False)
    assert result.returncode == 1 and "in a bucket or on a volume" in result.stderr


def test_a_release_without_keys_must_say_so():
    assert "allowNoKey" in run("helm", "template", CHART, *LEAST, "--set", "allowNoKey=false", check=False).stderr


def test_the_shell_reads_the_gateways_resource_as_json():
    """KubeRay pastes start parameters into a command line."""
    [word] = shlex.split(cluster(render(*LEAST))["workerGroupSpecs"][0]["rayStartParams"]["resources"])
    assert json.loads(word) == {"sayso_gateway": 1}


@pytest.mark.parametrize("is_on", [True, False])
def test_every_ray_container_has_all_of_the_haproxy_flags_or_none(is_on):
    objects = render(*LEAST, "--set", f"haproxy={is_on}")
    containers = [pod["spec"]["containers"][0] for pod in pods(objects).values()]
    for found in map(variables, [*containers, cluster(objects)["autoscalerOptions"]]):
        assert {k: v for k, v in found.items() if k in haproxy.ENVIRONMENT} == (haproxy.ENVIRONMENT if is_on else {})
        assert (found["RAY_USAGE_STATS_ENABLED"], found["VLLM_NO_USAGE_STATS"]) == ("0", "1")


@pytest.mark.parametrize(
    ("change", "replacing"),
    [
        ("replicas.min=2,replicas.max=9,replicas.targetTokens=9,gateway.count=5,monitoring.slowSeconds=0.5", []),
        ("gateway.maxCount=9", []),
        ("model.name=other/model", ["NewCluster"]),
        ("settings.context_limit=512", ["NewCluster"]),
        *(
            (change, ["NewCluster", "Recreate"])
            for change in (
                "image.tag=b",
                "secrets.apiKeys=k",
                "settings.tensor_parallel=2",
                "head.tolerations[0].key=a",
            )
        ),
    ],
)
def test_which_changes_replace_the_cluster(change, replacing):
    def identity(strategy, *flags):
        """KubeRay compares clusters without their counts and tolerations; Helm goes by the name."""
        objects = render(*LEAST, "--set", f"upgradeStrategy={strategy}", *flags)
        for group in cluster(objects)["workerGroupSpecs"]:
            del group["replicas"]
        for pod in pods(objects).values():
            pod["spec"].pop("tolerations", None)
        return cluster(objects) if strategy == "NewCluster" else objects["RayService"][0]["metadata"]["name"]

    strategies = ("NewCluster", "Recreate")
    assert [s for s in strategies if identity(s) != identity(s, "--set", change)] == replacing


def test_the_longest_name_still_fits_when_it_gains_a_digest():
    [service] = render("-f", EVERYTHING, "--set", "upgradeStrategy=Recreate")["RayService"]
    assert len(service["metadata"]["name"]) <= 47


def test_secrets_and_volumes_reach_only_the_pods_that_need_them():
    specs = {role: pod["spec"] for role, pod in pods(render("-f", EVERYTHING)).items()}
    env = {role: variables(spec["containers"][0]) for role, spec in specs.items()}
    assert {role for role in env if "HF_TOKEN" in env[role]} == {"head", "worker"}
    assert {found["HF_HUB_OFFLINE"] for found in env.values()} == {"1"}
    assert {role: [volume["name"] for volume in spec.get("volumes", ())] for role, spec in specs.items()} == {
        "head": [],
        "gateway": ["keys"],
        "worker": ["shared-mem", "cache", "models", "certificates"],
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), {(8000,): False, (8265, 8000): True, (8080,): True}),
        (("--set-json", 'networkPolicy={"operator":[],"prometheus":[]}'), {(8000,): False}),
        (("-f", EVERYTHING), {(8000,): True, (8265, 8000): True, (8080,): True}),
    ],
)
def test_no_port_but_the_api_s_is_ever_open_to_everyone(flags, expected):
    [policy] = render(*flags, *(() if EVERYTHING in flags else LEAST))["NetworkPolicy"]
    own, *others = policy["spec"]["ingress"]
    assert own == {"from": [{"podSelector": policy["spec"]["podSelector"]}]}
    assert {tuple(port["port"] for port in rule["ports"]): bool(rule.get("from")) for rule in others} == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("gateway.count=1", {}),
        ("gateway.count=3,replicas.min=4,replicas.max=8", {"sayso-gateway": 2, "sayso-worker": 3}),
        ("replicas.min=3,replicas.max=8,worker.replicasPerGpu=3", {"sayso-gateway": 1}),
    ],
)
def test_a_disruption_budget_always_lets_one_pod_go(flags, expected):
    budgets = render(*LEAST, "--set", flags).get("PodDisruptionBudget", [])
    assert {budget["metadata"]["name"]: budget["spec"]["minAvailable"] for budget in budgets} == expected


def test_each_role_gets_its_own_additions_and_every_pod_the_common_ones():
    objects = render("-f", EVERYTHING)
    specs = {role: pod["spec"] for role, pod in pods(objects).items()}
    [account], name = objects["ServiceAccount"], objects["RayService"][0]["metadata"]["name"]
    assert account["metadata"]["annotations"] == {"example.com/role": "reader"}
    assert {role: (spec.get("serviceAccountName"), spec.get("priorityClassName")) for role, spec in specs.items()} == {
        "head": (None, "serving"),
        "gateway": (name, None),
        "worker": (name, "serving"),
    }
    assert all(spec["containers"][0]["envFrom"] == [{"secretRef": {"name": "bucket"}}] for spec in specs.values())
    [prepare], [ray] = specs["worker"]["initContainers"], specs["worker"]["containers"]
    assert all(prepare[field] == ray[field] for field in ("image", "envFrom", "securityContext"))
    assert {"name": "certificates", "mountPath": "/etc/certificates"} in ray["volumeMounts"]
    [spread] = specs["worker"]["topologySpreadConstraints"]
    assert spread["topologyKey"] == "zone"
    counted = spread["labelSelector"]["matchLabels"].items()
    assert [role for role, pod in pods(objects).items() if counted <= pod["metadata"]["labels"].items()] == ["worker"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("haproxy=true", "10Gi"),
        ("volumes.cache.emptyDir.sizeLimit=1Ti", "10Gi"),
        ("volumes.cache.persistentVolumeClaim.claimName=a", "5Gi"),
        ("worker.resources.requests.ephemeral-storage=60Gi", "60Gi"),
        # Kubernetes then takes the limit as the request.
        ("worker.resources.limits.ephemeral-storage=3Gi", None),
    ],
)
def test_a_worker_requests_disk_for_its_download(flags, expected):
    spec = pods(render(*LEAST, "--set", flags))["worker"]["spec"]
    assert spec["containers"][0]["resources"]["requests"].get("ephemeral-storage") == expected
    assert "serviceAccountName" not in spec


def test_the_dashboards_reach_their_config_maps_unchanged():
    shipped = {name: text for found in render("-f", EVERYTHING)["ConfigMap"] for name, text in found["data"].items()}
    assert shipped == {f"sayso-{path.name}": path.read_text() for path in (CHART / "dashboards").iterdir()}


def test_helm_test_sends_the_first_key(tmp_path):
    (tmp_path / "keys").write_bytes(b"# support\r\n\r\n  first rate=5\r\nsecond\r\n")
    [pod] = render("-f", EVERYTHING)["Pod"]
    *shell, script = pod["spec"]["containers"][0]["command"]
    script = "sayso() { printenv TYPESAFE_API_KEY; }\n" + script
    assert subprocess.check_output(["env", f"KEYS={tmp_path / 'keys'}", *shell, script]) == b"first\n"


def test_the_image_has_the_versions_and_the_user_that_the_chart_counts_on():
    text, objects = (ROOT / "cluster/Dockerfile").read_text(), render(*LEAST)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [vllm] = re.findall(r"^FROM .*:v(.+)", text, re.MULTILINE)
    assert f"vllm=={vllm}" in project["optional-dependencies"]["vllm"]
    assert re.findall(r"ray==(\S+)", text) == [cluster(objects)["rayVersion"]] == [version("ray")]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
    user = pods(objects)["worker"]["spec"]["securityContext"]["runAsUser"]
    assert re.findall(r"^USER (.+)", text, re.MULTILINE)[-1] == str(user)
    [home] = re.findall(r"HOME=(\S+)", text)
    assert f"echo '{{}}' > {home}/ray_bootstrap_config.yaml" in text


def test_a_volume_turns_the_decision_log_on_and_only_the_gateways_mount_it():
    objects = render(*LEAST, "--set", "volumes.decisionLog.persistentVolumeClaim.claimName=log")
    folder = serve_config(objects)["applications"][0]["args"]["decision_log"]
    mounts = {role: pod["spec"]["containers"][0].get("volumeMounts", []) for role, pod in pods(objects).items()}
    assert [role for role, own in mounts.items() if any(mount["mountPath"] == folder for mount in own)] == ["gateway"]
    refused = run("helm", "template", CHART, *LEAST, "--set", "settings.decision_log_states=true", check=False)
    assert "need volumes.decisionLog" in refused.stderr


def test_a_worker_compiles_its_kernels_into_the_cache_volume():
    [container] = pods(render(*LEAST))["worker"]["spec"]["containers"]
    [volume] = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "cache"]
    kept = {name for name, value in variables(container).items() if Path(value).is_relative_to(volume)}
    assert kept >= {"XDG_CACHE_HOME", "FLASHINFER_WORKSPACE_BASE", "TRITON_CACHE_DIR", "CUTE_DSL_CACHE_DIR"}
