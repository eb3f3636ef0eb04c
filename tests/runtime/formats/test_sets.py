"""A set against its nouls asked one by one, and against the formula of its fit."""

import math

import numpy
import pytest

from sayso import Decider, InvalidRequestError, Set, TooLongError, UnsupportedRequestError
from tests import samples
from tests.fitting.parts import file_for, fit_for
from tests.saved_questions import FEATURES

STATE = samples.words(60, 0)
TAGS = {"type": "set", "instructions": "What is wrong?", "criteria": {"late": "Not on time", "wet": None, "2": [1]}}
TURNED = TAGS | {"criteria": {name: TAGS["criteria"][name] for name in ("wet", "2", "late")}}
# Stored fits of sets are right only for this wording.
NOULS = {
    f"tags.{name}": samples.noul({"question": "What is wrong?", "option": option, "goal": "Does this option apply?"})
    for name, option in {"late": "late: Not on time", "wet": "wet", "2": ["2", [1]]}.items()
}


def wide(count, instructions=None):
    return Set(instructions=instructions, criteria=dict.fromkeys(map(str, range(count))))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.fixture(scope="module")
def decider(llama):
    with Decider(llama, engine="transformers", rotations=2) as decider:
        yield decider


def test_each_option_has_its_nouls_probability_and_the_state_is_computed_once(decider, llama, oracle_for):
    decision = decider.decide(STATE, {"tags": TAGS})
    answer, prompts = decision.answers["tags"], [oracle_for(llama).prompt(STATE, noul)[0] for noul in NOULS.values()]
    expected = [oracle_for(llama).probabilities(STATE, noul)[1] for noul in NOULS.values()]
    assert list(answer.probabilities.values()) == pytest.approx(expected, abs=1e-4)
    assert answer.set == [name for name, p in zip(TAGS["criteria"], expected, strict=True) if p > 0.5]
    assert decision.usage.computed_tokens == decision.usage.input_tokens < sum(map(len, prompts)) - 2 * 60


def test_sets_and_other_questions_keep_their_places(decider):
    questions = {"a": samples.choice(3), "tags": TAGS, "b": samples.score(), "c": wide(1), "d": samples.noul()}
    for name, answer in decider.decide(STATE, questions).answers.items():
        alone = decider.decide(STATE, {name: questions[name]}).answers[name]
        assert answer == alone


@pytest.mark.parametrize("family", ["nli-bert", "clef", "jev"])
def test_a_model_that_answers_nouls_answers_a_set(release_of, family):
    with Decider(release_of(family), engine="transformers", repeat_cache_mib=0) as decider:
        expected = [answer.noul for answer in decider.decide(STATE, NOULS).answers.values()]
        [decision] = decider.decide_many([STATE], {"tags": TAGS})
    assert list(decision.answers["tags"].probabilities.values()) == pytest.approx(expected, abs=1e-5)


def test_a_model_that_answers_no_noul_says_that_a_set_must_be_learned(minilm):
    with Decider(minilm) as decider, pytest.raises(UnsupportedRequestError, match=r"'tags' .* sayso learn") as error:
        decider.decide(STATE, {"tags": TAGS})
    assert error.value.lacks_fit


def test_a_fit_scales_each_option_alone_in_any_order(llama, open_checkpoint, oracle_for):
    oracle, biases, other = oracle_for(llama), [1.0, -2.0, 0.5], TAGS | {"instructions": "What else?"}
    calibrated, learned = fit_for("tags", TAGS, option_biases=biases), fit_for("other", other, FEATURES)
    every_noul = calibrated.model_validate({"type": "noul", "temperature": 9, "rows": 20})
    log_odds = [math.log(yes / no) for no, yes in (oracle.probabilities(STATE, noul) for noul in NOULS.values())]
    expected = {
        "question:tags": [sigmoid(x / 2 + bias) for x, bias in zip(log_odds, biases, strict=True)],
        "learned:other": [sigmoid(x / 2) for x in learned.head.matrix() @ numpy.array(oracle.features(STATE))],
    }
    questions = {"a": "tags", "b": TURNED, "c": "other", "d": TURNED | {"instructions": "What else?"}}
    fits = file_for(open_checkpoint(llama), calibrated, learned, every_noul)
    with Decider(llama, engine="transformers", calibration=fits) as decider:
        answers = decider.decide(STATE, questions).answers.values()
    assert [answer.x_fit for answer in answers] == ["question:tags"] * 2 + ["learned:other"] * 2
    for answer in answers:
        own = dict(zip(TAGS["criteria"], expected[answer.x_fit], strict=True))
        assert answer.probabilities == pytest.approx(own, abs=1e-3)


@pytest.mark.parametrize(
    ("questions", "error", "message"),
    [
        ({"q": wide(256)}, InvalidRequestError, "1 to 255 options per set; this one has 256"),
        ({str(at): wide(255) for at in range(17)}, UnsupportedRequestError, "counts as one. This one has 4335"),
        ({"q": wide(255, "word " * 4000)}, TooLongError, "read for each of its options"),
    ],
    ids=["options", "nouls", "characters"],
)
def test_too_large_a_set_is_refused(decider, questions, error, message):
    with pytest.raises(error, match=message):
        decider.decide(STATE, questions)
