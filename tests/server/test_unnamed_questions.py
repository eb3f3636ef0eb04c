"""Fits that were made from feedback on questions without names, and so have the names that a dialect made up."""

import pytest

from sayso.operation import metrics
from sayso.runtime.replica.quality import FEWEST_ANSWERS
from tests.fitting.parts import file_for, fit_for


def choice(instructions, *options):
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}


TEAM, TONE = choice("Which team?", "sales", "returns"), choice("Which tone?", "calm", "angry")


@pytest.fixture
async def serve_fits(backend, checkpoint):
    return lambda *fits: backend.replica._use_fits(file_for(checkpoint, *fits))


async def decide(client, kind, question, options=None):
    response = await client.post("/v1/decide", json={"kind": kind, "question": question, "options": options})
    assert response.status_code == 200, response.text
    return response.json().get("x_fit")


@pytest.mark.parametrize("name", ["noul", "choice", "score"])
async def test_decide_finds_a_fit_by_its_wording_and_answers_every_other_question(client, serve_fits, name):
    await serve_fits(fit_for(name, TEAM))
    assert await decide(client, "choice", "Which team?", ["sales", "returns"]) == f"question:{name}"
    assert await decide(client, "choice", "Which tone?", ["calm", "angry"]) is None
    assert await decide(client, "noul", "Wet?") is await decide(client, "score", "How wet?") is None


async def test_a_question_is_not_refused_for_its_position_in_openais_list(client, serve_fits):
    await serve_fits(fit_for("questions[0]", {"type": "noul", "instructions": "Late?"}))
    questions = [{"type": "predicate", "instructions": text} for text in ("Wet?", "Late?")]
    response = await client.post("/v1/decisions", json={"input": "A box.", "questions": questions})
    assert [answer.get("x_fit") for answer in response.json()["answers"]] == [None, "question:questions[0]"]


async def test_only_a_name_that_a_caller_chose_is_refused_with_another_wording(ask, serve_fits):
    await serve_fits(fit_for("choice", TEAM), fit_for("team", TEAM))
    # A suite that was built from the log asks through System One, under the logged names.
    assert (await ask({"choice": TONE})).status_code == 200
    assert (await ask({"choice": {"type": "noul"}})).status_code == 200
    assert (await ask({"team": TONE})).status_code == 400


@pytest.mark.parametrize("has_drifted", [False, True])
async def test_fits_with_one_name_each_drift_from_their_own_mix(ask, backend, serve_fits, monkeypatch, has_drifted):
    # A replica whose metrics are discarded counts nothing.
    monkeypatch.setattr(backend.replica, "_record", lambda *_: None)
    answers = (await ask({"team": TEAM, "tone": TONE})).json()["answers"]
    team, tone = ({answers[name]["choice"]: 100} for name in ("team", "tone"))
    await serve_fits(fit_for("choice", TEAM, mix=tone if has_drifted else team), fit_for("choice", TONE, mix=tone))
    await ask({f"{name} {at}": each for name, each in (("team", TEAM), ("tone", TONE)) for at in range(FEWEST_ANSWERS)})
    recorded = []
    monkeypatch.setattr(backend.replica._quality, "_record", lambda *measurement: recorded.append(measurement))
    backend.replica._quality.report()
    [(metric, drift, name)] = recorded
    assert (metric, name) == (metrics.FIT_DRIFT, "question:choice")
    assert drift > 0.9 if has_drifted else drift == 0
