import json
from functools import partial

import httpx
import pytest

from sayso.errors import EngineError, OverloadedError, UnavailableError
from sayso.operation.settings import Settings
from sayso.server import keys
from sayso.server.dialects.systemone_batch import MAX_STATES
from tests import samples
from tests.oracle import FLOAT32, assert_agrees
from tests.server.conftest import app_for

NOUL = {"q": samples.noul()}


def post(client, states, questions=NOUL, **fields):
    return client.post("/v1/systemone/batch", json={"states": states, "questions": questions, **fields})


@pytest.fixture
def batch(client):
    return partial(post, client)


def statuses(response):
    return [result.get("error", {}).get("status", 200) for result in response.json()["results"]]


async def test_each_state_gets_in_order_what_it_would_get_alone(batch, ask, jade_llama, oracle_for):
    states = [*(samples.words(length, length) for length in (90, 3, 300, 40)), "", {"a": [1, "箱"]}, ["x"], ""]
    response = await batch(states, questions := samples.mixed(), model="jev-latest")
    results, total = response.json()["results"], response.json()["total_usage"]
    for state, result in zip(states, results, strict=True):
        reply = await ask(questions, state)
        alone = reply.json() | {"x_origin": json.loads(reply.headers["x-sayso-origin"])}
        assert result.pop("x_computed_tokens") + result.pop("x_cached_tokens") == sum(
            int(reply.headers[f"x-sayso-{name}-tokens"]) for name in ("computed", "cached")
        )
        assert result | {"answers": list(result["answers"])} == alone | {"answers": list(questions)}
        for name, question in questions.items():
            assert_agrees(result["answers"][name], oracle_for(jade_llama).probabilities(state, question), FLOAT32)
    assert total == {name: sum(result["usage"][name] for result in results) for name in results[0]["usage"]}
    assert response.headers["x-sayso-replica"] == "local"


async def test_a_state_that_fails_has_its_error_in_its_place_and_is_counted_in_the_log(batch, capfd):
    response = await batch(["A box.", 7, samples.words(9000, 0), None, "A jug."])
    assert (response.status_code, statuses(response)) == (200, [200, 422, 400, 422, 200])
    errors = [result.get("error") for result in response.json()["results"]]
    assert errors[1]["message"].startswith("states.1: Input should be a string")
    assert errors[2]["error_type"] == "max_tokens_exceeded"
    assert response.json()["total_usage"]["output_tokens"] == 2
    line = json.loads(capfd.readouterr().err.splitlines()[-1])
    assert (line["states"], line["failed_states"], line["questions"]) == (5, 3, 2)


async def test_a_lone_state_that_is_too_long_has_its_error_in_its_place(batch):
    assert statuses(await batch([samples.words(9000, 0)])) == [400]


@pytest.mark.parametrize(
    ("states", "questions", "fields", "status", "phrase"),
    [
        ([], NOUL, {}, 422, "at least 1"),
        ("A box.", NOUL, {}, 422, "valid list"),
        (["a"] * (MAX_STATES + 1), NOUL, {}, 422, "at most 1024"),
        (["a"], {"q": {"type": "box"}}, {}, 422, "'box'"),
        (["a"], NOUL, {"images": ["data:,"]}, 422, "no images"),
        (["a"], NOUL, {"model": "other"}, 400, "Unknown model"),
        (["a"], {"q": samples.noul(samples.words(9000, 0))}, {}, 400, "maximum context length"),
        (["a"] * 1000, samples.short_questions(17, 0), {}, 400, "17,000 answers"),
        (["a"] * 1000, {"q": samples.score(["x" * 20_000] * 2)}, {}, 400, "characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_fault_that_is_no_one_states_refuses_the_batch(batch, states, questions, fields, status, phrase):
    response = await batch(states, questions, **fields)
    assert response.status_code == status and phrase in response.text


@pytest.mark.parametrize(("error", "status"), [(OverloadedError, 529), (UnavailableError, 503), (EngineError, 502)])
async def test_a_batch_of_which_the_server_answers_nothing_gets_the_status_that_clients_retry(
    batch, backend, error, status
):
    backend.error = error("why")
    assert (await batch(["a", "b"])).status_code == status


async def test_each_state_counts_against_the_keys_rate_and_is_cached_for_its_tenant_alone(backend, monkeypatch):
    monkeypatch.setenv(keys.VARIABLE, "slow rate=0.01, three rate=3")
    app = app_for(backend, Settings(model="m"), fixed_keys=keys.from_environment())
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://sayso") as client:
        assert (await post(client, ["a"])).status_code == 401
        client.headers["authorization"] = "Bearer three"
        assert statuses(await post(client, list("abcde"))) == [200, 200, 200, 429, 429]
        client.headers["authorization"] = "Bearer slow"
        other = await post(client, list("ab"))
        assert statuses(other) == [200, 429] and other.headers["x-sayso-cached-tokens"] == "0"
        assert (await post(client, ["a"])).status_code == 429
