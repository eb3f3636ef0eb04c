"""Two real vLLM replicas of a JADE-layout release over the tiny hybrid model."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import samples
from tests.commands import SAYSO, alive, serving
from tests.oracle import BFLOAT16, assert_agrees

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Where strace writes every address that the cluster's processes contact; None without strace."""
    return tmp_path_factory.mktemp("strace") / "trace" if shutil.which("strace") or os.environ.get("CI") else None


@pytest.fixture(scope="module")
def server(jade_hybrid, trace):
    # Daemonized, strace runs beside the command and not as its parent, so signals reach the command.
    strace = [
        "strace",
        "--daemonize",
        "-f",
        "--seccomp-bpf",
        "-s0",
        "--trace=connect,sendto,sendmsg,sendmmsg",
        "-o",
        trace,
    ]
    command = [*strace, *SAYSO] if trace else SAYSO
    with serving(jade_hybrid, "--engine", "vllm", "--replicas", 2, "--cache-gib", 1, command=command) as server:
        yield server


def count(response, what):
    return int(response.headers[f"x-sayso-{what}-tokens"])


def test_a_state_keeps_its_replica_states_reach_both_and_follow_ups_are_cached(server):
    homes = set()
    for index in range(24):
        state = samples.words(200, f"home {index}")
        first, *later = [server.ask(state, {"q": q}) for q in (samples.noul(), samples.score(), samples.choice(3))]
        assert {r.headers["x-sayso-replica"] for r in later} == {first.headers["x-sayso-replica"]}
        assert count(first, "cached") < 64
        assert all(count(response, "cached") >= 200 for response in later)
        homes.add(first.headers["x-sayso-replica"])
    assert len(homes) == 2


@pytest.mark.parametrize("length", [1000, 1007])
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


def test_sigterm_leaves_no_engine_process(server):
    assert server.get("/health").json() == {"status": "ok", "backend": "vllm"}
    processes = server.descendants()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0
    assert alive(processes) == []


def test_the_cluster_contacted_nothing_but_loopback(server, trace):
    if not trace:
        pytest.skip("strace is not installed")
    contacted = set(re.findall(r'port=htons\((\d+)\).*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]*)"', trace.read_text()))
    assert contacted
    # Port 53 would be a name look-up through a resolver on loopback.
    assert {(p, a) for p, a in contacted if p == "53" or a not in ("127.0.0.1", "::1", "::ffff:127.0.0.1")} == set()
