"""The chart under the real KubeRay operator. `make test-cluster` runs these inside the first node, in this order.

Each step first brings the release to the state that it needs, so `ARGS="-k head"` runs one alone.
"""

import json
import random
import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from sayso.server.decision_log import lines
from tests import catalogs, samples
from tests.commands import sayso
from tests.helm.chart import eventually, run
from tests.helm.prometheus import QUALITY_QUERIES, QUERIES, running_prometheus, scrape_job
from tests.kubernetes import answers
from tests.kubernetes import release as cluster
from tests.kubernetes.release import NODE, URL, containers, endpoints, get, helm, kubectl, name_of, pods, ready, wait
from tests.kubernetes.services import MODEL, RAY_TOKEN, REDIS_PASSWORD, prepared_release
from tests.oracle import Oracle
from tests.traffic import QUESTIONS, STATES, Traffic, keeping_gateways_busy

# A request may name the model "other" only once this setting has taken effect.
NEW_SETTING = "settings.aliases={jev-*,other}"
RECREATE = "upgradeStrategy=Recreate"
# The steps that do not depend on the engine use the one that starts sooner.
LOGGED = (
    "settings.engine=transformers,settings.decision_log_states=true,"
    "volumes.decisionLog.persistentVolumeClaim.claimName=decisions"
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with prepared_release(tmp_path_factory.mktemp("services")) as release:
        yield release


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODEL)


@pytest.fixture(scope="module")
def large_fits(release, oracle, open_checkpoint):
    return answers.LargeFits(release, oracle, open_checkpoint(MODEL))


@pytest.fixture(scope="module")
def clients(release, oracle):
    """Clients ask throughout the block. No answer may be wrong, and no call may fail unless there is `downtime`."""
    traffic = Traffic(oracle)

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
        kubectl("patch", "secret", "api-keys", "-p", json.dumps({"stringData": {"keys": release.keys_file(*keys)}}))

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


@contextmanager
def stalled_bucket():
    [server] = [process for process in psutil.process_iter(["name"]) if process.info["name"] == "weed"]
    server.suspend()
    try:
        yield
    finally:
        server.resume()


@pytest.mark.timeout(4 * cluster.START_SECONDS)
def test_no_call_fails_when_the_node_with_every_pod_is_drained(release, clients):
    release.uninstall()
    kubectl("cordon", "node")
    release.start(LOGGED, workers=2)
    kubectl("uncordon", "node")
    assert cluster.nodes_of(pods()) == ["second"] * 5
    with clients(), ThreadPoolExecutor(1) as pool:
        # A real model loads for minutes, and the last replica must stay for all of that time.
        with stalled_bucket():
            drain = pool.submit(kubectl, "drain", "second", "--delete-emptydir-data", "--timeout=600s")
            wait(lambda: any(cluster.has_proxy(pod) for pod in pods("worker") if pod["spec"].get("nodeName") == "node"))
            time.sleep(15)
            assert cluster.nodes_of(ready("worker")) == ["second"]
        drain.result()
        release.settle(2)
    assert cluster.nodes_of(pods()) == ["node"] * 5
    kubectl("uncordon", "second")


def test_a_keys_rate_holds_across_two_gateway_pods(release, oracle):
    def statuses(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            yield answers.ask(release, oracle, STATES[0], key=release.limited_key).status_code
            time.sleep(0.02)

    release.start(LOGGED, workers=2)
    # The first seconds use up the burst that a key may have.
    list(statuses(5))
    found = list(statuses(20))
    print(f"\n  {found.count(200) / 20} of {len(found) / 20} requests a second were answered", end=" ")
    assert set(found) == {200, 429} and len(found) > 2 * 20 * cluster.RATE
    assert found.count(200) / 20 == pytest.approx(cluster.RATE, rel=0.2)
    assert all('"status": 429' in kubectl("logs", name_of(pod), "-c", "ray") for pod in ready("gateway"))


def apply_catalog(release, fits, **others):
    """The model `current` has two replicas and a large fit. There is one gateway, so none stands in for it."""
    release.gateways = 1
    current = {"calibration": fits, "replicas": {"min": 2, "max": 2}}
    release.apply_catalog({"current": current, **others}, LOGGED, defaultModel="current")


@pytest.mark.timeout(4 * cluster.START_SECONDS)
def test_the_decision_log_outlives_a_pod_and_an_upgrade_to_a_catalog(release, clients, oracle, large_fits, tmp_path):
    def decide(states):
        return [answers.ask(release, oracle, state).headers["x-typesafe-request-id"] for state in states]

    def copy_log(name):
        kubectl("cp", "-c", "ray", f"{name_of(ready('gateway')[0])}:/decisions", tmp_path / name)
        found = lines.read(tmp_path / name, lines.DecisionLine)
        return [line for line in found if line.answers.keys() == QUESTIONS.keys()]

    release.uninstall()
    release.start(LOGGED, f"model.calibration={large_fits.urls[3].partition('#')[0]}")
    assert list(large_fits.in_use().values()) == [3]
    old, earlier = set(map(name_of, pods())), copy_log("before")
    with clients() as tally:
        ids = decide(STATES[:6])
        kubectl("delete", "pod", name_of(ready("gateway")[0]))
        ids += decide(STATES[6:12])
        apply_catalog(release, large_fits.urls[2])
        wait(lambda: not old & set(map(name_of, pods())))
        release.settle(2)
        ids += decide(STATES[12:])

    labels = {state: number % 2 == 0 for number, state in enumerate(STATES)}
    for request_id, label in zip(ids, labels.values(), strict=True):
        assert release.request("/v1/feedback", {"request_id": request_id, "labels": {"late": label}}).is_success
    logged = copy_log("after")
    assert len(logged) - len(earlier) >= len(ids) + len(tally.seconds)
    # Every gateway has hashed the states with one key.
    assert len({line.state_hash for line in logged}) == len(STATES)
    built = sayso("suite", "build", tmp_path / "after", "--tenant", "support", "-o", tmp_path / "suite")
    assert built.returncode == 0, built.stderr
    rows = map(json.loads, (tmp_path / "suite/labelled-requests.jsonl").read_text().splitlines())
    assert {row["state"]: row["questions"]["late"]["label"] for row in rows} == labels


def test_a_changed_large_fit_in_a_bucket_reaches_every_replica_of_a_catalog(release, clients, large_fits):
    apply_catalog(release, large_fits.urls[2])
    release.settle(2)
    before, replicas = containers(), large_fits.in_use()
    assert list(replicas.values()) == [2, 2]
    with clients():
        began = time.monotonic()
        apply_catalog(release, large_fits.urls[3])
        wait(lambda: large_fits.in_use() == dict.fromkeys(replicas, 3), 60)
        print(f"\n  Both replicas had it after {time.monotonic() - began:.0f} s", end="")
    assert containers() == before


def test_a_model_joins_and_leaves_a_running_catalog_while_the_other_answers(release, clients, oracle, large_fits):
    def statuses():
        return {getattr(answers.ask(release, oracle, state, "added"), "status_code", None) for state in STATES[:4]}

    apply_catalog(release, large_fits.urls[3])
    release.settle(2)
    replicas, workers = large_fits.in_use(), set(map(name_of, pods("worker")))
    assert statuses() == {400}
    with clients():
        # Its name sorts first, and KubeRay adds only a last group in place.
        apply_catalog(release, large_fits.urls[3], added={})
        wait(lambda: statuses() == {200})
        apply_catalog(release, large_fits.urls[3])
        wait(lambda: statuses() == {400})
        release.settle(2)
    assert (large_fits.in_use(), set(map(name_of, pods("worker")))) == (replicas, workers)


@pytest.mark.timeout(4 * cluster.START_SECONDS)
def test_a_catalog_of_two_takes_a_fit_and_a_canary_and_changes_one_model_alone(
    release, oracle, open_checkpoint, tmp_path
):
    def apply(canary, temperature, **next_settings):
        fits = catalogs.fits_text(open_checkpoint(MODEL), temperature)
        models = {"current": {"calibration": fits}, "next": next_settings}
        release.apply_catalog(models, defaultModel="live", routes=catalogs.routes(canary))

    def replicas(model):
        replies = [release.ask(model=model) for _ in range(3)]
        return {reply.headers["x-sayso-replica"] for reply in replies if reply and reply.is_success}

    def post(path, **body):
        return release.request(path, body)

    release.uninstall()
    release.gateways = 1
    apply(0, 2)
    wait(lambda: [cluster.has_condition(each, "Ready") for each in get("rayservices")] == [True] and replicas("next"))
    assert sorted(pod["metadata"]["labels"]["ray.io/group"] for pod in ready("worker")) == [
        "worker-current",
        "worker-next",
    ]
    before, current, following = containers(), replicas("current"), replicas("next")

    with scraping(tmp_path, ".*") as (prometheus, _), catalogs.asking(post, oracle) as seen:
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
    ours.add("persistentvolumeclaim/decisions")
    eventually(lambda: left() == ours | {"serviceaccount/default", "configmap/kube-root-ca.crt"}, left, 300, period=3)
    assert redis_keys() == []
