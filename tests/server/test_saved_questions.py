"""Questions by name, earlier wordings and referrals, through each kind of route."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy
import pytest

from sayso.core import answers
from sayso.errors import UnavailableError
from sayso.operation.settings import Settings
from sayso.runtime.calibration import source
from sayso.runtime.calibration.file import HeldOutScores
from sayso.runtime.calibration.gate import Gate
from sayso.runtime.formats import with_fits
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from sayso.server.app import create_app
from sayso.server.backend import Served
from sayso.server.catalog.catalog import Catalog
from sayso.server.decision_log import lines
from tests import samples
from tests.fitting.parts import fit_for
from tests.oracle import FLOAT32, assert_agrees
from tests.saved_questions import NEW, NEW_FIT, OLD, OLD_FIT, fits_text, learned
from tests.scripted import until
from tests.server.conftest import Local

STATE, OTHER, STATES = "The box was wet.", "Zebras juggle.", [samples.words(3, seed) for seed in range(12)]
LEVEL, GATED, DOUBT = samples.score(), samples.noul("Gated?"), samples.choice(4)
SCORES = HeldOutScores(rows=50, accuracy=0.9, log_loss=0.3, calibration_error=0.02)
ROUTES = {
    "canary": {"split": {"old": 1, "new": 1}},
    "back": {"split": {"old": 1, "new": 0}},
    "trial": {"model": "new", "shadow": "old"},
    "steps": {"cascade": ["new", "plain"]},
    "late": {"cascade": ["plain", "new"]},
    "onto": {"cascade": ["new", "old"]},
}


@pytest.fixture(scope="module")
def checkpoint(llama, open_checkpoint):
    return open_checkpoint(llama)


@pytest.fixture
async def server(llama, checkpoint, backend, oracle_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("keys").write_text("all\nfew models=old\n")
    features = numpy.array([oracle_for(llama).features(STATE)], numpy.float32)
    more = (
        learned(GATED, name="gated", gate=Gate.around(features, cut=0.9999)),
        learned(DOUBT, top=1, name="doubt"),
        fit_for("level", LEVEL, scores=SCORES),
    )
    files = {
        "old": fits_text(checkpoint, OLD_FIT),
        "new": fits_text(checkpoint, NEW_FIT, *more, OLD_FIT),
        "plain": None,
    }
    models = {name: {"model": str(llama), "calibration": text} for name, text in files.items()}
    more = {"api_keys_file": "keys", "decision_log": "log", "engine": "transformers", "dtype": "float32"}
    settings, counts = Settings.parse({"models": models, **more}), Counter()

    def record(metric, value, *labels):
        counts[metric.name, *labels] += value

    backends = {
        name: Local(Replica(with_fits(checkpoint, own), backend.replica.engine, own, Limits(), record=record))
        for name, own in settings.catalog.items()
    }
    catalog = Catalog({name: Served(each, record) for name, each in backends.items()}, settings, record)
    await catalog.reloader.start(ROUTES, strict=True)
    transport, headers = httpx.ASGITransport(create_app(catalog, settings)), {"authorization": "Bearer all"}
    async with httpx.AsyncClient(transport=transport, base_url="http://sayso", headers=headers) as client:

        async def post(model, questions, path="", **body):
            return await client.post(f"/v1/systemone{path}", json={"model": model, "questions": questions, **body})

        async def ask(model, question, state=STATE):
            response = await post(model, {"intent": question}, state=state)
            assert response.status_code == 200, response.text
            return response.json()["answers"]["intent"]

        yield SimpleNamespace(client=client, post=post, ask=ask, counts=counts, backends=backends)
    catalog.close()


async def logged(kind, count):
    await until(lambda: len(list(lines.read(Path("log"), kind))) == count)
    return list(lines.read(Path("log"), kind))


async def test_a_name_gets_the_newest_wording_and_an_earlier_wording_keeps_its_fit(server):
    newest = await server.ask("new", "intent")
    assert newest == await server.ask("new", NEW)
    earlier = await server.ask("new", OLD)
    assert earlier == await server.ask("old", "intent")
    assert (list(newest["probabilities"]), newest["x_fit_id"]) == (list(NEW["criteria"]), NEW_FIT.id)
    assert earlier["x_fit_id"] == OLD_FIT.id != NEW_FIT.id
    assert await server.ask("new", "level") == await server.ask("new", LEVEL)

    by_name, by_wording = (line.answers["intent"] for line in (await logged(lines.DecisionLine, 6))[:2])
    assert (by_name.saved, by_name.fit_id, by_name.asked) == ("intent", NEW_FIT.id, NEW_FIT.asked)
    assert by_name.model_copy(update={"saved": None, "asked": None}) == by_wording


async def test_an_unknown_name_and_too_large_an_answer_are_refused(server, monkeypatch):
    for model, known in (("new", "'intent', 'gated', 'doubt', 'level'"), ("canary", "'intent'"), ("plain", "has none")):
        for path in ("", "/batch"):
            response = await server.post(model, {"topic": "intnet"}, path, state=STATE, states=STATES)
            [problem] = response.json()["detail"]
            assert (response.status_code, problem["loc"]) == (422, ["body", "questions", "topic"])
            assert known in problem["msg"]
    monkeypatch.setattr(answers, "MAX_ECHOED_CHARACTERS", 500)
    statuses = [
        (await server.post("new", {"q": "intent"}, "/batch", states=s)).status_code for s in (STATES[:2], STATES)
    ]
    assert statuses == [200, 400]


async def test_the_list_has_what_the_key_may_ask_and_can_be_asked_as_it_is(server):
    async def listed(query="", key="all"):
        response = await server.client.get(f"/v1/questions{query}", headers={"authorization": f"Bearer {key}"})
        return response.json()["questions"] if response.is_success else response.status_code

    intent, gated, _, level = await listed("?model=new")
    assert {name: intent[name] for name in NEW} == NEW and intent["earlier"][0]["criteria"] == OLD["criteria"]
    assert (intent["threshold"], intent["has_gate"], gated["has_gate"]) == (NEW_FIT.threshold.model_dump(), False, True)
    assert (level["threshold"], level["scores"]) == (None, SCORES.model_dump())
    for each in (intent, *intent["earlier"], gated, level):
        assert (await server.ask("new", {name: each[name] for name in NEW}))["x_fit_id"] == each["fit_id"]
    assert {each["model"] for each in await listed()} == {"old", "new", *ROUTES}
    assert (await listed("?model=back"))[0]["fit_id"] == OLD_FIT.id
    assert [(each["model"], each["name"]) for each in await listed(key="few")] == [("old", "intent")]
    assert (await listed("?model=new", "few"), await listed(key="wrong")) == (403, 401)
    server.backends["new"].error = UnavailableError("It is down.")
    assert (await listed("?model=new"), len(await listed("?model=canary"))) == (503, 1)


async def test_a_referral_says_why_in_every_dialect_and_is_counted(server):
    found = [await server.ask("new", *asked) for asked in (("gated", STATE), ("gated", OTHER), ("doubt", STATE))]
    assert [(a["x_act"], a.get("x_refer")) for a in found] == [(True, None), (False, "unfamiliar"), (False, "unsure")]
    bare = {"model": "new", "kind": "noul", "state": OTHER, "question": GATED["instructions"]}
    listed = {"model": "new", "input": OTHER, "questions": [{"type": "predicate", "instructions": bare["question"]}]}
    decided = (await server.client.post("/v1/decide", json=bare)).json()
    for answer in (decided, *(await server.client.post("/v1/decisions", json=listed)).json()["answers"]):
        assert (answer["x_refer"], answer["x_fit_id"]) == ("unfamiliar", found[0]["x_fit_id"])
    referrals = {key[1:]: count for key, count in server.counts.items() if key[0] == "sayso_fit_referrals_total"}
    assert referrals == {("learned:gated", "unfamiliar"): 3, ("learned:doubt", "unsure"): 1}
    assert (await logged(lines.DecisionLine, 5))[1].answers["intent"].refer == "unfamiliar"


async def test_a_cascade_sends_a_referred_name_on_in_its_wording(server, llama, oracle_for):
    assert (await server.ask("steps", "gated"))["x_model"] == "new"
    for name, question in (("gated", GATED), ("doubt", DOUBT)):
        answer = (await server.post("steps", {"q": name}, state=OTHER)).json()["answers"]["q"]
        assert answer["x_model"] == "plain" and "x_fit" not in answer
        assert_agrees(answer, oracle_for(llama).probabilities(OTHER, question), FLOAT32)
    assert (await server.ask("late", "intent"))["x_fit_id"] == NEW_FIT.id
    assert [line.answers["q"].saved for line in (await logged(lines.DecisionLine, 4))[1:3]] == ["gated", "doubt"]


async def test_a_referred_answer_stands_if_the_cascades_last_model_lacks_its_wording(server):
    answer = (await server.post("onto", {"intent": DOUBT}, state=STATE)).json()["answers"]["intent"]
    assert (answer["x_model"], answer["x_act"], answer["x_refer"]) == ("new", False, "unsure")


async def test_a_split_asks_the_model_that_knows_the_question_even_at_a_weight_of_0(server):
    async def models(route, question):
        results = (await server.post(route, {"intent": question}, "/batch", states=STATES)).json()["results"]
        alone = [(await server.post(route, {"intent": question}, state=state)).json() for state in STATES[:4]]
        assert [each["model"] for each in alone] == [each["model"] for each in results[:4]]
        return {each["model"] for each in results}

    assert await models("canary", OLD) == await models("canary", "intent") == {"old", "new"}
    assert await models("canary", NEW) == await models("canary", "gated") == await models("back", NEW) == {"new"}
    assert await models("back", OLD) == await models("back", "intent") == {"old"}
    server.backends["new"].error = UnavailableError("It is down.")
    statuses = [(await server.post(route, {"intent": NEW}, state=STATE)).status_code for route in ("back", "canary")]
    assert statuses == [400, 503]


async def test_a_shadow_answers_a_name_in_its_own_wording_or_else_in_the_live_one(server):
    for state in STATES:
        await server.post("trial", {"a": "intent", "b": "doubt"}, state=state)
    await server.ask("trial", NEW)
    live, shadows = await logged(lines.DecisionLine, len(STATES) + 1), await logged(lines.ShadowLine, len(STATES))
    assert {(line.answers["a"].fit_id, line.answers["b"].fit) for line in shadows} == {(OLD_FIT.id, None)}

    def likeliest(found):
        odds = {line.request_id: line.answers["a"].probabilities for line in found if "a" in line.answers}
        return {(request, max(p, key=p.get)) for request, p in odds.items()}

    agreed = server.counts["sayso_shadow_answers_total", "trial", "learned:intent", "true"]
    assert agreed == len(likeliest(live) & likeliest(shadows))


def test_a_start_says_once_how_a_fit_gets_a_gate(caplog, checkpoint):
    gated = learned(GATED, name="gated", gate=Gate.around(numpy.eye(1, 256), cut=0))
    text = fits_text(checkpoint, learned(OLD, name="from before gates"), gated, fit_for("level", LEVEL))
    source.open_fits(source.pin(text))
    [message] = caplog.messages
    assert "rows: learned:from before gates. Run sayso learn" in message
