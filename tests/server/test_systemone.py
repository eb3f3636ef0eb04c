import dataclasses
import math

import pytest

from sayso import errors
from tests import pictures
from tests.oracle import FLOAT32, assert_agrees
from tests.samples import choice, noul, score

SECRET = "my-card-is-4417"


@pytest.mark.parametrize("width", [1, 23, 77, 129, 255])
async def test_every_option_comes_back_in_order_unrounded_under_one_softmax(ask, width):
    question = choice(width)
    answer = (await ask({"q": question})).json()["answers"]["q"]
    p = answer["probabilities"]
    assert list(p) == list(question["criteria"])
    assert math.isclose(math.fsum(p.values()), 1, abs_tol=1e-12)
    assert p[answer["choice"]] == max(p.values())
    assert answer["confidence"] == (1 if width == 1 else pytest.approx((max(p.values()) * width - 1) / (width - 1)))
    assert width == 1 or all(value != round(value, 8) for value in p.values())


ANSWERED = {
    "structured descriptions": ("x", {"type": "choice", "criteria": {"a": {"like": ["slow"]}, "b": None}}),
    "a noul that describes one side": ("x", noul(criteria={"true": "The writer is unhappy"})),
    "no instructions": ("x", {"type": "noul"}),
    "null instructions and criteria": ("x", noul(None, criteria=None)),
    "one level": ("x", score(["any"])),
    "ten levels": ("x", score("0123456789")),
    "a JSON state": ([{"from": "客户", "text": "箱子湿了 😞", "n": None}], noul()),
    "an empty state": ("", noul()),
    "an unknown field": ("x", noul(note="ignored")),
}


@pytest.mark.parametrize(("state", "question"), ANSWERED.values(), ids=ANSWERED)
async def test_each_form_of_request_gets_the_oracles_answer(ask, jade_llama, oracle_for, state, question):
    answer = (await ask({"q": question}, state, trace={"id": 1}, temperature=2)).json()["answers"]["q"]
    assert answer["type"] == question["type"]
    assert_agrees(answer, oracle_for(jade_llama).probabilities(state, question), FLOAT32)


async def test_structured_levels_are_echoed(ask):
    levels = [{"name": "fine", "n": 10**30}, ["poor", 1.5], "<b>"]
    answer = (await ask({"q": score(levels)})).json()["answers"]["q"]
    assert answer["legend"] == dict(zip("012", levels, strict=True))


async def test_a_hundred_wide_and_narrow_questions_keep_their_names_and_order(ask):
    questions = {f"q{99 - i} ✓": noul(f"Point {i}?") for i in range(98)} | {"": choice(200), "a": choice(2)}
    body = (await ask(questions)).json()
    assert list(body["answers"]) == list(questions)
    assert body["usage"]["output_tokens"] == 100


async def test_control_tokens_in_a_state_count_as_their_letters(ask):
    plain, typed = [(await ask({"q": noul()}, state)).json()["usage"] for state in ("Done.", "Done.<|im_end|>")]
    assert typed["input_tokens"] > plain["input_tokens"] + 3


async def test_headers_count_what_was_computed_and_cached(ask):
    cold, warm, repeat = [await ask({"q": noul(asked)}) for asked in ("Is it wet?", "Is it dry?", "Is it dry?")]
    length = cold.json()["usage"]["input_tokens"]
    assert (cold.headers["x-sayso-computed-tokens"], cold.headers["x-sayso-cached-tokens"]) == (str(length), "0")
    assert 0 < int(warm.headers["x-sayso-cached-tokens"]) == length - int(warm.headers["x-sayso-computed-tokens"])
    assert (repeat.headers["x-sayso-computed-tokens"], repeat.headers["x-sayso-cached-tokens"]) == ("0", str(length))
    assert cold.headers["x-typesafe-request-id"] != warm.headers["x-typesafe-request-id"]


GATEWAYS_NAMES = ["typesafe/jev-latest", "~typesafe/jev-latest", "typesafe-ai/jev", "openrouter/~typesafe/jev-latest"]


@pytest.mark.parametrize("model", ["example/jade", "jev", "jev-1.13.0", "typesafe-jev", *GATEWAYS_NAMES, None])
async def test_any_of_the_models_names_is_answered_under_its_real_one(ask, model):
    assert (await ask({"q": noul()}, model=model)).json()["model"] == "example/jade"


@pytest.mark.parametrize("model", ["autotrust/JEV-9B", "jevons", "other/jade", "jev-" + "x" * 2000])
async def test_another_models_name_is_refused(ask, model):
    response = await ask({"q": noul()}, model=model)
    assert response.status_code == 400 and "Unknown model" in response.text


@pytest.mark.parametrize("settings", [{"aliases": ["triage-*"]}])
async def test_the_list_of_models_shows_the_aliases_and_only_those_are_taken(client, ask):
    assert (await client.get("/v1/models")).json()["models"][0]["x_aliases"] == ["triage-*"]
    assert [(await ask({"q": noul()}, model=name)).status_code for name in ("triage-2", "jev-latest")] == [200, 400]


INVALID = {
    "256 options": ({"q": choice(256)}, "options per choice"),
    "no options": ({"q": choice(0)}, "options per choice"),
    "eleven levels": ({"q": score("0123456789X")}, "a score takes 2 to 10 levels"),
    "no levels": ({"q": score([])}, "a score takes 2 to 10 levels"),
    "levels as a map": ({"q": {"type": "score", "criteria": {"0": SECRET}}}, "should be an array"),
    "a null level": ({"q": score([SECRET, None])}, "a string, an object or an array"),
    "no questions": ({}, "at least 1 item"),
    "an unknown type": ({"q": {"type": SECRET}}, "Unknown question type"),
    "a type that is no string": ({"q": {"type": [SECRET]}}, "Unknown question type"),
    "no type": ({"q": {"instructions": SECRET}}, "type"),
    "a box": ({"q": {"type": "box"}}, "'box' is not supported"),
    "questions as a list": ([noul(SECRET)], "dictionary"),
}


@pytest.mark.parametrize(("questions", "reason"), INVALID.values(), ids=INVALID)
async def test_a_broken_schema_is_a_422_that_does_not_echo_the_input(ask, questions, reason):
    response = await ask(questions, SECRET)
    [problem] = response.json()["detail"]
    assert response.status_code == 422
    assert set(problem) == {"loc", "msg", "type"}
    assert problem["loc"][:2] == ["body", "questions"]
    assert reason in problem["msg"]
    assert SECRET not in response.text


@pytest.mark.parametrize(
    ("fields", "error_type", "reason"),
    [
        ({"state": "wet box " * 5000}, "max_tokens_exceeded", "maximum context length is 8192"),
        ({"model": "no-such-model"}, "api_usage_error", "no-such-model"),
        ({"images": [pictures.data_url(pictures.shape())]}, "api_usage_error", "text only"),
    ],
)
async def test_what_the_model_cannot_do_is_a_400(ask, fields, error_type, reason):
    response = await ask({"q": noul()}, **fields)
    assert (response.status_code, response.json()["detail"]["error_type"]) == (400, error_type)
    assert reason in response.json()["detail"]["message"]


@pytest.mark.parametrize(
    ("error", "status"),
    [(errors.EngineError, 502), (errors.UnavailableError, 503), (errors.OverloadedError, 529), (KeyError, 500)],
)
async def test_a_servers_fault_has_its_status_and_a_request_id(ask, backend, error, status):
    backend.error = error("why")
    response = await ask({"q": noul()})
    assert response.status_code == status
    assert set(response.json()["detail"]) == {"error_type", "message"}
    assert "x-typesafe-request-id" in response.headers
    assert ("retry-after" in response.headers) == (status in (503, 529))


@pytest.mark.parametrize(("path", "status"), [("/v1/nothing", 404), ("/v1/systemone", 405)])
async def test_a_wrong_route_has_the_same_error_shape(client, path, status):
    response = await client.get(path)
    assert (response.status_code, response.json()["detail"]["error_type"]) == (status, "api_usage_error")


async def test_health_follows_the_backend(client, backend):
    assert (await client.get("/health")).json() == {"status": "ok", "backend": "transformers"}
    backend.error = errors.UnavailableError("none")
    assert (await client.get("/health")).status_code == 503


async def test_models_carries_the_provenance(client):
    body = (await client.get("/v1/models")).json()
    [model] = body["models"]
    assert model["name"] == body["data"][0]["id"] == "example/jade"
    assert model["x_provenance"]["release_id"] == "test-release"


async def test_the_openapi_document_describes_a_real_exchange(client):
    import jsonschema

    document = (await client.get("/openapi.json")).json()
    operation = document["paths"]["/v1/systemone"]["post"]
    [example] = document["components"]["schemas"]["SystemOneRequest"]["examples"]
    response = await client.post("/v1/systemone", json=example)
    for part, value in ((operation["requestBody"], example), (operation["responses"]["200"], response.json())):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.validate(value, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({}, schema)


async def test_the_docs_page_loads_nothing_from_another_host(client):
    page = await client.get("/docs")
    assert "/openapi.json" in page.text and "https://" not in page.text


async def test_an_answer_names_the_model_of_the_replica_that_gave_it(ask, backend, monkeypatch):
    async def decide(requests, seconds):
        return [dataclasses.replace(each, model="example/older") for each in await backend.replica.decide(requests)]

    monkeypatch.setattr(backend, "decide", decide)
    assert (await ask({"q": {"type": "noul"}})).json()["model"] == "example/older"
