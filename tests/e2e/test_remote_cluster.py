"""A cluster whose two replicas are real llama-servers, each behind a relay that can spoil its replies."""

import re
from contextlib import ExitStack

import httpx
import pytest

from tests import ggufs, releases, samples
from tests.commands import free_port, serving
from tests.helm.chart import eventually
from tests.oracle import assert_agrees
from tests.relay import relaying

pytestmark = pytest.mark.long

METRICS_PORT = free_port()


@pytest.fixture(scope="module")
def llama(llama, tmp_path_factory):
    """llama-server returns only the likeliest tokens, and a random model's Yes and No are not among them."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 20
    model.lm_head.weight[:, 0] = 0
    model.lm_head.weight[AutoTokenizer.from_pretrained(llama).convert_tokens_to_ids(["Yes", "No"]), 0] = 1
    return releases.save(model, tmp_path_factory.mktemp("likely"))


@pytest.fixture(scope="module")
def relays(llama, tmp_path_factory):
    file = ggufs.model(llama, tmp_path_factory.mktemp("gguf") / "tiny.gguf")
    with ExitStack() as stack:
        yield [stack.enter_context(relaying(stack.enter_context(ggufs.llama_server(file)).url)) for _ in range(2)]


@pytest.fixture(scope="module")
def server(llama, relays, tmp_path_factory):
    (token := tmp_path_factory.mktemp("ray") / "token").write_text("scraper")
    flags = ["--engine", "llama-server", "--metrics-port", METRICS_PORT]
    flags += [word for relay in relays for word in ("--engine-url", relay.url)]
    with serving(llama, *flags, RAY_AUTH_TOKEN_PATH=token) as server:
        yield server


@pytest.fixture(autouse=True)
def unspoilt(relays):
    for relay in relays:
        relay.spoil = None
        relay.completions.clear()


def counted(pattern):
    headers = {"authorization": "Bearer scraper"}
    return re.search(pattern, httpx.get(f"http://127.0.0.1:{METRICS_PORT}", headers=headers, trust_env=False).text)


def replicas(server, seed):
    """Those that answer 24 new states."""
    responses = [server.ask(f"{seed} {index}", {"q": samples.noul()}) for index in range(24)]
    assert {response.status_code for response in responses} == {200}
    return {response.headers["x-sayso-replica"] for response in responses}


def test_after_warming_a_question_computes_little_more_than_its_own_tokens(server, relays):
    for index in range(24):
        state = samples.words(400, index)
        warmed = server.post("/v1/warm", state=state)
        decided = server.post("/v1/decide", kind="noul", state=state, question="Is it wet?")
        asked = server.post("/v1/decisions", input=state, questions=[{"type": "predicate", "instructions": "Late?"}])
        assert len({response.headers["x-sayso-replica"] for response in (warmed, decided, asked)}) == 1
        assert warmed.json()["warmed"]["noul"]["n_tokens"] > 400
        # A label that the first top N lacks costs one token more.
        assert max(int(response.headers["x-sayso-computed-tokens"]) for response in (decided, asked)) <= 20
        if index and all(relay.completions for relay in relays):
            return
    pytest.fail("every state went to one server")


def test_an_estimate_shows_in_the_response_and_in_a_metric(server, relays):
    def keep_the_best(_, reply):
        del reply["completion_probabilities"][0]["top_logprobs"][1:]

    for relay in relays:
        relay.spoil = keep_the_best
    response = server.ask("Estimated.", {"q": samples.noul()})
    assert response.json()["x_estimated_options"] in ({"q": ["false"]}, {"q": ["true"]})
    assert response.headers["x-sayso-estimated-labels"] == "1"
    eventually(lambda: counted(r"sayso_estimated_labels_total\{.*\} 1"), str)


def test_one_bad_input_takes_no_replica_down(server, relays):
    before = replicas(server, "before")
    for relay in relays:
        relay.spoil = lambda request, reply: reply.update(truncated=len(request["prompt"]) > 150)
    assert {server.ask(samples.words(200, "bad"), {"q": samples.noul()}).status_code for _ in range(4)} == {502}
    assert len(before) == 2 and replicas(server, "after") == before


def test_a_broken_server_is_quarantined_and_comes_back_once_it_is_mended(server, relays, llama, oracle_for):
    broken, sound = relays
    broken.spoil = lambda _, reply: reply["completion_probabilities"][0]["top_logprobs"][1].update(logprob=0.5)
    for index in range(24):
        answer = server.ask(f"Box {index}.", {"q": samples.noul()}).json()["answers"]["q"]
        assert_agrees(answer, oracle_for(llama).probabilities(f"Box {index}.", samples.noul()), (1e-3, 1e-2))
    # The request, its retry under a new salt, and the probe.
    assert [request["cache_prompt"] for request, _ in broken.completions] == [True, False, False]
    assert server.get("/health").status_code == 200
    eventually(lambda: counted(r'sayso_engine_faults_total\{.*outcome="quarantined".*\} 1'), str)

    broken.spoil = None
    rounds = iter(range(1000))
    eventually(lambda: len(replicas(server, next(rounds))) == 2, str, seconds=180)
    broken.completions.clear()
    sound.completions.clear()
    replicas(server, "both")
    assert broken.completions and sound.completions
