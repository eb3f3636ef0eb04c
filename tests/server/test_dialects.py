"""OpenAI's and JEV's dialects, on a JEV-layout release that takes images."""

import math
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from openai.types import Decision

from sayso import errors
from tests import families, pictures, samples
from tests.oracle import FLOAT32, agrees, vector

STATE = "The parcel was late."
URL = pictures.data_url(pictures.shape())
PREDICATE = {"type": "predicate", "instructions": "Late?"}


@pytest.fixture
def checkpoint(checkpoint_of):
    return checkpoint_of("jev")


@pytest.fixture
def post(client):
    return lambda route, **body: client.post(f"/v1/{route}", json=body)


@pytest.fixture
def requests(backend, monkeypatch):
    seen, decide = [], backend.decide
    monkeypatch.setattr(backend, "decide", lambda requests, seconds: seen.extend(requests) or decide(requests, seconds))
    return seen


@pytest.mark.parametrize(
    ("kind", "criteria", "openai"),
    [
        ("noul", None, {"type": "predicate"}),
        ("choice", dict.fromkeys("bca"), {"type": "choice", "choices": [{"value": value} for value in "bca"]}),
        ("score", list("012345"), {"type": "score", "levels": [{"label": label} for label in "012345"]}),
    ],
)
async def test_one_question_gives_the_same_probabilities_in_every_dialect(post, oracle_of, kind, criteria, openai):
    question = {"type": kind, "instructions": "Which?", "criteria": criteria}
    for route in ("systemone", "decisions"):
        expected = vector((await post(route, state=STATE, questions={"q": question})).json()["answers"]["q"])
        decided = await post("decide", kind=kind, state=STATE, question="Which?", options=list(criteria or ()))
        assert decided.json()["probabilities"] == pytest.approx(expected, abs=1e-15)
    response = await post("decisions", input=STATE, questions=[openai | {"instructions": "Which?"}])
    [answer] = Decision.model_validate(response.json(), strict=True).answers
    got = (
        [1 - answer.probability, answer.probability]
        if kind == "noul"
        else [p.probability for p in answer.probabilities]
    )
    assert got == expected
    assert {"x-sayso-replica", "x-sayso-cached-tokens"} <= response.headers.keys() & decided.headers.keys()


async def test_decide_has_its_servers_fields_and_shows_its_working(post, oracle_of):
    parts = ["See ", {"image": URL}, {"n": 1}, {"type": "text", "text": "."}]
    reply = (await post("decide", kind="choice", state=parts, question="Which?", options=["x", "y"], debug=True)).json()
    question = {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys("xy")}
    state = 'See <|vision_start|><|image_pad|><|vision_end|>{"n": 1}.'
    assert agrees(reply["probabilities"], oracle_of("jev").probabilities(state, question, [pictures.shape()]), FLOAT32)
    assert reply["choice"] == "xy"[reply["choice_index"]] == "xy"[reply["probabilities"][1] > 0.5]
    assert (reply["protocol"], reply["n_cached"], reply["n_prompt_tokens"] > 80) == ("jev27-bare-v1", 0, True)
    debug = reply["debug"]
    assert (debug["bias"], debug["temperature"], debug["missing_from_topn"]) == (families.BIAS[8:10], 0.7, [])
    x, y = (math.exp((logprob + bias) / 0.7) for logprob, bias in zip(debug["logprobs"], debug["bias"], strict=True))
    assert reply["probabilities"][0] == pytest.approx(x / (x + y))


async def test_warming_computes_a_state_for_each_kind_and_for_every_dialect(post):
    state = {"log": samples.words(200, 0)}
    cold, warm = [(await post("warm", state=state, kinds=["noul", "choice"])).json()["warmed"] for _ in range(2)]
    assert [(w["n_tokens"] > 200, w["n_cached"]) for w in cold.values()] == [(True, 0)] * 2
    assert all(w["n_cached"] >= w["n_tokens"] - 1 for w in warm.values())
    assert (await post("decide", kind="noul", state=state, question="Wet?")).json()["n_prompt_tokens"] < 30
    response = await post("systemone", state=state, questions={"q": samples.choice(2)})
    assert int(response.headers["x-sayso-computed-tokens"]) < 40


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"kind": "box"}, "kind"),
        ({"question": None}, "question"),
        ({"kind": "choice", "options": ["one"]}, "2 to 255 options"),
        ({"kind": "choice", "options": ["a", "a"]}, "twice"),
        ({"kind": "score", "options": ["low", "high"]}, "has the options 0, 1"),
        ({"thinking": "on"}, "thinking"),
        ({"strategy": "tournament"}, "strategy"),
        ({"system2_only": True}, "system2_only"),
        ({"state": [{"image": "/etc/hostname"}]}, "should be a data URL"),
        ({"state": [{"image": URL, "caption": "lost"}]}, "a part of its own"),
        ({"state": "wet box " * 5000}, "maximum context length"),
    ],
)
async def test_decide_refuses_with_a_400_and_a_string(post, fields, reason):
    response = await post("decide", **{"kind": "noul", "question": "Wet?", **fields})
    assert response.status_code == 400 and reason in response.json()["detail"]


@pytest.mark.parametrize(("model", "status"), [("gpt-2", 400), ("example/jade", 200), ("jev-latest", 200), ("", 200)])
async def test_decide_warm_and_info_know_the_same_models_as_the_other_routes(client, post, model, status):
    for response in (
        await post("decide", model=model, kind="noul", question="Wet?"),
        await post("warm", model=model, state=STATE),
        await client.get("/v1/decide/info", params={"model": model}),
    ):
        assert response.status_code == status
        assert status == 200 or response.json()["detail"].startswith("Unknown model 'gpt-2'")


async def test_decide_takes_what_its_info_says_and_the_defaults_of_jevs_other_fields(client, post):
    info = (await client.get("/v1/decide/info")).json()
    assert (info["protocol"], info["model"], info["native_choice_options"]) == ("jev27-bare-v1", "example/jade", 16)
    asked = {"kind": "choice", "question": "Which?", "debug": True, "system2_only": False, **info["defaults"]}
    options = [str(index) for index in range(info["max_options"] + 1)]
    widest = await post("decide", **asked, options=options[:-1], threshold=0.8, think_budget=None)
    assert widest.json()["debug"]["temperature"] == info["temperatures"]["choice"]
    assert (await post("decide", **asked, options=options)).status_code == 400


async def test_an_array_is_data_on_system_one_and_a_list_of_parts_on_decide(post):
    async def both(state):
        system_one = await post("systemone", state=state, questions={"q": samples.noul("Odd?")})
        decide = await post("decide", kind="noul", state=state, question="Odd?")
        return system_one.json()["answers"]["q"]["noul"], decide.json()["probabilities"][1]

    (first, joined), (second, _) = await both([1, 23]), await both([12, 3])
    assert first != pytest.approx(second)
    assert (first, joined) == pytest.approx(((await both("[1, 23]"))[0], (await both("123"))[0]), abs=1e-5)


async def test_an_engine_failure_is_a_502_in_each_dialects_shape(post, backend):
    backend.error = errors.EngineError("why")
    decide = await post("decide", kind="noul", question="Wet?")
    openai = await post("decisions", input="x", questions=[PREDICATE])
    system_one = await post("decisions", state="x", questions={"q": samples.noul()})
    assert {decide.status_code, openai.status_code, system_one.status_code} == {502}
    assert decide.json() == {"detail": "why"} and system_one.json()["detail"]["message"] == "why"
    assert openai.json() == {"error": {"message": "why", "type": "server_error", "param": None, "code": "engine_error"}}


async def test_openais_choices_keep_their_types_and_questions_their_order(post, requests):
    choices = [{"value": True}, {"value": "true", "description": "the word"}, {"value": False}]
    levels = [{"label": "low", "description": "can wait"}, {"label": "high"}]
    questions = [
        {"type": "choice", "name": "same", "instructions": "Which?", "choices": choices},
        {"type": "score", "name": "same", "instructions": [{"type": "input_text", "text": "How?"}], "levels": levels},
        PREDICATE,
    ]
    reply = (await post("decisions", input=STATE, questions=questions, prompt_cache_key="k")).json()
    assert [(a["type"], a["name"]) for a in reply["answers"]] == [
        ("choice", "same"),
        ("score", "same"),
        ("predicate", None),
    ]
    assert [repr(p["value"]) for p in reply["answers"][0]["probabilities"]] == ["True", "'true'", "False"]
    assert [(p["value"], p["label"]) for p in reply["answers"][1]["probabilities"]] == [(0, "low"), (1, "high")]
    choice, score, _ = requests[0].questions
    assert choice.options == {"true": None, '"true"': "the word", "false": None}
    assert (score.options, requests[0].cache_key) == ({"0": "low: can wait", "1": "high"}, "k")

    usage = (await post("decisions", input=STATE, questions=questions)).json()["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] == usage["total_tokens"] - 3


async def test_openais_messages_and_tool_calls_become_a_transcript(post, requests):
    call = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
    seen = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": URL}]
    items = [
        {"role": "developer", "content": "Be fair."},
        {"role": "user", "content": [{"type": "input_json", "data": {"order": 7}}]},
        call | {"status": "completed"},
        {"type": "function_call_output", "call_id": "c1", "output": seen},
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": "No."}, {"type": "refusal", "refusal": "Sorry."}],
        },
    ]
    assert (await post("decisions", input=items, questions=[PREDICATE])).status_code == 200
    [image] = requests[0].images
    assert requests[0].state == [
        {"role": "developer", "content": "Be fair."},
        {"role": "user", "content": {"order": 7}},
        call,
        {"type": "function_call_output", "call_id": "c1", "output": f"Here:\n{image.placeholder}"},
        {"role": "assistant", "content": "No.\nSorry."},
    ]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"questions": []}, "questions"),
        ({"questions": [{"type": "my-secret", "instructions": "x"}]}, "predicate, choice, score"),
        ({"questions": [{"type": "choice", "instructions": "x", "choices": [{"value": 1}]}]}, "value"),
        ({"questions": [{"type": "choice", "instructions": "x", "choices": [{"value": "a"}] * 2}]}, "twice"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_text"),
        ({"input": None}, "input"),
        ({"state": "both"}, "not both"),
        ({"model": "gpt-2"}, "Unknown model"),
    ],
)
async def test_openais_dialect_refuses_in_its_own_shape(post, fields, reason):
    response = await post("decisions", **{"input": STATE, "questions": [PREDICATE], **fields})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert reason in error["message"] and "my-secret" not in response.text


class TestImageUrls:
    @pytest.fixture
    def host(self, tmp_path):
        pictures.shape().save(tmp_path / "shape.png")
        (tmp_path / "folder").mkdir()
        asked = []

        class Files(SimpleHTTPRequestHandler):
            def log_request(self, *_):
                asked.append(self.path)

        with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
            threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
            yield f"127.0.0.1:{server.server_port}", asked
            server.shutdown()

    @pytest.fixture
    def settings(self, host, request):
        return {"image_hosts": [host[0]] if getattr(request, "param", True) else ["127.0.0.1"]}

    @pytest.fixture
    def decide(self, post):
        return lambda url: post("decide", kind="noul", state=[{"image": url}], question="Red?")

    async def test_a_listed_hosts_image_is_fetched_and_no_redirect_is_followed(self, decide, host):
        address, asked = host
        fetched, sent = await decide(f"http://{address}/shape.png"), await decide(URL)
        assert fetched.json()["probabilities"] == sent.json()["probabilities"]
        assert "answered 301" in (await decide(f"http://{address}/folder")).json()["detail"]
        assert asked == ["/shape.png", "/folder"]

    @pytest.mark.parametrize("settings", [False], indirect=True)
    async def test_another_port_of_a_listed_host_is_not_contacted(self, decide, host):
        response = await decide(f"http://{host[0]}/shape.png")
        assert (response.status_code, "image_hosts" in response.text, host[1]) == (400, True, [])


@pytest.mark.parametrize("settings", [{"playground": False}])
async def test_the_playground_can_be_turned_off(client):
    assert (await client.get("/")).status_code == 404
