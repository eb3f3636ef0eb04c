"""Other people's clients, unchanged, against a real cluster."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from sayso.bench import runs
from sayso_cli.bench import bench
from tests import samples
from tests.commands import ROOT, assert_fails_in_one_line, sayso, serving
from tests.e2e import checks, javascript
from tests.oracle import FLOAT32, agrees, assert_agrees

NAME = "example/tiny"
# Over the size at which the SDKs compress a body.
STATE = "The parcel came late. " + samples.words(250, 0)
QUESTIONS = {"late": samples.noul(), "topic": samples.choice(3), "urgency": samples.score()}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("strace") / "trace"


@pytest.fixture(scope="module", params=["--cluster", pytest.param("--no-haproxy", marks=pytest.mark.long)])
def server(request, llama, trace):
    flags = ("--engine", "transformers", "--served-name", NAME, request.param)
    with serving(llama, *flags, command=checks.traced(trace)) as server:
        server.stalled = checks.half_a_request(server)
        yield server


@pytest.fixture
def check(llama, oracle_for):
    def check(answers):
        assert list(answers) == list(QUESTIONS)
        for name, question in QUESTIONS.items():
            assert_agrees(answers[name], oracle_for(llama).probabilities(STATE, question), FLOAT32)

    return check


def test_jevcompat_passes_every_rule_that_applies(server, tmp_path):
    command = [Path(sys.executable).with_name("jevcompat"), "test", server.url, "--json", tmp_path / "report.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    # The other three of its 48 rules are for a server with a key.
    assert "MUST 32/32, SHOULD 13/13" in done.stdout


def test_the_python_sdk(server, check, monkeypatch):
    import typesafe_sdk as sdk

    monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
    monkeypatch.setenv("TYPESAFE_API_KEY", "any")
    with sdk.TypeSafeClient(compression="zstd", timeout=120) as client:
        check(client.system_one(state=STATE, questions=QUESTIONS).answers)
        assert [model.name for model in client.models.list().models] == [NAME]
        with pytest.raises(sdk.TypeSafeBadRequestError, match="maximum context length"):
            client.system_one(state="wet box " * 10_000, questions=QUESTIONS)


@javascript.needs_node
def test_the_javascript_sdk(server, check, tmp_path):
    printed = javascript.ask(javascript.install(tmp_path), server, STATE, QUESTIONS)
    check(printed["response"]["answers"])
    assert NAME in json.dumps(printed["models"])


async def test_pydantic_ai(server, monkeypatch):
    from pydantic_ai import Agent

    class Triage(BaseModel):
        complaint: bool = Field(description="Is this a complaint?")
        team: Literal["billing", "shipping"] = Field(description="Who handles this?")

    monkeypatch.setenv("SYSTEM_ONE_BASE_URL", server.url)
    result = await Agent("system-one:jev-latest", output_type=Triage).run(STATE, model_settings={"temperature": 1})
    assert isinstance(result.output, Triage)
    assert result.response.model_name == NAME


OPENAI_QUESTIONS = [
    {"type": "predicate", "name": "late", "instructions": QUESTIONS["late"]["instructions"]},
    {
        "type": "choice",
        "name": "topic",
        "instructions": QUESTIONS["topic"]["instructions"],
        "choices": [{"value": name} for name in QUESTIONS["topic"]["criteria"]],
    },
    {
        "type": "score",
        "name": "urgency",
        "instructions": QUESTIONS["urgency"]["instructions"],
        "levels": [{"label": level} for level in QUESTIONS["urgency"]["criteria"]],
    },
]


def as_system_one(answers):
    def convert(answer):
        if answer.type == "predicate":
            return {"type": "noul", "noul": answer.probability}
        return {"type": answer.type, "probabilities": {p.value: p.probability for p in answer.probabilities}}

    return {answer.name: convert(answer) for answer in answers}


def test_the_openai_client(server, check, monkeypatch):
    import openai

    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    with openai.OpenAI(api_key="any", _strict_response_validation=True) as client:
        check(
            as_system_one(client.decisions.create(model="gpt-6-luna", input=STATE, questions=OPENAI_QUESTIONS).answers)
        )
        with pytest.raises(openai.BadRequestError) as refused:
            client.decisions.create(model=NAME, input="wet box " * 10_000, questions=OPENAI_QUESTIONS)
    assert refused.value.code == "context_length_exceeded"


def test_langchain(server, check, monkeypatch):
    import langchain_typesafe as langchain

    monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
    monkeypatch.setenv("TYPESAFE_API_KEY", "any")
    kinds = {"noul": langchain.Noul, "choice": langchain.Choice, "score": langchain.Score}
    questions = {name: kinds[question["type"]](**question) for name, question in QUESTIONS.items()}
    check(langchain.TypeSafeClassifier().invoke({"state": STATE, "questions": questions}).answers)


def test_litellm(server, check, monkeypatch):
    # Or it would download its list of prices.
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("TYPESAFE_API_BASE", server.url)
    monkeypatch.setenv("TYPESAFE_API_KEY", "any")
    import litellm

    check(litellm.systemone(model="typesafe/jev-latest", state=STATE, questions=QUESTIONS).answers)
    as_openrouter = {"model": "openrouter/~typesafe/jev-latest", "api_base": f"{server.url}/api", "api_key": "any"}
    check(litellm.systemone(state=STATE, questions=QUESTIONS, **as_openrouter).answers)


def test_a_plain_client_of_decide(server, llama, oracle_for):
    topic = QUESTIONS["topic"]
    asked = {"kind": "choice", "state": STATE, "question": topic["instructions"], "options": list(topic["criteria"])}
    reply = server.post("/v1/decide", **asked).json()
    assert reply["options"] == asked["options"]
    assert agrees(reply["probabilities"], oracle_for(llama).probabilities(STATE, topic), FLOAT32)


def test_further_cases_from_outside_the_project(server):
    checks.assert_the_further_cases_pass(server)


def test_ask_draws_bars_and_imports_neither_torch_nor_ray(server):
    result = sayso("ask", ROOT / "examples/ticket.json", "--url", server.url, PYTHONPROFILEIMPORTTIME=1)
    assert all(word in result.stdout for word in ("refund", "damage", "2: angry", "%", "█"))
    assert not {"torch", "ray"} & set(result.stderr.split())


def test_ask_shows_markup_and_escapes_as_text(server):
    request = {"state": "x", "questions": {"[bold]q": {"type": "choice", "criteria": {"\x1b[2J": None}}}}
    result = sayso("ask", "--url", server.url, stdin=json.dumps(request))
    assert "[bold]q" in result.stdout and r"\x1b[2J" in result.stdout


def test_ask_passes_on_a_refusal_in_one_line(server):
    request = json.dumps({"state": "x", "questions": {"q": samples.choice(256)}})
    assert_fails_in_one_line(
        sayso("ask", "--url", server.url, stdin=request), "questions.q.choice.criteria", "options per choice"
    )


def test_a_30_mb_state_is_too_long_rather_than_a_transport_failure(server):
    checks.assert_a_30_mb_state_is_too_long(server)


def test_javas_offer_of_http2_is_ignored(server):
    checks.assert_javas_offer_of_http2_is_ignored(server)


def test_a_client_that_leaves_has_its_work_dropped(server):
    checks.assert_a_client_that_leaves_has_its_work_dropped(server)


def test_bench_searches_for_the_highest_rate_and_prints_a_table(server, monkeypatch, capsys):
    monkeypatch.setattr(runs, "_LONGEST_RUN_SECONDS", 1)
    monkeypatch.setenv("COLUMNS", "120")
    bench(server.url, requests=3, concurrency=1, questions=1, min_words=5, max_words=5, warm_up=1, max_p99_ms=600_000)
    output = capsys.readouterr().out
    assert all(text in output for text in ("questions/s", "1 at a time", "2 at a time", "The highest rate")), output


def test_every_socket_is_on_loopback_or_needs_rays_token(server):
    checks.assert_every_socket_is_on_loopback_or_needs_rays_token(server)


@pytest.mark.long
def test_a_connection_that_never_finishes_its_headers_is_closed(server):
    checks.assert_the_server_closes(server.stalled)


def test_no_log_holds_a_state(server):
    for questions in ({"q": samples.noul()}, {"q": samples.noul("long " * 9000)}, {}):
        server.ask("my-card-is-4417", questions)
    assert len(logs := server.logs()) > 1
    assert not [path for path in logs if b"my-card-is-4417" in path.read_bytes()]


def test_the_cluster_contacted_nothing_but_loopback(server, trace):
    checks.assert_only_loopback(trace)
