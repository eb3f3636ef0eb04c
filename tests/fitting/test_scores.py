"""The measures against scikit-learn's and SciPy's, and the fits against what made the data."""

import numpy
import pytest
from scipy import special, stats

from sayso.data.identity import Identity
from sayso.data.run import AnswerRecord, Header, RowRecord, Run
from sayso.fitting import comparison, scores, temperatures
from sayso.fitting.rows import Rows
from sayso.runtime.calibration.file import Fit
from tests.commands import ROOT


def synthetic(count, width, temperature=1.0, bias=0.0, seed=0):
    """Labels, and probabilities that the given temperature and bias would make true."""
    draw = numpy.random.default_rng(seed)
    logits = draw.normal(0, 1.5, (count, width))
    labels = (logits + draw.gumbel(size=logits.shape)).argmax(axis=1)
    logits[:, -1] -= bias
    return labels, special.softmax(logits * temperature, axis=1)


def answers(labels, p):
    kind, options = ("noul", ["false", "true"]) if p.shape[1] == 2 else ("choice", list(map(str, range(p.shape[1]))))
    common = {"question": "q", "question_sha256": "", "type": kind}
    return [
        AnswerRecord(**common, label=options[label], probabilities=dict(zip(options, row, strict=True)))
        for label, row in zip(labels, p, strict=True)
    ]


@pytest.mark.parametrize("width", [2, 7])
def test_the_measures_are_scikit_learns_and_scipys(sklearn, width):
    labels, p = synthetic(500, width, 2)
    p[0], labels[0] = numpy.eye(width)[0], 1
    found, metrics = scores.score(answers(labels, p)), sklearn.metrics
    right, top = p.argmax(axis=1) == labels, p.max(axis=1)
    assert found.accuracy == pytest.approx(metrics.accuracy_score(labels, p.argmax(axis=1)))
    assert found.accuracy_interval == pytest.approx(stats.binomtest(right.sum(), 500).proportion_ci(method="wilson"))
    assert found.log_loss == pytest.approx(metrics.log_loss(labels, p))
    assert found.brier_score == pytest.approx(metrics.brier_score_loss(labels, p))

    accuracies, tops = sklearn.calibration.calibration_curve(right, top, n_bins=10)
    counts = numpy.histogram(top, 10, (0, 1))[0]
    assert found.calibration_error == pytest.approx(numpy.average(abs(accuracies - tops), weights=counts[counts > 0]))
    bins = scores.reliability(scores.Graded.of(answers(labels, p)))
    assert [b.accuracy for b in bins] == pytest.approx(accuracies)

    precisions, _, thresholds = metrics.precision_recall_curve(right, top)
    covered, accuracies = scores.coverage_curve(scores.Graded.of(answers(labels, p)))
    assert accuracies == pytest.approx(precisions[-2::-1])
    assert list(covered) == [(top >= threshold).sum() for threshold in thresholds[::-1]]

    expected = metrics.precision_recall_fscore_support(labels, p.argmax(axis=1))
    by_option = numpy.array([(o.precision, o.recall, o.rows) for o in scores.by_option(answers(labels, p))])
    assert pytest.approx(numpy.array(expected)[[0, 1, 3]]) == by_option.T

    matrix = metrics.confusion_matrix(labels, p.argmax(axis=1))
    assert sorted(each["rows"] for each in scores.commonest_confusions(answers(labels, p), width**2)) == sorted(
        count for (label, given), count in numpy.ndenumerate(matrix) if count and label != given
    )


def test_a_failed_row_counts_as_wrong():
    given = answers([0, 0, 0], numpy.array([[0.9, 0.1]] * 3))
    found = scores.score([*given, given[0].model_copy(update={"probabilities": None})])
    assert (found.rows, found.failed, found.accuracy) == (4, 1, 0.75)


def test_a_row_without_a_label_does_not_count_beside_labelled_ones():
    [given] = answers([0], numpy.array([[0.9, 0.1]]))
    found = scores.score([given, given.model_copy(update={"label": None})])
    assert (found.rows, found.accuracy) == (1, 1)


def test_a_paired_interval_is_scipys():
    def run(labels, p):
        target = Identity(model="m", provenance=None, tokenizer_revision=None, server=None)
        outcomes = [RowRecord(index=at, part="test", answers=[a]) for at, a in enumerate(answers(labels, p))]
        return Run(ROOT, Header(suite_sha256="", rows=len(p), target=target), outcomes)

    (labels, p), (_, q) = synthetic(300, 4), synthetic(300, 4, 3)
    found = comparison.compare(run(labels, p), run(labels, q), "all", 0.9)
    losses = [-numpy.log(side[range(300), labels]) for side in (q, p)]
    assert found.measures["log_loss"].interval == pytest.approx(stats.ttest_rel(*losses).confidence_interval())
    assert (found.agreement, found.flips) == (1, ((p.max(axis=1) >= 0.9) != (q.max(axis=1) >= 0.9)).sum())
    assert [reason.split(" went")[0] for reason in found.regressions()] == ["log loss", "brier score"]


def fit(labels, p, biased):
    named = {"question": "q", "question_sha256": "q"} if biased == "each" else {}
    blank = Fit(type="noul" if biased == "yes" else "choice", temperature=1, rows=0, **named)
    found, _ = temperatures.fit(blank, Rows.of(numpy.log(p), dict(enumerate(labels)), [""] * len(p)))
    return found.temperature, found.biases


@pytest.mark.parametrize(("width", "temperature", "bias"), [(10, 3, 0), (10, 0.4, 0), (2, 2.5, -1.2), (2, 0.5, 0.7)])
def test_fitting_recovers_a_known_temperature_and_bias(width, temperature, bias):
    found = fit(*synthetic(10_000, width, temperature, bias), "yes" if width == 2 else "none")
    assert found == (pytest.approx(temperature, rel=0.05), pytest.approx([0, bias] * (width == 2), abs=0.08))


def test_fitting_one_question_recovers_a_liking_for_one_option():
    temperature, biases = fit(*synthetic(10_000, 4, 2, -1.5), "each")
    assert temperature == pytest.approx(2, rel=0.05)
    assert numpy.subtract(biases, biases[0]) == pytest.approx([0, 0, 0, -1.5], abs=0.12)


def test_rows_that_are_all_right_do_not_make_every_answer_certain():
    temperature, _ = fit([0] * 30, numpy.array([[0.6, 0.3, 0.1]] * 30), "none")
    assert 0.9 < special.softmax(numpy.log([0.6, 0.3, 0.1]) / temperature)[0] < 0.99
