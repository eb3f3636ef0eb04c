"""Fits and repeats on models with a head of their own, and most of all on Clef, whose questions affect each other."""

import json
from pathlib import Path

import pytest

from sayso import Decider, UnsupportedRequestError
from tests import samples
from tests.fitting.parts import QUESTIONS, file_for, fit_for
from tests.oracle import vector
from tests.tickets import invoke

STATE = "Ticket 7: the parcel is late."


def test_a_repeat_is_only_the_same_questions_under_the_same_names(release_of):
    question, other = samples.choice(4), samples.noul()
    with Decider(release_of("clef"), engine="transformers") as decider:
        requests = [{"q": question}, {"q": question, "other": other}, {"renamed": question}, {"q": question}]
        decisions = [decider.decide(STATE, questions) for questions in requests]
    answers = [tuple(vector(next(iter(decision.answers.values())))) for decision in decisions]
    assert len(set(answers)) == 3 and answers[0] == answers[3]
    assert [decision.usage.computed_tokens == 0 for decision in decisions] == [False, False, False, True]


def test_a_questions_fit_holds_only_in_the_request_that_it_was_fitted_in(folder, release_of):
    model = release_of("clef")
    invoke("suite build tickets.csv --question questions.json --rows 50 -o few")
    invoke(f"eval few --model {model} --engine transformers")
    invoke("calibrate run --per question")
    with Decider(model, engine="transformers", calibration="calibration.json") as decider:
        assert [answer.x_fit for answer in decider.decide(STATE, QUESTIONS).answers.values()] == [
            f"question:{name}" for name in QUESTIONS
        ]
        for changed in (
            {"team": QUESTIONS["team"]},
            QUESTIONS | {"more": samples.noul()},
            dict(reversed(QUESTIONS.items())),
        ):
            with pytest.raises(UnsupportedRequestError, match="was fitted in another request"):
                decider.decide(STATE, changed)
        assert decider.decide(STATE, {"renamed": QUESTIONS["team"]}).answers["renamed"].x_fit is None
    Path("request.json").write_text(json.dumps({"questions": QUESTIONS}))
    assert "team: its fit is question:team." in invoke("ask request.json --diff calibration.json")
    # A run with those fits can be fitted again.
    invoke(f"eval few --model {model} --engine transformers --calibration calibration.json -o again")
    invoke("calibrate again --per question -o again.json")
    first, second = (json.loads(Path(name).read_text())["fits"] for name in ("calibration.json", "again.json"))
    assert [fit["question_sha256"] for fit in first] == [fit["question_sha256"] for fit in second]


def test_a_learned_question_neither_sees_the_others_nor_is_seen_by_them(release_of, open_checkpoint):
    model, asked = release_of("clef"), {"q": samples.choice(4)}
    file = file_for(open_checkpoint(model), fit_for("team", QUESTIONS["team"], features=256))
    with Decider(model, engine="transformers", calibration=file, repeat_cache_mib=0) as decider:
        together = decider.decide(STATE, {"team": QUESTIONS["team"]} | asked).answers
        apart = decider.decide(STATE, {"team": QUESTIONS["team"]}).answers | decider.decide(STATE, asked).answers
    assert together["team"].x_fit == "learned:team"
    for name, answer in together.items():
        assert vector(answer) == pytest.approx(vector(apart[name]), abs=1e-4)


@pytest.mark.parametrize("name", ["nli-bert", "kev-attention", "decider"])
def test_a_fit_follows_options_and_keys_that_are_sent_in_another_order(release_of, open_checkpoint, name):
    fitted = {"team": QUESTIONS["team"], "size": samples.score([{"a": 1, "b": 2}, "big", "huge"])}
    sent = {
        "team": fitted["team"] | {"criteria": dict(reversed(fitted["team"]["criteria"].items()))},
        "size": samples.score([{"b": 2, "a": 1}, "big", "huge"]),
    }
    fits = fit_for("team", fitted["team"], option_biases=[1, 0, -1, 2]), fit_for("size", fitted["size"])
    file = file_for(open_checkpoint(release_of(name)), *fits)
    with Decider(release_of(name), engine="transformers", calibration=file) as decider:
        expected, found = (decider.decide(STATE, questions).answers for questions in (fitted, sent))
    for question in fitted:
        assert found[question].probabilities == pytest.approx(expected[question].probabilities)


def test_a_question_can_be_learned_on_laya(folder, release_of):
    reported = json.loads(invoke(f"learn suite --model {release_of('laya-small')} --sample 10 --json"))
    assert min(question["test"]["accuracy"] for question in reported) > 0.9
