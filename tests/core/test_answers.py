import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from sayso.core.answers import answer, confidence
from sayso.core.decision import Question
from sayso.runtime.calibration.scale import calibrate

logprobs = st.lists(st.floats(-9998, 0), min_size=1, max_size=10)


def question(kind, count):
    return Question("q", kind, None, {str(i): f"level {i}" for i in range(count)})


@pytest.mark.parametrize(("p", "expected"), [([0.6, 0.3, 0.1], 0.4), ([0.5, 0.5], 0), ([1.0], 1)])
def test_choice_confidence_follows_the_formula(p, expected):
    assert confidence("choice", p) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("p", "expected"),
    [([0.1, 0.1, 0.8], 0.55), ([0.5, 0, 0.5], 0), ([0, 0.5, 0.5], 0.25), ([0.2, 0.4, 0.4], 0.1), ([1.0], 1)],
)
def test_score_confidence_follows_the_formula(p, expected):
    assert confidence("score", p) == pytest.approx(expected)


def test_a_tie_goes_to_the_first_option():
    assert answer(question("choice", 3), [0.2, 0.4, 0.4]).choice == "1"


@given(logprobs, st.floats(0.001, 100))
def test_calibration_is_a_softmax_at_the_temperature(values, temperature):
    assert calibrate(values, temperature) == pytest.approx(softmax([v / temperature for v in values]), abs=1e-8)


@given(logprobs)
def test_a_score_is_the_mean_level_and_stays_in_range(values):
    p = calibrate(values, 0.3)
    result = answer(question("score", len(p)), p)
    assert math.isclose(result.score, sum(i * v for i, v in enumerate(p)), abs_tol=1e-12)
    assert 0 <= result.score <= len(p) - 1
    assert 0 <= result.confidence <= 1
