"""`Client` beside `Decider`, and `sayso mcp` through the mcp package's own client."""

import base64
import dataclasses
import json
from contextlib import asynccontextmanager

import mcp
import pytest

from sayso import Client, Decider, InvalidRequestError, RequestError, SaysoError, TooLongError, UnsupportedRequestError
from sayso.core.image_sources import file_bytes
from sayso.errors import BodyTooLargeError
from sayso.server.body.reading import MAX_BODY
from tests import pictures, samples
from tests.commands import SAYSO, environment, free_port, serving
from tests.core.test_typed import Ticket
from tests.oracle import FLOAT32, assert_agrees, vector
from tests.tickets import lines

STATE, LONG = {"note": "The box was wet.", "é": [1, None]}, samples.words(40_000, "long")
ROUTES = "{half: {split: {picky: 1, plain: 1}}, steps: {cascade: [picky, plain]}}"


@pytest.fixture(scope="module")
def server(release_of, llama, jade_llama, tmp_path_factory):
    models = {"seeing": {"model": str(release_of("pplx"))}, "plain": {"model": str(llama)}}
    models["picky"] = {"model": str(jade_llama), "allow_untrained_types": False}
    (routes := tmp_path_factory.mktemp("routes") / "routes.yaml").write_text(ROUTES)
    flags = "--models", json.dumps(models), "--routes-file", routes, "--no-cluster"
    flags += "--features-route", "--decision-log", (log := routes.parent / "log")
    with serving(*flags, SAYSO_API_KEYS="key,slow rate=4") as server:
        server.decision_log = log
        yield server


@pytest.fixture(scope="module")
def both(server, release_of):
    with Decider(release_of("pplx")) as decider, Client(server.url, key="key") as client:
        yield decider, client


@pytest.mark.parametrize("images", [(), [pictures.shape()], {"wet": pictures.shape()}], ids=["text", "list", "map"])
async def test_a_client_answers_as_a_decider_does(both, images):
    local, remote = [await each.adecide(STATE, samples.mixed(), images=images) for each in both]
    assert list(remote.answers) == list(local.answers) and remote.usage == local.usage and len(remote.request_id) == 32
    for name, answer in remote.answers.items():
        assert type(answer) is type(local.answers[name])
        assert_agrees(answer, vector(local.answers[name]), FLOAT32)


def test_a_client_has_a_deciders_typed_values_batches_provenance_and_errors(both):
    def outcomes(each):
        found = each.decide_many([LONG, "A box.", 5, *map(str, range(40))], Ticket)
        return [type(outcome) if isinstance(outcome, SaysoError) else outcome.value for outcome in found]

    local, remote = map(outcomes, both)
    assert remote == local and (remote[0], remote[2]) == (TooLongError, InvalidRequestError)
    assert dataclasses.asdict(both[0].provenance) == dataclasses.asdict(both[1].provenance)
    errors, wide = [], {"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}
    for each in both:
        with pytest.raises(InvalidRequestError) as raised:
            each.decide_many(["A box."], {"q": wide})
        errors.append(raised.value.problems)
    assert errors[0] == errors[1]


def test_a_client_picks_a_model_waits_out_a_rate_limit_and_names_what_is_wrong(server, monkeypatch):
    monkeypatch.setenv("TYPESAFE_API_KEY", "slow")
    with Client(server.url, model="plain") as client:
        assert {each.model for each in client.decide_many(list("abcdefgh"), {"q": samples.noul()})} == {"plain"}
        assert client.provenance.format == "instruct"
    for arguments, kind, words in (
        ({"url": server.url, "model": "other", "key": "key"}, UnsupportedRequestError, "Unknown model 'other'"),
        ({"url": server.url, "key": "wrong"}, RequestError, "not one of this server's"),
        ({"url": f"127.0.0.1:{free_port()}"}, SaysoError, "Cannot reach"),
    ):
        with Client(**arguments) as client, pytest.raises(kind, match=words):
            client.decide_many(["A box."], {"q": samples.noul()})
    with Client(server.url, model="jev-latest", key="key", deadline_seconds=None) as client:
        assert client.provenance.format != "instruct"
    with Client(server.url, model="plai", key="key") as client, pytest.raises(RequestError, match="Unknown model"):
        _ = client.provenance
    with pytest.raises(SaysoError, match="This Client is closed"):
        client.decide("A box.", {"q": samples.noul()})


def test_on_a_split_the_model_that_takes_the_questions_answers_every_state(server):
    questions, states = {"q": samples.score()}, list("abcdefgh")
    with Client(server.url, model="half", key="key") as client:
        models = [each.model for each in client.decide_many(states, {"q": samples.choice(2)})]
        assert set(models) == {"picky", "plain"}
        assert {each.model for each in client.decide_many(states, questions)} == {"plain"}


def test_both_answer_stored_requests_and_read_features_alike_and_say_what_made_them(both):
    picture = {"data_base64": base64.b64encode(file_bytes(pictures.shape(), "")).decode()}
    states = [
        {"state": "A box."},
        {"state": "A jug."},
        {"state": LONG},
        {"state": "A <p>.", "assets": {"<p>": picture}},
    ]
    states.append({"state": "A box.", "images": ["README.md"]})
    errors = [None, None, TooLongError, None, UnsupportedRequestError]
    requests = [state | {"questions": {"q": samples.choice(3)}} for state in states]
    decisions = [list(each.decide_each(requests)) for each in both]
    features = [list(each.features(states)) for each in both]
    for results in (*decisions, *features):
        assert [type(result) if isinstance(result, SaysoError) else None for result in results] == errors
        assert {results[at].origin.model_sha256 for at in (0, 1, 3)} == {both[0].provenance.model_sha256}
    for at in (0, 1, 3):
        assert_agrees(decisions[1][at].answers["q"], vector(decisions[0][at].answers["q"]), FLOAT32)
        assert features[1][at].values == pytest.approx(features[0][at].values, abs=1e-3)


def test_a_decision_names_each_model_that_took_part(server):
    hashes, questions = {}, {"q": samples.choice(2)}
    for name in ("picky", "plain"):
        with Client(server.url, model=name, key="key") as client:
            hashes[name] = client.provenance.model_sha256
    with Client(server.url, model="half", key="key") as client:
        origins = [decision.origin for decision in client.decide_many(list("abcdefgh"), questions)]
    assert {(origin.model, origin.model_sha256) for origin in origins} == set(hashes.items())
    with Client(server.url, model="steps", key="key") as client:
        for decision in client.decide_many(list("abc"), questions):
            assert [(part.model, part.model_sha256) for part in decision.origin.parts] == list(hashes.items())


def test_an_unknown_model_stops_a_job_and_a_state_that_is_too_large_does_not(server):
    questions = {"q": samples.noul()}
    with Client(server.url, model="other", key="key") as client, pytest.raises(RequestError, match="Unknown model"):
        list(client.decide_each([{"state": "A box.", "questions": questions}]))
    with Client(server.url, model="plain", key="key") as client:
        error, decision = client.decide_many(["x" * (MAX_BODY + 1), "A box."], questions)
    assert isinstance(error, BodyTooLargeError) and decision.model == "plain"


def test_feedback_reaches_the_state_that_a_decision_was_about(server):
    with Client(server.url, model="plain", key="key") as client:
        alone, _, batched = client.decide_many(list("xyz"), {"q": samples.noul()})
        client.feedback(alone, {"q": True})
        client.feedback(batched.request_id, {"q": False})
        with pytest.raises(InvalidRequestError, match="labels"):
            client.feedback(alone, {"q": 0.5})
    found = [line for path in server.decision_log.glob("feedback-*") for line in lines(path)]
    assert [(line["request_id"], line["index"], line["labels"]) for line in found] == [
        (alone.request_id, 0, {"q": True}),
        (batched.request_id[:32], 1, {"q": False}),
    ]


@asynccontextmanager
async def agent(*flags):
    command = mcp.StdioServerParameters(
        command=SAYSO[0], args=["mcp", *map(str, flags)], env=environment(TYPESAFE_API_KEY="key")
    )
    async with mcp.Client(command) as client:
        yield client


@pytest.mark.parametrize("way", ["--url", "--model"])
async def test_an_agent_lists_the_tools_and_gets_the_oracles_answers(server, llama, oracle_for, way):
    # This state is text, though it looks like JSON.
    state, questions = '{"wet":true}', {"q": samples.choice(3)}
    async with agent(*([way, llama] if way == "--model" else [way, server.url, "--url-model", "plain"])) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        assert names == ["decide", "decide_many", "list_questions", "describe_model"]
        one = await client.call_tool("decide", {"state": state, "questions": questions})
        many = await client.call_tool("decide_many", {"states": [state, LONG, None], "questions": questions})
        described = await client.call_tool("describe_model", {})
        wrong = await client.call_tool("decide", {"state": state, "questions": {"q": {"type": "yes"}}})
        path = await client.call_tool("decide", {"state": state, "questions": questions, "images": ["README.md"]})
    assert json.loads(one.content[0].text) == one.structured_content
    assert_agrees(
        one.structured_content["answers"]["q"], oracle_for(llama).probabilities(state, questions["q"]), FLOAT32
    )
    answered, refused, null = many.structured_content["results"]
    assert answered == one.structured_content and "maximum context length" in refused["error"]
    assert list(null) == ["error"] and described.structured_content["format"] == "instruct"
    assert wrong.is_error and "use 'noul', 'choice', 'score' or 'set'" in wrong.content[0].text
    assert path.is_error and "data:" in path.content[0].text


async def test_an_agent_is_told_why_the_model_did_not_load():
    async with agent("--model", "./nowhere") as client:
        result = await client.call_tool("describe_model", {})
    assert result.is_error and "nowhere" in result.content[0].text
