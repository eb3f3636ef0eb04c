"""The chart under the real KubeRay operator. `make test-cluster` runs these inside the node, in this order.

Each step first brings the release to the state that it needs, so `ARGS="-k head"` runs one alone.
"""

import json
import random
import re
import secrets
import time
from contextlib import contextmanager

import psutil
import pytest

from tests import catalogs, samples
from tests.helm.chart import eventually, run
from tests.helm.prometheus import QUALITY_QUERIES, QUERIES, running_prometheus, scrape_job
from tests.kubernetes import release as cluster
from tests.kubernetes.release import NODE, URL, containers, endpoints, get, helm, kubectl, name_of, pods, ready, wait
from tests.kubernetes.services import MODEL, RAY_TOKEN, REDIS_PASSWORD, prepared_release
from tests.oracle import Oracle
from tests.traffic import Traffic, keeping_gateways_busy

# A request may name the model "other" only once this setting has taken effect.
NEW_SETTING = "settings.aliases={jev-*,other}"
RECREATE = "upgradeStrategy=Recreate"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with prepared_release(tmp_path_factory.mktemp("services")) as release:
        yield release


@pytest.fixture(scope="module")
def clients(release):
    """Clients ask throughout the block. No answer may be wrong, and no call may fail unless there is `downtime`."""
    traffic = Traffic(Oracle(MODEL))

    @contextmanager
    def clients(*, downtime=False, **options):
        began = time.monotonic()
        with traffic.asking(URL, release.key, **{"clients": 2} | options) as tally:
            yield tally
            time.sleep(5)
        print(f"\n  {tally}, in {time.monotonic() - began:.0f} s", end=" ")
        assert len(tally.seconds) > len(tally.errors)
        assert not (problems := tally.wrong if downtime else tally.problems), "\n".join(problems)
        assert {getattr(error, "status", 503) for error in tally.errors} <= {503}

    return clients


def test_an_install_becomes_ready_and_passes_helm_test(release, clients):
    release.start(workers=2)
    with clients():
        assert '"refund"' in helm("test", "sayso", "--logs")
    assert endpoints("sayso") == {name_of(pod) for pod in ready("gateway") + ready("worker")}
    assert endpoints("sayso-head-svc") == {name_of(pod) for pod in ready("head")}
    worker = ready("worker")[0]
    assert (worker["spec"]["serviceAccountName"], worker["spec"]["priority"]) == ("sayso", 1000)
    assert kubectl("exec", name_of(worker), "-c", "ray", "--", "ls", "/extra").split() == ["prepared"]


@pytest.mark.parametrize("role", ["worker", "gateway"])
def test_no_call_fails_when_a_pod_is_deleted(release, clients, role):
    release.start(workers=2)
    with clients():
        kubectl("delete", "pod", name_of(ready(role)[0]))
        release.settle(2)


@pytest.mark.parametrize("harm", [psutil.Process.kill, psutil.Process.suspend], ids=["killed", "frozen"])
def test_a_pod_without_a_proxy_leaves_the_service_and_comes_back(release, clients, harm):
    release.start(workers=2)
    pod = ready("gateway")[0]
    with clients():
        [proxy] = cluster.processes(pod, "haproxy")
        began = time.monotonic()
        harm(proxy)
        eventually(lambda: name_of(pod) not in endpoints("sayso"), seconds=5)
        print(f"\n  It left after {time.monotonic() - began:.1f} s", end="")
        eventually(lambda: name_of(pod) in endpoints("sayso") or name_of(pod) not in map(name_of, pods()), period=1)
        print(f", and was back after {time.monotonic() - began:.0f} s.", end="")
        release.settle(2)
        assert not proxy.is_running() or proxy.status() == psutil.STATUS_ZOMBIE


def test_no_call_fails_when_the_head_is_deleted(release, clients):
    release.start(workers=2)
    replicas = release.replicas()
    with clients():
        kubectl("delete", "pod", name_of(ready("head")[0]))
        release.settle(2)
        time.sleep(30)
    assert release.replicas() == replicas


def test_a_rotated_key_takes_effect_with_no_restart(release, clients):
    def set_keys(*keys):
        kubectl(
            "patch",
            "secret",
            "api-keys",
            "-p",
            json.dumps({"stringData": {"keys": "\n".join(f"{key} tenant=support" for key in keys)}}),
        )

    release.start(workers=2)
    before, old, new = containers(), release.key, secrets.token_hex(16)
    assert release.statuses(key=new) == {401}
    with clients():
        set_keys(old, new)
        wait(lambda: release.statuses(key=new) == release.statuses(key=new) == {200})
    release.key = new
    with clients():
        set_keys(new)
        wait(lambda: release.statuses(key=old) == {401})
    assert containers() == before


def test_counts_and_policies_change_with_no_restart(release, clients):
    release.start(workers=2)
    before = containers()
    with clients():
        release.apply(
            "replicas.min=2,replicas.max=3,gateway.count=3,networkPolicy.enabled=false,monitoring.slowSeconds=9"
        )
        wait(lambda: len(ready("gateway")) == 3)
        assert containers() > before
        during = containers()
        release.start("ingress.enabled=true,ingress.host=sayso.example.com", workers=1)
    assert containers() < during


@contextmanager
def scraping(folder, model="tiny"):
    """Debian's Prometheus cannot ask Kubernetes for pods. So `discover` lists those that the PodMonitor selects."""
    [monitor], [rule] = get("podmonitors"), get("prometheusrules")
    job, selector = scrape_job(monitor, RAY_TOKEN), monitor["spec"]["selector"]
    labels = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
    labels += [f"{e['key']} {e['operator'].lower()} ({','.join(e['values'])})" for e in selector["matchExpressions"]]
    job["file_sd_configs"] = [{"files": [str(folder / "targets.json")]}]

    def discover():
        targets = [
            {"targets": [f"{pod['status']['podIP']}:{port['containerPort']}"], "labels": labels_of(pod)}
            for pod in get("pods", "-l", ",".join(labels))
            for container in pod["spec"]["containers"]
            for port in container.get("ports", ())
            if port["name"] == monitor["spec"]["podMetricsEndpoints"][0]["port"]
        ]
        (folder / "targets.json").write_text(json.dumps(targets))

    def labels_of(pod):
        own = {re.sub(r"\W", "_", f"__meta_kubernetes_pod_label_{k}"): v for k, v in pod["metadata"]["labels"].items()}
        return own | {"namespace": "prod", "pod": name_of(pod)}

    discover()
    with running_prometheus(folder, job, rule, "10s", model) as query:
        yield query, discover


def test_workers_follow_the_load_and_every_panel_shows_it(release, clients, tmp_path):
    release.start(workers=1)
    with scraping(tmp_path) as (prometheus, discover), clients():
        with clients(clients=1, next_state=lambda: samples.words(2000, random.random())):
            release.settle(2)
            discover()

            def empty_panels():
                # The panel of errors needs one, and NaN is not at least 0.
                release.request("/v1/systemone", {"model": "jev-latest"})
                return [name for name, query in QUERIES.items() if not prometheus(f"({query}) >= 0")]

            eventually(lambda: not empty_panels(), empty_panels, seconds=60, period=5)
            eventually(lambda: [value for _, value in prometheus("up")] == [1] * 5, lambda: prometheus("up"), period=5)
        release.settle(1)


def test_gateways_follow_the_load(release, clients):
    release.start("gateway.maxCount=2", gateways=1)
    with clients(clients=1):
        with keeping_gateways_busy(URL, release.key):
            wait(lambda: len(pods("gateway")) == 2)
        wait(lambda: len(ready("gateway")) == 2)
        release.settle(1)


@pytest.mark.timeout(4 * cluster.START_SECONDS)
def test_no_call_fails_in_an_upgrade_to_a_new_cluster_or_in_its_rollback(release, clients):
    # Two clusters run at once, and Ray's pods fail to start on a node that has no CPU to spare.
    release.start(gateways=1)
    for change, status in ((lambda: release.apply(NEW_SETTING), 200), (lambda: helm("rollback", "sayso"), 400)):
        [old] = get("rayclusters")
        with clients(clients=1):
            change()
            wait(lambda status=status: getattr(release.ask(model="other"), "status_code", None) == status)
            release.settle(1)
        assert name_of(old) not in map(name_of, get("rayclusters"))
        assert release.statuses(model="other") == {status}


def test_a_changed_service_is_made_anew_once_it_is_deleted(release):
    def annotations():
        return [
            found["metadata"].get("annotations") for found in get("services", "--field-selector=metadata.name=sayso")
        ]

    release.start(gateways=1)
    before = containers()
    release.start("service.annotations.team=support", gateways=1)
    time.sleep(10)
    assert annotations() == [None]
    kubectl("delete", "service", "sayso")
    wait(lambda: annotations() == [{"team": "support"}])
    release.settle(1)
    assert containers() == before


def test_a_request_brings_a_worker_up_from_a_minimum_of_zero(release, clients):
    release.start(workers=0, gateways=1)
    assert release.request("/health").json()["status"] == "idle"
    with clients(downtime=True):
        release.settle(1)


def test_recreate_stops_the_old_cluster_for_a_change_to_the_pods(release, clients):
    release.start(RECREATE)
    old = set(map(name_of, pods()))
    with clients(downtime=True) as tally:
        release.apply(RECREATE, "podLabels.team=support")
        wait(lambda: not old & set(map(name_of, pods())))
        release.settle(1)
    assert tally.errors


def test_recreate_replaces_the_replica_on_its_own_pod_for_a_setting(release, clients):
    release.start(RECREATE, "podLabels.team=support")
    [before] = get("rayclusters")
    replicas, workers = release.replicas(), list(map(name_of, pods("worker")))
    with clients(downtime=True):
        release.apply(RECREATE, "podLabels.team=support", NEW_SETTING)
        wait(lambda: release.statuses(model="other") == {200} and not replicas & release.replicas())
        release.settle(1)
    assert list(map(name_of, get("rayclusters"))) == [name_of(before)]
    assert list(map(name_of, pods("worker"))) == workers


@pytest.mark.timeout(4 * cluster.START_SECONDS)
def test_a_catalog_of_two_takes_a_fit_and_a_canary_and_changes_one_model_alone(release, open_checkpoint, tmp_path):
    def apply(canary, temperature, **next_settings):
        fits = catalogs.fits_text(open_checkpoint(MODEL), temperature)
        own = {"model": release.model, "revision": release.revision, "engine": "transformers"}
        models = {"current": own | {"calibration": fits}, "next": own | next_settings}
        values = {"models": models, "defaultModel": "live", "routes": catalogs.routes(canary)}
        (tmp_path / "catalog.json").write_text(json.dumps(values))
        release.apply("model.name=,model.revision=,replicas.max=1", file=tmp_path / "catalog.json")

    def replicas(model):
        replies = [release.ask(model=model) for _ in range(3)]
        return {reply.headers["x-sayso-replica"] for reply in replies if reply and reply.is_success}

    def post(path, **body):
        return release.request(path, body)

    if get("rayservices"):
        helm("uninstall", "sayso")
        wait(lambda: not pods())
    release.gateways = 1
    apply(0, 2)
    wait(lambda: [cluster.has_condition(each, "Ready") for each in get("rayservices")] == [True] and replicas("next"))
    assert sorted(pod["metadata"]["labels"]["ray.io/group"] for pod in ready("worker")) == [
        "worker-current",
        "worker-next",
    ]
    before, current, following = containers(), replicas("current"), replicas("next")

    with scraping(tmp_path, ".*") as (prometheus, _), catalogs.asking(post, Oracle(MODEL)) as seen:
        wait(lambda: seen[-1:] == [("current", 2)])
        for change, answer in (((0, 3), ("current", 3)), ((100, 3), ("next", 1))):
            began = time.monotonic()
            apply(*change)
            eventually(lambda answer=answer: seen[-1] == answer, period=0.5)
            print(f"\n  {answer} answered after {time.monotonic() - began:.0f} s", end="")

        def empty_panels():
            catalogs.fill_panels(post)
            return [name for name, query in QUALITY_QUERIES.items() if not prometheus(f"({query}) >= 0")]

        eventually(lambda: not empty_panels(), empty_panels, period=10)
    print(f"\n  {len(seen)} calls, and none failed or was wrong", end=" ")
    assert (containers(), replicas("current"), replicas("next")) == (before, current, following)

    apply(0, 3, context_limit=2048)
    wait(lambda: replicas("next") - following)
    assert replicas("current") == current
    assert len(get("rayclusters")) == 1


def test_an_uninstall_leaves_nothing(release):
    def left():
        kinds = set(kubectl("api-resources", "--namespaced", "--verbs=list", "-o", "name").split())
        return set(kubectl("get", ",".join(kinds - {"events", "events.events.k8s.io"}), "-o", "name").split())

    def redis_keys():
        return run("valkey-cli", "-h", NODE, "keys", "*", REDISCLI_AUTH=REDIS_PASSWORD).stdout.split()

    if not get("rayservices"):
        release.start()
    assert redis_keys()
    helm("uninstall", "sayso")
    ours = {f"secret/{name}" for name in ("api-keys", "ray-token", "redis", "bucket")}
    eventually(lambda: left() == ours | {"serviceaccount/default", "configmap/kube-root-ca.crt"}, left, 300, period=3)
    assert redis_keys() == []
