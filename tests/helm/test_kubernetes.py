"""The chart against a real kube-apiserver and etcd. No operator or kubelet runs, so no pod starts."""

import json
import secrets
import ssl
from contextlib import suppress
from functools import partial

import httpx
import pytest
import yaml

from tests.commands import free_port
from tests.helm import crds
from tests.helm.chart import CATALOG, CHART, EVERYTHING, EXAMPLES, LEAST, eventually, pods, render, run, running

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
STRICT_DRY_RUN = {"fieldValidation": "Strict", "dryRun": "All"}


class Kubernetes:
    def __init__(self, api, config):
        self.api, self.config = api, config

    def helm(self, *args, check=True):
        return run("helm", *args, check=check, KUBECONFIG=self.config)

    def namespace(self):
        metadata = {"name": f"n{secrets.token_hex(4)}", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        return metadata["name"]

    def path(self, namespace, found):
        kind, version = found["kind"].lower(), found["apiVersion"]
        plural = kind[:-1] + "ies" if kind.endswith("y") else kind + ("es" if kind.endswith("s") else "s")
        return f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{namespace}/{plural}"

    def get(self, namespace, found):
        return self.api.get(f"{self.path(namespace, found)}/{found['metadata']['name']}")

    def finish_deletions(self, namespace, service):
        """KubeRay lets a deleted RayService go once it has removed its cluster."""
        path, merge = self.path(namespace, service), {"content-type": "application/merge-patch+json"}
        for metadata in (found["metadata"] for found in self.api.get(path).json()["items"]):
            if "deletionTimestamp" in metadata:
                self.api.patch(f"{path}/{metadata['name']}", json={"metadata": {"finalizers": None}}, headers=merge)

    def dry_run(self, namespace, found):
        found = found | {"metadata": found["metadata"] | {"name": "dry-run", "namespace": namespace}}
        return self.api.post(self.path(namespace, found), json=found, params=STRICT_DRY_RUN)


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    key, certificate, url = folder / "key.pem", folder / "certificate.pem", f"https://127.0.0.1:{port}"
    subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", certificate)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    store = (
        *(f"--data-dir={folder / 'etcd'}", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"),
    )
    server = (
        *(f"--etcd-servers={etcd}", f"--secure-port={port}", "--bind-address=127.0.0.1"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}", f"--token-auth-file={folder}/tokens.csv"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        # Default service accounts are made by the controller manager, which does not run.
        *("--service-account-issuer=test", "--disable-admission-plugins=ServiceAccount", "--authorization-mode=RBAC"),
    )
    options = {"headers": {"authorization": f"Bearer {token}"}, "trust_env": False, "timeout": 60}
    with (
        running("etcd", *store, log=folder / "etcd.log"),
        running("kube-apiserver", *server, log=folder / "server.log"),
        httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=certificate), **options) as api,
    ):

        def answers(path):
            with suppress(httpx.TransportError):
                return api.get(path).is_success

        eventually(lambda: answers("/readyz"), (folder / "server.log").read_text)
        for group, kind in (*crds.KINDS, ("ray.io", "RayCluster")):
            api.post(CRDS, json=crds.definition(group, kind)).raise_for_status()
            eventually(partial(answers, f"/apis/{group}/v1/{kind.lower()}s"))
        nvidia = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        api.post("/apis/node.k8s.io/v1/runtimeclasses", json=nvidia).raise_for_status()
        serving = {"metadata": {"name": "serving"}, "value": 1000}
        api.post("/apis/scheduling.k8s.io/v1/priorityclasses", json=serving).raise_for_status()
        yield Kubernetes(api, folder / "config")


def installed(kubernetes, namespace, what="manifest"):
    return list(filter(None, yaml.safe_load_all(kubernetes.helm("get", what, "sayso", "-n", namespace).stdout)))


def operator_s_objects(service):
    """What KubeRay makes from a RayService, with the containers that it adds."""
    for role, template in pods({"RayService": [service]}).items():
        [ray] = template["spec"]["containers"]
        if role == "head":
            options = service["spec"]["rayClusterConfig"]["autoscalerOptions"]
            added = {"name": "autoscaler", "image": ray["image"]} | {k: options[k] for k in ("securityContext", "env")}
            more = {"containers": [ray, added]}
        else:
            copied = {name: ray[name] for name in ray.keys() & {"image", "securityContext", "env", "volumeMounts"}}
            more = {"initContainers": [{"name": "wait-gcs-ready", **copied}]}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"] | more}
    yield {"apiVersion": "v1", "kind": "Service", **service["spec"]["serveService"]}


@pytest.mark.parametrize("values", [*EXAMPLES.values(), CATALOG, EVERYTHING], ids=lambda path: path.stem)
def test_a_release_installs_upgrades_rolls_back_and_uninstalls(kubernetes, values):
    namespace = kubernetes.namespace()
    release = ("sayso", CHART, "-n", namespace, "-f", values)
    first = kubernetes.helm("install", *release)
    assert f"helm -n {namespace} test sayso" in first.stdout
    assert "warning" not in first.stderr.lower()

    objects = installed(kubernetes, namespace)
    [service] = [found for found in objects if found["kind"] == "RayService"]
    for found in (*objects, *installed(kubernetes, namespace, "hooks"), *operator_s_objects(service)):
        response = kubernetes.dry_run(namespace, found)
        assert (response.status_code, response.headers.get("warning")) == (201, None), response.text

    def most():
        kubernetes.finish_deletions(namespace, service)
        [only] = kubernetes.api.get(kubernetes.path(namespace, service)).json()["items"]
        config = yaml.safe_load(only["spec"]["serveConfigV2"])
        deployments = (each for application in config["applications"] for each in application["deployments"])
        return max(each["autoscaling_config"]["max_replicas"] for each in deployments if each["name"] == "engine")

    before = most()
    whose = "models.large." if values == CATALOG else ""
    kubernetes.helm("upgrade", *release, "--set", f"{whose}replicas.max=20,image.tag=next")
    assert most() == 20
    kubernetes.helm("rollback", "sayso", "-n", namespace)
    assert most() == before
    kubernetes.helm("uninstall", "sayso", "-n", namespace)
    kubernetes.finish_deletions(namespace, service)
    assert {kubernetes.get(namespace, found).status_code for found in objects} == {404}


@pytest.mark.parametrize(
    ("strategy", "change", "expected"),
    [
        ("NewCluster", "models.base.model=example/base", ["small", "spare", "base"]),
        ("Recreate", "models.base.model=example/base,routes.new=base", ["small", "spare", "base"]),
        ("NewCluster", "routes.new=small", ["small", "spare"]),
        # These need another cluster, which starts without the removed model's group.
        ("NewCluster", "models.base.model=example/base,routes.new=base", ["base", "small"]),
        ("Recreate", "image.tag=next", ["small"]),
    ],
)
def test_a_catalog_keeps_its_cluster_s_groups_when_only_its_models_change(kubernetes, strategy, change, expected):
    def apply(more):
        values = f"image.repository=sayso,allowNoKey=true,upgradeStrategy={strategy},defaultModel=small,{more}"
        flags = ("--set", "models.small.model=example/small", "--set", values)
        kubernetes.helm("upgrade", "--install", "sayso", CHART, "-n", namespace, *flags)
        [service] = [found for found in installed(kubernetes, namespace) if found["kind"] == "RayService"]
        return service

    namespace = kubernetes.namespace()
    first = apply("models.spare.model=example/spare")
    # This is what KubeRay makes, once the autoscaler has added gateways.
    metadata, spec = first["metadata"], first["spec"]["rayClusterConfig"]
    metadata["labels"]["ray.io/originated-from-cr-name"] = metadata["name"]
    spec["workerGroupSpecs"][0]["replicas"] = 5
    running = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec}
    kubernetes.api.post(kubernetes.path(namespace, running), json=running).raise_for_status()

    apply("gateway.count=2")
    last, is_kept = apply(change), "spare" in expected
    gateways, *workers = last["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert [group["groupName"].removeprefix("worker-") for group in workers] == expected
    assert gateways["replicas"] == (5 if is_kept else 2)
    assert (last["metadata"]["name"] == metadata["name"]) == (is_kept or strategy == "NewCluster")


def test_null_removes_a_model_and_a_route_s_old_kind(kubernetes):
    namespace = kubernetes.namespace()
    kubernetes.helm("install", "sayso", CHART, "-n", namespace, "-f", CATALOG)
    changes = "models.large=null,routes.support.cascade=null,routes.support.model=small"
    kubernetes.helm("upgrade", "sayso", CHART, "-n", namespace, "--reset-then-reuse-values", "--set", changes)
    [service] = [found for found in installed(kubernetes, namespace) if found["kind"] == "RayService"]
    front, _ = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"]
    assert front["args"]["models"] == ["small"]
    assert front["deployments"][0]["user_config"]["routes"] == {"support": {"model": "small"}}


def test_the_server_would_refuse_a_root_pod(kubernetes):
    namespace = kubernetes.namespace()
    kubernetes.helm("install", "sayso", CHART, "-n", namespace, *LEAST, "--set", "podSecurityContext.runAsUser=0")
    [service] = [found for found in installed(kubernetes, namespace) if found["kind"] == "RayService"]
    assert "violates PodSecurity" in kubernetes.dry_run(namespace, next(operator_s_objects(service))).text


def test_the_server_would_refuse_a_misspelt_field_in_each_kind_whose_definition_is_at_hand(kubernetes):
    kinds = [kind for group, kind in crds.KINDS if crds.real_definition(group, kind)]
    if not kinds:
        pytest.skip("SAYSO_TEST_CRD_DIR is not set, so the fields of the chart's custom kinds are not checked")
    namespace, objects = kubernetes.namespace(), render("-f", EVERYTHING)
    for kind in kinds:
        [found] = objects[kind]
        assert kubernetes.dry_run(namespace, found).status_code == 201
        found["spec"]["misspelt"] = True
        assert "unknown field" in kubernetes.dry_run(namespace, found).text


@pytest.mark.parametrize(
    ("name", "wrong", "phrases"),
    [
        ("sayso", "model.name=", ["model.name is required"]),
        ("sayso", "image.repository=", ["image.repository is required"]),
        ("sayso", "image.repository=localhost:5000/sayso:1", ["image.repository", "image.tag"]),
        ("sayso", "gateway.resources.requests.memory=4097Mi", ["gateway.resources.limits.memory, 4Gi"]),
        ("sayso", "model.revision=main", ["model.revision", '"main"']),
        ("sayso", f"model.name=/models/a,model.revision={'a' * 40}", ["model.revision", "folder"]),
        ("sayso", "model.name=s3://models/a", ["model.revision is required", "sayso inspect s3://models/a"]),
        ("sayso", "serviceAccount.annotations.a=b", ["serviceAccount.create=true"]),
        ("sayso", "model.name=gs://models/a", ["model.name", "s3://BUCKET/PREFIX"]),
        ("sayso", "worker.extraVolumes[0].name=cache", ["worker.extraVolumes", '"cache"']),
        ("sayso", "gateway.extraVolumeMounts[0].name=a,gateway.extraVolumeMounts[0].mountPath=/a", ['volume "a"']),
        ("sayso", "worker.extraVolumeMounts[0].name=cache", ["/worker/extraVolumeMounts/0", "mountPath"]),
        ("sayso", "head.initContainers[0].name=ray", ["head.initContainers", '"ray"']),
        ("sayso", "worker.topologySpreadConstraints[0].maxSkew=1", ["topologyKey"]),
        ("sayso", "replicas.min=3,replicas.max=2", ["replicas.min, 3", "replicas.max, 2"]),
        ("sayso", "replicas.max=0", ["/replicas/max"]),
        ("sayso", "replica.max=2", ["'replica' not allowed"]),
        ("sayso", "worker.resources.limit.cpu=2", ["/worker/resources", "'limit' not allowed"]),
        ("sayso", "settings.context_limt=512", ["/settings", "'context_limt' not allowed"]),
        ("sayso", "settings.dtype=int4", ["/settings/dtype", "bfloat16"]),
        ("sayso", "settings.tensor_parallel=2,worker.replicasPerGpu=2", ["worker.replicasPerGpu"]),
        ("sayso", "settings.tensor_parallel=2,worker.gpu=false", ["settings.tensor_parallel", "worker.gpu"]),
        ("sayso", "volumes.models.emptyDir.medium=Memory", ["model.name", "/models"]),
        ("sayso", "model.calibration=fits.json", ["model.calibration", "--set-file"]),
        ("sayso", "settings.features_route=true", ["features_route needs secrets.apiKeys"]),
        ("sayso", "monitoring.enabled=true", ["secrets.rayToken"]),
        ("sayso", "monitoring.disabledAlerts={SaysoSlw}", ["/monitoring/disabledAlerts"]),
        ("sayso", "ingress.enabled=true", ["ingress.host"]),
        ("sayso", f"nameOverride={'a' * 48}", ["nameOverride", "48 characters"]),
        ("a" * 48, "haproxy=true", ["release's name", "48 characters"]),
        ("1st", "haproxy=true", ["release's name", "start with a letter"]),
    ],
)
def test_a_wrong_value_fails_the_install_and_is_named(kubernetes, name, wrong, phrases):
    result = kubernetes.helm("install", name, CHART, *LEAST, "--set", wrong, check=False)
    assert result.returncode == 1
    assert all(phrase in result.stderr for phrase in phrases), result.stderr
