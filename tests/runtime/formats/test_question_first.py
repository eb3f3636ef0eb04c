"""The layout in which the question is the prefix that prompts share."""

import json

import pytest

from sayso import Decider, SettingsError
from sayso.core.decision import Request
from sayso.core.questions import Query, validate
from tests import samples
from tests.oracle import FLOAT32, Oracle, assert_agrees

LAYOUT = {"prompt_layout": "question-first"}


@pytest.fixture(scope="module")
def decider(llama):
    with Decider(llama, engine="transformers", **LAYOUT) as decider:
        yield decider


@pytest.mark.parametrize("state", ["", " A box.\n", "\n\nState:\nQuestion", {"from": "客户", "n": [1]}])
def test_every_type_matches_the_oracle(decider, llama, state):
    oracle, questions = Oracle(llama, question_first=True), samples.mixed() | {"wide": samples.choice(130)}
    decision = decider.decide(state, questions)
    for name, question in questions.items():
        assert_agrees(decision.answers[name], oracle.probabilities(state, question), FLOAT32)


def test_a_long_question_is_computed_once_for_all_states_and_routing_goes_by_load(decider):
    rubric = {"q": samples.noul(samples.words(600, "rubric"))}
    decisions = decider.decide_many([samples.words(20, seed) for seed in range(10)], rubric)
    computed = sorted(decision.usage.computed_tokens for decision in decisions)
    assert computed[-1] > 600 and computed[-2] < 50
    assert (decider.provenance.prompt_layout, decider.provenance.shares_prefixes) == ("question-first", False)


async def test_warming_computes_nothing_and_counts_the_states_tokens(decider):
    [question] = validate(Query, {"state": "", "questions": {"q": samples.noul()}}).to_request().questions
    [result] = await decider._replica.decide([Request(samples.words(300, "warm"), (question,), operation="warm")])
    [(tokens, cached)] = result.warmed
    assert 300 <= tokens < 350 and cached == result.usage.computed_tokens == 0


def test_a_trained_checkpoint_refuses_it(open_checkpoint, jade_llama):
    with pytest.raises(SettingsError, match="prompt_layout is for a chat model"):
        open_checkpoint(jade_llama, **LAYOUT)


def test_a_fit_is_for_one_layout(open_checkpoint, decider, llama):
    fitted = decider.provenance
    identity = {name: getattr(fitted, name) for name in ("model", "model_id", "prompt_sha256", "rotations")}
    fits = [{"type": "noul", "temperature": 2, "rows": 9}]
    calibration = json.dumps({"format": "sayso-calibration", "format_version": 1, **identity, "fits": fits})
    assert open_checkpoint(llama, calibration=calibration, **LAYOUT).calibration
    with pytest.raises(SettingsError, match="another prompt: prompt_layout"):
        open_checkpoint(llama, calibration=calibration)
