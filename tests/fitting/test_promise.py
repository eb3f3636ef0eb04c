"""The promise of the whole procedure, for learning and calibrating, on rows from a process whose truth is known."""

import dataclasses

import numpy
import pandas
import pytest
from scipy.special import log_softmax
from scipy.stats import binom

import sayso
from sayso.core import documents
from sayso.data.identity import Identity
from sayso.data.run import AnswerRecord, Header, RowRecord, Run
from sayso.fitting import heads, method, temperatures
from sayso.fitting.from_suite import Learnable
from sayso.fitting.rows import Rows, TrainingSet
from sayso.fitting.summary import Summary
from sayso.fitting.thresholds import Promise, is_in_share
from tests.fitting.parts import fit_for

PROMISE = Promise(0.05, 0.1)
OPTIONS = ["a", "b", "c"]
ESTIMATORS = {"learn": heads.fit, "calibrate": temperatures.fit}
RESAMPLES = 30


def drawn(rows, seed, noise=1.0):
    """Returns inputs that serve as features or as logits, and labels. With a noise of 1, about 87% can be right."""
    draw = numpy.random.default_rng(seed)
    labels = draw.integers(3, size=rows)
    return (2 * numpy.eye(3)[labels] + noise * draw.normal(size=(rows, 3)) + 3).astype(numpy.float32), labels


def as_rows(inputs, labels, seed=0):
    return Rows.of(inputs, dict(enumerate(labels)), [documents.digest([seed, at]) for at in range(len(labels))])


def training_set(tool, fit, test, seed=0, *, has_own_split=False):
    rows = as_rows(*map(numpy.concatenate, zip(fit, test, strict=True)), seed)
    is_fit = rows.positions < len(fit[1])
    parts = rows.take(is_fit), rows.take(~is_fit)
    blank = fit_for("q", {"type": "choice", "criteria": dict.fromkeys(OPTIONS)}, temperature=1)
    return TrainingSet(blank, OPTIONS, ESTIMATORS[tool], *parts, has_own_split)


@pytest.mark.parametrize("tool", ESTIMATORS)
@pytest.mark.parametrize("has_own_split", [False, True], ids=["drawn alike", "easier fit rows"])
def test_the_promise_is_broken_no_more_often_than_its_risk_allows(tool, has_own_split):
    future, found = as_rows(*drawn(20_000, 10**6)), []
    for seed in range(RESAMPLES):
        parts = drawn(900, [seed, 0], 0.6 if has_own_split else 1), drawn(1500 if has_own_split else 200, [seed, 1])
        fit = method.fit(training_set(tool, *parts, seed, has_own_split=has_own_split), PROMISE).fit
        found.append(future.score(fit))
    broken = sum((each.wrong_when_acting or 0) > PROMISE.max_error for each in found)
    assert broken <= binom.ppf(0.95, RESAMPLES, PROMISE.risk)
    assert numpy.mean([each.acts_on or 0 for each in found]) > 0.35


@pytest.mark.parametrize("tool", ESTIMATORS)
@pytest.mark.parametrize("has_own_split", [False, True])
def test_the_scored_rows_choose_nothing_so_the_printed_error_can_exceed_the_promise(tool, has_own_split):
    rows = training_set(tool, drawn(900, 0, 0.7), drawn(400, 1, 0.7), has_own_split=has_own_split)
    first = method.fit(rows, PROMISE)
    roles = [set(each.states) for each in (first.roles.learned, first.roles.choosing, first.roles.scored)]
    assert sum(map(len, roles)) == len(set.union(*roles)) == 1300
    assert {s for s in rows.test.states if not is_in_share(s, first.fit.threshold.test_share)} == roles[2]
    spoiled = numpy.where([state in roles[2] for state in rows.test.states], 0, rows.test.labels)
    second = method.fit(dataclasses.replace(rows, test=dataclasses.replace(rows.test, labels=spoiled)), PROMISE)
    assert second.fit.id == first.fit.id and second.test.rows == len(roles[2]) and second.test.wrong_when_acting > 0.5


@pytest.mark.parametrize("tool", ESTIMATORS)
def test_a_small_suite_gets_its_promise_and_no_score_and_one_too_small_for_that_learns_from_every_row(tool):
    small = method.fit(training_set(tool, drawn(120, 0, 0.2), drawn(30, 1, 0.2)), PROMISE)
    assert small.fit.threshold and (small.fit.rows, len(small.roles.choosing.labels), small.test.rows) == (80, 70, 0)
    tiny = method.fit(training_set(tool, drawn(60, 0, 0.2), drawn(15, 1, 0.2)), PROMISE)
    assert "needs 45" in tiny.why_no_threshold and (tiny.fit.rows, tiny.test.rows) == (60, 15)
    weak = method.fit(training_set(tool, drawn(600, 0, 5), drawn(150, 1, 5)), PROMISE)
    assert (weak.fit.threshold, weak.fit.gate, weak.fit.rows, weak.test.rows) == (None, None, 600, 150)


def learned(inputs, labels, copies=1, **question):
    frame = pandas.DataFrame({"text": [f"row {at}" for at in range(len(labels))], "label": labels})
    found = Learnable.of(sayso.build_suite(pandas.concat([frame] * copies), questions={"q": question}))
    features = inputs[[case.index % len(labels) for case in found.suite.cases()]]
    # The options' names have no features here, so they count as refused.
    return method.fit(found.sets[0].reading(features, range(len(features), len(features) + len(found.texts))), PROMISE)


def run_of(logits, labels, copies=1, *, has_hashes=True, options=OPTIONS, fits=()):
    """The copies are in both parts, as in a run of a stored suite."""
    kind, outcomes = "noul" if len(options) == 2 else "choice", []
    for index in range(copies * len(labels)):
        p = dict(zip(options, numpy.exp(log_softmax(logits[at := index % len(labels)].astype(float))), strict=True))
        answer = AnswerRecord(question="q", question_sha256="q", type=kind, label=options[labels[at]], probabilities=p)
        part, state = "fit" if index < 0.8 * len(labels) else "test", documents.digest(at) if has_hashes else None
        outcomes.append(RowRecord(index=index, part=part, state_sha256=state, answers=[answer]))
    target = Identity.model_construct(model="m", provenance={"model_id": "m", "fits": list(fits)})
    header = Header.model_construct(suite_sha256="s", rows=len(outcomes), target=target, has_own_split=False)
    return Run(None, header, outcomes)


def calibrated(*given, **options):
    return sayso.calibrate(run_of(*given, **options), max_error=PROMISE.max_error)


def test_ten_copies_of_each_row_teach_and_promise_what_one_does():
    inputs, labels = drawn(400, 0, 0.6)
    once, often = (learned(inputs, numpy.array(OPTIONS)[labels], copies, type="choice") for copies in (1, 10))
    assert once.roles.choosing.states.size and often.test.rows == once.test.rows == 80
    assert set(often.roles.choosing.states) == set(once.roles.choosing.states)
    assert often.fit.threshold.top == pytest.approx(once.fit.threshold.top, abs=0.02)


@pytest.mark.parametrize("has_hashes", [True, False], ids=["new run", "stored run"])
def test_ten_copies_of_each_row_calibrate_as_one_does(has_hashes):
    once, often = (calibrated(*drawn(400, 0, 0.6), copies, has_hashes=has_hashes) for copies in (1, 10))
    assert often.fitted[0].fit.threshold and often.fitted[0].fit.id == once.fitted[0].fit.id
    assert often.fitted[0].test == once.fitted[0].test and "3,600 rows are left out" in often.warnings[0]
    assert any("earlier release" in warning for warning in often.warnings) != has_hashes


@pytest.mark.parametrize("tool", ESTIMATORS)
@pytest.mark.parametrize("signal", [0, 8])
def test_a_noul_has_a_threshold_only_if_it_finds_its_few_positives(tool, signal):
    labels = (numpy.arange(900) % 100 == 0).astype(int)
    inputs = (numpy.random.default_rng(0).normal(size=(900, 2)) + numpy.outer(labels, [0, signal]) + 20).astype("f4")
    if tool == "learn":
        fitted = learned(inputs, labels, type="noul", instructions="Fraud?")
    else:
        [fitted] = calibrated(inputs, labels, options=["false", "true"]).fitted
    assert bool(fitted.fit.threshold) == bool(signal)
    assert signal or "whose label is not 'false', which is no better than a blind guess" in fitted.why_no_threshold


def test_copies_do_not_help_an_evaluation_to_a_threshold():
    [once], [often] = (Summary.of(run_of(*drawn(30, 0, 0.2), n), 0.9, PROMISE).questions for n in (1, 10))
    assert "there are 30" in often.no_threshold_because == once.no_threshold_because


def test_an_evaluation_does_not_score_x_act_on_the_test_rows_that_chose_its_threshold():
    threshold = {"top": 0.5, "max_error": 0.05, "risk": 0.1, "test_share": 0.5}
    fit = {"name": "question:q", "suite_sha256": "s", "threshold": threshold}
    run = run_of(*drawn(500, 0), fits=[fit])
    for row in run.outcomes:
        row.answers[0] = row.answers[0].model_copy(
            update={"fit": "question:q", "act": not is_in_share(row.state_sha256, 0.5)}
        )
    summary = Summary.of(run, 0.9, PROMISE)
    assert summary.parts["test"] == summary.questions[0].scores
    assert (summary.parts["test"].rows, summary.parts["test"].acts_on) == (100, 1)


@pytest.mark.parametrize(("test_rows", "share"), [(5000, None), (15_000, 0.5)])
def test_a_large_suites_test_part_chooses_nothing_unless_it_has_much_of_the_rows(test_rows, share):
    fitted = method.fit(training_set("calibrate", drawn(20_000, 0), drawn(test_rows, 1)), PROMISE)
    assert fitted.fit.threshold.test_share == share
