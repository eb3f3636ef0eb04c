"""The head against scikit-learn's logistic regression, and against the process that made the labels."""

import numpy
import pytest
from scipy.special import softmax

from sayso.fitting import heads, scores
from sayso.fitting.rows import Rows
from tests.fitting.parts import fit_for, wide


def made(rows, options, seed=0):
    """Correlated features far from 0, and labels that are drawn from a linear model of them."""
    draw = numpy.random.default_rng(seed)
    hidden = draw.normal(size=(rows, 12))
    labels = (hidden @ draw.normal(size=(12, options)) + draw.gumbel(size=(rows, options))).argmax(axis=1)
    features = hidden @ draw.normal(size=(12, 30)) * draw.uniform(0.1, 5, 30) + draw.normal(0, 0.1, (rows, 30)) + 100
    return features.astype(numpy.float32), labels


def learn_with_settings(features, labels, options):
    return heads.fit(fit_for("q", wide(options)), Rows.of(features, dict(enumerate(labels)), [""] * len(labels)))


def learn(features, labels, options):
    return learn_with_settings(features, labels, options)[0]


def logits(learned, features):
    return features @ learned.head.matrix().T + learned.head.intercepts


@pytest.mark.parametrize("noise", [0, 30])
def test_the_head_is_scikit_learns_at_the_chosen_penalty_and_whitening(sklearn, noise):
    features, labels = made(1500, 6)
    features += noise * features.std(0) * numpy.random.default_rng(1).normal(size=(1500, 1)).astype(numpy.float32)
    learned, settings = learn_with_settings(features, labels, 6)
    standard = (features - features.mean(0)) / features.std(0)
    variances, axes = numpy.linalg.eigh(numpy.cov(standard.T, bias=True))
    inputs = standard @ axes / (variances + 1e-4) ** (settings["whitening"] / 2)
    inputs /= numpy.mean((variances + 1e-4) ** (1 - settings["whitening"])) ** 0.5
    expected = sklearn.linear_model.LogisticRegression(C=1 / settings["penalty"], tol=1e-8, max_iter=5000)
    expected = expected.fit(inputs, labels).predict_proba(inputs)
    assert abs(softmax(logits(learned, features), axis=1) - expected).mean() < 0.005


@pytest.mark.parametrize(("rows", "options"), [(2000, 2), (2000, 20), (60_000, 3), (3000, 300)])
def test_new_rows_are_as_often_right_as_the_head_says(rows, options):
    features, labels = made(rows + 10_000, options)
    learned = learn(features[:rows], labels[:rows], options)
    p = softmax(logits(learned, features[rows:]) / learned.temperature, axis=1)
    right = p.argmax(axis=1) == labels[rows:]
    assert scores.calibration_error(p.max(axis=1), right) < 0.03


def test_labels_that_have_nothing_to_do_with_the_features_give_no_confidence():
    draw = numpy.random.default_rng(0)
    features, labels = draw.normal(size=(400, 300)).astype(numpy.float32), draw.integers(4, size=400)
    learned = learn(features[:200], labels[:200], 4)
    assert softmax(logits(learned, features[200:]) / learned.temperature, axis=1).max(axis=1).mean() < 0.35


def test_features_that_never_vary_give_each_option_its_share_and_one_without_rows_little():
    learned = learn(numpy.full((200, 8), 3.7, numpy.float32), numpy.repeat([0, 1], [150, 50]), 3)
    [p] = softmax(logits(learned, numpy.full((1, 8), 3.7, numpy.float32)) / learned.temperature, axis=1)
    assert p == pytest.approx([0.75, 0.25, 0], abs=0.02) and p[2] > 0


def test_with_two_rows_for_each_option_faint_noise_does_not_drown_the_features_that_matter():
    draw = numpy.random.default_rng(0)
    labels, centres = numpy.arange(1000) % 20, draw.normal(size=(20, 10))
    clear, faint = centres[labels] + draw.normal(0, 0.3, (1000, 10)), draw.normal(0, 0.02, (1000, 300))
    features = numpy.hstack([clear, faint], dtype=numpy.float32)
    learned = learn(features[:40], labels[:40], 20)
    assert (logits(learned, features[40:]).argmax(axis=1) == labels[40:]).mean() > 0.95
