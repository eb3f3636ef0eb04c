"""The threshold's promise, on answers whose true error is known."""

import re

import numpy
import pytest

from sayso.errors import SettingsError
from sayso.fitting.thresholds import Promise

PROMISE = Promise(0.05, 0.1)


def answers(rows, least, seed):
    """The top probability is uniform from `least` to 1, and true. So from a threshold t, the error is (1 - t) / 2."""
    draw = numpy.random.default_rng(seed)
    top = draw.uniform(least, 1, rows)
    return top, (draw.random(rows) < top).astype(float)


def thresholds(rows, least):
    chosen = (PROMISE.choose(*answers(rows, least, seed)).threshold for seed in range(300))
    return numpy.array([threshold.top if threshold else 1 for threshold in chosen])


@pytest.mark.parametrize(("rows", "least"), [(100, 0.88), (300, 0.8), (3000, 0.7), (20_000, 0.1)])
def test_the_promise_fails_no_more_often_than_its_risk(rows, least):
    assert (thresholds(rows, least) < 0.9).mean() <= PROMISE.risk


@pytest.mark.parametrize(("rows", "least"), [(3000, 0.7), (20_000, 0.1)], ids=["strong", "weak"])
def test_most_of_what_is_safe_is_accepted_even_if_that_is_under_a_fifth_of_the_rows(rows, least):
    assert numpy.median(thresholds(rows, least)) < 0.935


def test_45_rows_that_are_all_right_are_enough_and_44_are_not():
    assert 0.95**45 < 0.1 < 0.95**44
    assert PROMISE.choose(numpy.linspace(0.5, 1, 45), numpy.ones(45)).share == 1
    assert "needs 45 held-out rows" in PROMISE.choose(numpy.linspace(0.5, 1, 44), numpy.ones(44)).reason


def test_the_rows_that_it_says_are_needed_are_enough_at_the_same_accuracy():
    def choose(rows):
        return PROMISE.choose(numpy.linspace(1, 0.5, rows), (numpy.arange(rows) % 30 != 3).astype(float))

    needed = int(re.search(r"needs about ([\d,]+)", choose(100).reason)[1].replace(",", ""))
    assert needed < 10_000 and choose(needed).threshold


def test_rows_that_tie_are_accepted_or_referred_together():
    right = numpy.repeat([1.0, 0.0], 500)
    assert "wrong too often" in PROMISE.choose(numpy.full(1000, 0.9), right).reason


@pytest.mark.parametrize("values", [(0, 0.1), (5, 0.1), (0.05, 1), (float("nan"), 0.1)])
def test_a_share_outside_0_to_1_is_refused(values):
    with pytest.raises(SettingsError, match="between 0 and 1"):
        Promise(*values)
