"""The rendered Serve config on a local Ray with real vLLM, and a real Prometheus that scrapes it."""

import json
import re
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import pytest
import yaml

from sayso.operation import metrics
from tests import samples
from tests.catalogs import OPTIONAL_METRICS
from tests.commands import ROOT, environment, free_port, listening
from tests.e2e import checks
from tests.helm.chart import EXAMPLES, eventually, pods, render, variables
from tests.helm.kuberay import applied
from tests.helm.prometheus import QUERIES, running_prometheus, scrape_job
from tests.oracle import BFLOAT16, assert_agrees

pytestmark = pytest.mark.vllm

METRICS_PORT = free_port()
SECRET = "a state that no log or label may hold"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    (folder / "ray-token").write_text(secrets.token_hex(32))
    return folder


@pytest.fixture(scope="module")
def release(hybrid, folder):
    """Renders the CPU trial, with a hybrid model so that there are prefix requests, and hands Ray its config."""

    def release(*flags):
        model = f"model.name={hybrid},model.revision=,settings.served_name=tiny,settings.dtype=bfloat16"
        more = "monitoring.enabled=true,secrets.rayToken=ray,worker.resources.requests.cpu=1"
        objects = render("-f", EXAMPLES["cpu-trial"], "--set", model, "--set", more, *flags)
        (folder / "next.yaml").write_text(objects["RayService"][0]["spec"]["serveConfigV2"])
        (folder / "next.yaml").replace(folder / "serve.yaml")
        return objects

    return release


@pytest.fixture(scope="module")
def objects(release):
    return release()


@pytest.fixture(scope="module")
def server(objects, folder):
    flags = variables(pods(objects)["worker"]["spec"]["containers"][0])
    env = {name: value.replace("/cache", str(folder / "cache")) for name, value in flags.items()}
    env["SAYSO_READY_FILE"] = folder / "ready"
    command = [sys.executable, "-m", "tests.helm.kuberay", folder / "serve.yaml", METRICS_PORT]
    with listening(command, "Applied", ROOT, RAY_AUTH_TOKEN_PATH=folder / "ray-token", **env) as server:
        assert env["SAYSO_READY_FILE"].exists()
        yield server


@pytest.fixture(scope="module")
def prometheus(server, objects, folder):
    job = scrape_job(objects["PodMonitor"][0], (folder / "ray-token").read_text())
    job["static_configs"] = [{"targets": [f"127.0.0.1:{METRICS_PORT}"], "labels": {"namespace": "prod"}}]
    [plain] = yaml.safe_load((ROOT / "examples/prometheus.yml").read_text())["scrape_configs"]
    assert plain["metric_relabel_configs"] == job["metric_relabel_configs"]
    with running_prometheus(folder, job, objects["PrometheusRule"][0]) as query:
        yield query


def tokens(responses, what):
    return sum(int(response.headers.get(f"x-sayso-{what}-tokens", 0)) for response in responses)


@pytest.fixture(scope="module")
def load(server, prometheus):
    """Two rounds, since a rate needs a counter's earlier sample. Returns the responses, and the panel's hit rate."""
    responses = []

    def is_scraped():
        counts = {f"sayso_{what}_tokens_total": tokens(responses, what) for what in ("computed", "cached")}
        counts["sayso_requests_total"] = len(responses)
        return all(sum(value for _, value in prometheus(name)) == count for name, count in counts.items())

    for turn in range(2):
        began = time.time()
        # So that the round's window opens with a sample from before it.
        eventually(partial(prometheus, f"timestamp(up) > {began + 1}"))
        states = [f"{SECRET} {samples.words(300, f'{turn} {index}')}" for index in range(3)]
        asked = [{"a": samples.noul(), "b": samples.choice(3)}, {"c": samples.score()}, {"c": samples.score()}, {}]
        with ThreadPoolExecutor(3) as pool:
            for questions in asked:
                responses.extend(pool.map(server.ask, states, [questions] * len(states)))
        eventually(is_scraped)
    window = f"{round(1000 * (time.time() - began))}ms"
    [(_, shown)] = prometheus(QUERIES["Hit rate: hit rate"].replace("$__rate_interval", window))
    return responses, shown


def test_the_panel_s_hit_rate_is_that_of_the_responses_headers(load):
    responses, shown = load
    cached, computed = (tokens(responses[len(responses) // 2 :], what) for what in ("cached", "computed"))
    assert 0.5 < shown < 0.9
    assert shown == pytest.approx(cached / (cached + computed))


def test_the_metrics_count_what_the_responses_say(prometheus, load):
    responses, _ = load
    assert {response.status_code for response in responses} == {200, 422}
    questions = {labels["type"]: value for labels, value in prometheus("sum by (type) (sayso_questions_total)")}
    assert questions == {"noul": 6, "choice": 6, "score": 12}
    assert [value for _, value in prometheus("sayso_repeat_hits_total")] == [6]
    assert [value for _, value in prometheus("sayso_prefix_requests_total")] == [6]
    [(labels, _)] = prometheus("sayso_model_info")
    assert (labels["job"], labels["engine"]) == ("sayso", "vllm")
    assert labels["replica"] == responses[0].headers["x-sayso-replica"]


@pytest.mark.parametrize("name", QUERIES)
def test_a_panel_s_query_returns_data(prometheus, load, name):
    # NaN is not at least 0.
    assert eventually(lambda: prometheus(f"({QUERIES[name]}) >= 0"), seconds=30)


def test_every_metric_of_the_table_the_panels_and_the_alerts_exists(prometheus, load, objects):
    rules = [rule["expr"] for rule in objects["PrometheusRule"][0]["spec"]["groups"][0]["rules"]]
    names = set(re.findall(r"([\w:]+)\{", " ".join([*rules, *QUERIES.values()])))
    # These count faults, which other tests cause.
    table = set(metrics.TABLE) - {metrics.ENGINE_FAULTS, metrics.ESTIMATED_LABELS, metrics.FAILED_STATES}
    table, names = table - OPTIONAL_METRICS, names - {metric.name for metric in OPTIONAL_METRICS}
    names |= {metric.name + ("_bucket" if metric.buckets else "") for metric in table}
    for name in sorted(names):
        eventually(lambda name=name: prometheus(f'{name}{{job="sayso", model="tiny"}}'), name.__str__, seconds=30)
    assert prometheus('ALERTS{alertname=~"SaysoNoReadyReplica|SaysoErrors"}') == []


def test_the_metrics_port_needs_ray_s_token(server):
    assert httpx.get(f"http://127.0.0.1:{METRICS_PORT}/metrics", trust_env=False).status_code in (401, 403)


def test_the_container_s_output_has_each_request_s_id_and_no_state(server, prometheus, load):
    lines = [json.loads(line) for line in server.log.read_text().splitlines() if line.startswith('{"time"')]
    logged = {line["request_id"]: line["status"] for line in lines}
    assert logged == {response.headers["x-typesafe-request-id"]: response.status_code for response in load[0]}
    assert SECRET not in server.log.read_text() + str(prometheus('{job="sayso"}'))


def test_an_answer_matches_the_oracle(server, hybrid, oracle_for):
    answer = server.ask("The box was wet.", {"q": samples.choice(5)}).json()["answers"]["q"]
    assert_agrees(answer, oracle_for(hybrid).probabilities("The box was wet.", samples.choice(5)), BFLOAT16)


def test_helm_test_asks_a_real_question(server, objects):
    env = environment(URL=server.url)
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    output = subprocess.check_output(objects["Pod"][0]["spec"]["containers"][0]["command"], env=env)
    assert 0 < json.loads(output)["answers"]["refund"]["noul"] < 1


def test_a_30_mb_state_is_too_long_rather_than_a_transport_failure(server):
    checks.assert_a_30_mb_state_is_too_long(server)


def test_new_bounds_restart_no_replica(server, release, folder, prometheus):
    def processes():
        return {process.pid for process in server.descendants() if process.name().startswith("ray::ServeRep")}

    before, replica = processes(), server.ask("A box.", {"q": samples.noul()}).headers["x-sayso-replica"]
    bounds = "replicas.min=0,replicas.max=3,replicas.targetTokens=9000,replicas.scaleDownSeconds=900"
    release("--set", bounds, "--set", "gateway.count=2,gateway.maxCount=3")
    server.wait_for(applied((folder / "serve.yaml").read_text()))
    eventually(lambda: prometheus("sayso_replicas_max == 3"))
    assert server.ask("A box.", {"q": samples.noul()}).headers["x-sayso-replica"] == replica
    assert len(before) == 2
    eventually(lambda: len(processes()) == 3)
    assert processes() > before
