"""Two real vLLM replicas of a JADE-layout release over the tiny hybrid model, in Ray's HAProxy mode."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from sayso_cluster.gateway.dispatch import PLACEMENT_SECONDS
from tests import samples
from tests.commands import alive, sayso, serving
from tests.e2e import checks
from tests.helm.chart import eventually
from tests.oracle import BFLOAT16, assert_agrees
from tests.soak import engine_core

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("strace") / "trace"


@pytest.fixture(scope="module")
def server(jade_hybrid, trace):
    flags = ("--engine", "vllm", "--replicas", 2, "--cache-gib", 1)
    with serving(jade_hybrid, *flags, command=checks.traced(trace)) as server:
        server.stalled = checks.half_a_request(server)
        yield server


def count(response, what):
    return int(response.headers[f"x-sayso-{what}-tokens"])


def test_a_state_keeps_its_replica_states_reach_both_and_follow_ups_are_cached(server):
    homes = set()
    for index in range(24):
        if index >= 4 and len(homes) == 2:
            break
        state = samples.words(200, f"home {index}")
        first, *later = [server.ask(state, {"q": q}) for q in (samples.noul(), samples.score(), samples.choice(3))]
        assert {r.headers["x-sayso-replica"] for r in later} == {first.headers["x-sayso-replica"]}
        assert count(first, "cached") < 64
        assert all(count(response, "cached") >= 200 for response in later)
        homes.add(first.headers["x-sayso-replica"])
    assert len(homes) == 2


@pytest.mark.parametrize("length", [1000, pytest.param(1007, marks=pytest.mark.long)])
@pytest.mark.parametrize("arrival", ["in one request", "concurrently", "one after another"])
def test_eight_questions_compute_a_cold_state_once(server, jade_hybrid, oracle_for, arrival, length):
    state, questions = samples.words(length, f"{arrival} {length}"), samples.short_questions(8, 0)
    requests = [questions] if arrival == "in one request" else [{name: q} for name, q in questions.items()]
    with ThreadPoolExecutor(8 if arrival == "concurrently" else 1) as pool:
        responses = list(pool.map(lambda asked: server.ask(state, asked), requests))

    oracle = oracle_for(jade_hybrid)
    ratio = sum(count(response, "computed") for response in responses) / oracle.floor(state, questions.values())
    print(f"work ratio {ratio:.3f}")
    # Not quite 1 at the least: the system message may be cached from another state.
    assert 0.95 <= ratio <= 1.15
    for response in responses:
        for name, answer in response.json()["answers"].items():
            assert_agrees(answer, oracle.probabilities(state, questions[name]), BFLOAT16)


def test_wide_and_narrow_requests_at_once_match_the_oracle(server, jade_hybrid, oracle_for):
    questions = [samples.choice(width) for width in (255, 2, 129, 5)]
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda question: server.ask("The box was wet.", {"q": question}), questions))
    for question, response in zip(questions, responses, strict=True):
        expected = oracle_for(jade_hybrid).probabilities("The box was wet.", question)
        assert_agrees(response.json()["answers"]["q"], expected, BFLOAT16)


def test_a_batch_spreads_over_both_replicas_and_matches_the_oracle(server, jade_hybrid, oracle_for):
    states, question = [f"Box {number} was wet." for number in range(24)], samples.choice(3)
    body = {"states": [*states, None], "questions": {"q": question}}
    response = httpx.post(f"{server.url}/v1/systemone/batch", json=body, timeout=120, trust_env=False)
    *results, failed = response.json()["results"]
    assert (failed["error"]["status"], response.headers["x-sayso-replica"].count(",")) == (422, 1)
    for state, result in zip(states, results, strict=True):
        assert_agrees(result["answers"]["q"], oracle_for(jade_hybrid).probabilities(state, question), BFLOAT16)


@pytest.mark.long
def test_bench_finds_returning_states_computed_once_over_both_replicas(server):
    flags = ("--workload", "revisit", "--requests", 40, "--states", 20, "--max-words", 220, "--warm-up", 0, "--seed", 1)
    [run] = json.loads(sayso("bench", "--url", server.url, *flags, "--concurrency", 2, "--json").stdout)["runs"]
    assert (run["errors"], len(run["requests_by_replica"]), sum(run["requests_by_replica"].values())) == ({}, 2, 40)
    assert 0.97 <= run["work_ratio"] <= 1.15


def test_an_answer_may_take_longer_than_a_request_may_wait_for_a_place(server):
    engines = [process for replica in server.replicas() for process in replica.children(recursive=True)]
    with ThreadPoolExecutor(1) as pool:
        for process in engines:
            process.suspend()
        try:
            slow = pool.submit(server.ask, "A slow box.", {"q": samples.noul()})
            time.sleep(PLACEMENT_SECONDS + 1)
        finally:
            for process in engines:
                process.resume()
        assert slow.result().status_code == 200


@pytest.mark.long
def test_further_cases_from_outside_the_project(server):
    checks.assert_the_further_cases_pass(server)


def test_javas_offer_of_http2_is_ignored(server):
    checks.assert_javas_offer_of_http2_is_ignored(server)


def test_a_client_that_leaves_has_its_work_dropped(server):
    checks.assert_a_client_that_leaves_has_its_work_dropped(server)


def test_a_30_mb_state_is_too_long_rather_than_a_transport_failure(server):
    checks.assert_a_30_mb_state_is_too_long(server)


def test_every_socket_is_on_loopback_or_needs_rays_token(server):
    checks.assert_every_socket_is_on_loopback_or_needs_rays_token(server)


def test_requests_leave_a_frozen_engine_and_a_dead_ones_replica_goes_with_all_its_processes(server):
    def answering(seed):
        responses = [server.ask(f"{seed} {index}", {"q": samples.noul()}) for index in range(24)]
        assert {response.status_code for response in responses} == {200}
        return {response.headers["x-sayso-replica"] for response in responses}

    replica = server.replicas()[0]
    family = [replica, *replica.children(recursive=True)]
    engine_core(replica).suspend()
    assert len(survivor := answering("frozen")) == 1
    engine_core(replica).kill()
    assert answering("dead") == survivor
    eventually(lambda: not alive(family), lambda: alive(family))


def test_a_connection_that_never_finishes_its_headers_is_closed(server):
    checks.assert_the_server_closes(server.stalled)


def test_sigterm_leaves_no_engine_process(server):
    assert server.get("/health").json() == {"status": "ok", "backend": "vllm"}
    processes = server.descendants()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0, server.log.read_text()
    assert alive(processes) == []


def test_the_cluster_contacted_nothing_but_loopback(server, trace):
    checks.assert_only_loopback(trace)
