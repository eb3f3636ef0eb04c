"""A set through a real server: its routes, the client, the log, a cascade, a shadow, the commands and tables."""

import csv
import json
import math
import time
from types import SimpleNamespace

import numpy
import pandas
import polars
import pytest

import sayso
from sayso.client.replies import read_reply
from sayso.core.questions import parse_questions
from sayso.errors import BadReplyError
from sayso.server.decision_log import lines
from tests import samples
from tests.commands import serving
from tests.fitting.parts import file_for
from tests.runtime.formats.test_sets import NOULS, TAGS
from tests.saved_questions import learned
from tests.tickets import invoke

STATES = [samples.words(5, seed) for seed in range(4)]
SURE, UNSURE = (TAGS | {"instructions": text} for text in ("Sure?", "Unsure?"))
ROUTES = {"steps": {"cascade": ["fitted", "plain"]}, "trial": {"model": "plain", "shadow": "fitted"}}


@pytest.fixture(scope="module")
def server(llama, open_checkpoint, tmp_path_factory):
    mix = {"late": 5, "wet": 9}
    fits = file_for(open_checkpoint(llama), learned(SURE, 0, "sure", mix=mix), learned(UNSURE, 1, "unsure"))
    models = {"plain": {"model": str(llama)}, "fitted": {"model": str(llama), "calibration": fits}}
    log = tmp_path_factory.mktemp("log")
    (routes := tmp_path_factory.mktemp("routes") / "routes.yaml").write_text(json.dumps(ROUTES))
    flags = "--models", json.dumps(models), "--routes-file", routes, "--decision-log", log
    with serving(*flags, "--no-cluster", "--engine", "transformers") as server:
        server.log_folder = log
        yield server


@pytest.fixture(scope="module")
def client(server):
    with sayso.Client(server.url, model="plain") as client:
        yield client


def post(server, question, model="plain"):
    return server.ask(STATES[0], {"tags": question}, model=model)


def logged(server, kind, decision):
    for _ in range(300):
        if found := [line for line in lines.read(server.log_folder, kind) if line.request_id == decision.request_id]:
            return found[0]
        time.sleep(0.05)
    raise AssertionError("The line was not written.")


def test_the_route_and_the_client_give_the_nouls_probabilities(server, client):
    for state, decision in zip(STATES, client.decide_many(STATES, {"tags": sayso.Set(**TAGS)}), strict=True):
        expected = [answer.noul for answer in client.decide(state, NOULS).answers.values()]
        assert list(decision.answers["tags"].probabilities.values()) == pytest.approx(expected, abs=1e-6)
    written = post(server, TAGS).json()["answers"]["tags"]
    assert list(written) == ["type", "set", "probabilities"]
    assert written == client.decide(STATES[0], {"tags": TAGS}).answers["tags"].model_dump()


def test_vllm_sruns_list_of_labels_is_the_same_question(server):
    labels = [{"key": name, "description": text} for name, text in TAGS["criteria"].items()]
    listed = {"type": "set", "instructions": TAGS["instructions"], "labels": labels, "threshold": 0.5}
    assert post(server, listed).json()["answers"] == post(server, TAGS).json()["answers"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"criteria": {}}, "options per set; this one has 0"),
        ({"criteria": ["a", "b"]}, "A set's options should be like"),
        *(
            ({"labels": labels}, "A set's labels should be like")
            for labels in (["a"], "a", 1, [], [{}], [{"key": []}], [{"key": "a"}] * 2)
        ),
        (TAGS | {"labels": [{"key": "a"}]}, "in place of criteria"),
        (TAGS | {"threshold": 0.3}, "'threshold' would be ignored"),
        (TAGS | {"over": "request"}, "'over' would be ignored"),
    ],
)
def test_a_set_that_would_be_misread_is_refused(server, fields, message):
    response = post(server, {"type": "set", **fields})
    assert response.status_code == 422 and message in response.text


def test_jevs_dialect_does_not_answer_a_set_as_a_choice(server):
    body = {"model": "plain", "kind": "set", "state": "A box.", "question": "Which?", "options": ["a", "b"]}
    assert server.post("/v1/decide", **body).is_client_error


def test_the_client_reads_vllm_sruns_answer_and_checks_it():
    def read(**probabilities):
        body = {"answers": {}, "sets": {"q": {"selected": ["a"], "probabilities": probabilities}}}
        questions = parse_questions({"q": sayso.Set(criteria=dict.fromkeys("abc"))})
        return read_reply(SimpleNamespace(body=body, headers={}), questions)

    assert read(c=0.9, b=0.5, a=0.8).answers["q"].set == ["a", "c"]
    assert all(isinstance(each, BadReplyError) for each in (read(a=0.1, b=0.1), read(a=0.1, b=0.1, c=1.1)))


def test_a_cascade_refers_a_whole_set_and_the_log_keeps_it_with_its_feedback(server, client):
    with sayso.Client(server.url, model="steps") as steps:
        decision = steps.decide(STATES[0], {"a": "sure", "b": "unsure", "c": "sure"})
        steps.feedback(decision, {"a": {"wet", "late"}, "b": [], "c": numpy.array(["wet"])})
    sure, referred, _ = decision.answers.values()
    assert (sure.x_model, sure.x_act, referred.x_model) == ("fitted", True, "plain")
    assert referred.probabilities == pytest.approx(client.decide(STATES[0], {"b": UNSURE}).answers["b"].probabilities)
    kept = logged(server, lines.DecisionLine, decision).answers["a"]
    assert (kept.type, kept.probabilities) == ("set", sure.probabilities)
    assert logged(server, lines.FeedbackLine, decision).labels == {"a": ["late", "wet"], "b": [], "c": ["wet"]}


def test_a_shadow_agrees_only_on_the_whole_set(server):
    with sayso.Client(server.url, model="trial") as trial:
        decision = trial.decide(STATES[0], {"a": TAGS, "b": SURE, "c": UNSURE})
    agreeing = sum(
        decision.answers[name].set == [option for option, p in theirs.probabilities.items() if p > 0.5]
        for name, theirs in logged(server, lines.ShadowLine, decision).answers.items()
    )
    counts = {True: 0, False: 0}
    for line in server.get("/metrics").text.splitlines():
        if line.startswith("sayso_shadow_answers_total"):
            counts['"true"' in line] += float(line.split()[-1])
    assert counts == {True: agreeing, False: 3 - agreeing} and 0 < agreeing < 3


@pytest.mark.parametrize("library", [pandas, polars], ids=["pandas", "polars"])
def test_a_frame_gets_a_column_of_lists_and_the_whole_sets_probability(server, library):
    with sayso.Client(server.url, model="fitted") as client:
        frame = sayso.decide_table(library.DataFrame({"text": [STATES[0], None]}), {"tags": UNSURE}, client)
        answer = client.decide(STATES[0], {"tags": UNSURE}).answers["tags"]
    assert list(frame["tags"][0]) == answer.set != [] and frame["tags"][1] is None
    assert [frame[f"tags[{name}]"][0] for name in TAGS["criteria"]] == pytest.approx([*answer.probabilities.values()])
    whole = math.prod(p if name in answer.set else 1 - p for name, p in answer.probabilities.items())
    assert frame["tags.probability"][0] == pytest.approx(whole)


def test_the_commands_write_the_set(server, folder):
    expected = post(server, "unsure", "fitted").json()["answers"]["tags"]["set"]
    (folder / "one.csv").write_text(f"text\n{STATES[0]}\n")
    invoke(f"batch one.csv --question unsure --url {server.url} --url-model fitted -o out.csv")
    [row] = csv.DictReader((folder / "out.csv").read_text("utf-8-sig").splitlines())
    assert (json.loads(row["unsure"]), row["unsure.act"]) == (expected, "false")
    (folder / "ask.json").write_text(json.dumps({"model": "fitted", "state": STATES[0], "questions": {"q": "unsure"}}))
    assert expected and ", ".join(expected) in invoke(f"ask ask.json --url {server.url}")
