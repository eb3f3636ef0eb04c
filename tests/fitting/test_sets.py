"""Sets, from rows whose truth is known: their scores, both estimators and the promise about the whole set."""

import dataclasses
import json
from pathlib import Path

import numpy
import pandas
import pytest
from scipy.special import expit, logit
from scipy.stats import binom

import sayso
from sayso.core import documents
from sayso.data.identity import Identity
from sayso.data.run import AnswerRecord, Header, RowRecord, Run
from sayso.errors import DataError, SettingsError
from sayso.fitting import comparison, heads, method, scores, temperatures
from sayso.fitting.replacement import Candidate, harm_by_name, judge
from sayso.fitting.rows import UNFITTED, Rows, TrainingSet
from sayso.fitting.thresholds import Promise
from sayso.runtime.calibration.seen import SeenStates
from tests.fitting.parts import TOPICS, fit_for
from tests.tickets import invoke

OPTIONS = ["d", "c", "b", "a"]
QUESTION = {"type": "set", "criteria": dict.fromkeys(OPTIONS)}
PROMISE = Promise(0.1, 0.1)
ESTIMATORS = {"learn": heads.fit, "calibrate": temperatures.fit}
BIASES = numpy.array([0, -1, -2, -3])


def drawn(rows, seed, sharpness=6):
    """Returns inputs that serve as features or as log-odds, and sets. The true log-odds are sharper, and biased."""
    draw = numpy.random.default_rng(seed)
    inputs = draw.normal(size=(rows, 4)).astype(numpy.float32)
    return inputs, draw.random((rows, 4)) < expit(sharpness * inputs + BIASES)


def as_rows(inputs, sets):
    labels = {at: tuple(numpy.flatnonzero(row)) for at, row in enumerate(sets)}
    return Rows.of(inputs, labels, [documents.digest(at) for at in labels], sets.shape[1])


def fitted(tool, inputs, sets, promise=None):
    is_fit = (rows := as_rows(inputs, sets)).positions < 0.8 * len(sets)
    blank = fit_for("q", QUESTION, temperature=1)
    return method.fit(TrainingSet(blank, OPTIONS, ESTIMATORS[tool], rows.take(is_fit), rows.take(~is_fit)), promise)


def run_of(odds, sets, fit=None):
    outcomes = []
    for at, (row, wanted) in enumerate(zip(expit(odds.astype(float)), sets, strict=True)):
        label, p = sorted(numpy.array(OPTIONS)[wanted]), dict(zip(OPTIONS, row, strict=True))
        served = {"fit": fit and fit.name, "question_sha256": fit.question_sha256 if fit else "q"}
        answer = AnswerRecord(question="q", type="set", label=label, probabilities=p, **served)
        part = "fit" if at < 0.8 * len(sets) else "test"
        outcomes.append(RowRecord(index=at, part=part, state_sha256=documents.digest(at), answers=[answer]))
    target = Identity.model_construct(model="m", provenance={"model_id": "m", "fits": [fit.summary()] if fit else []})
    header = Header.model_construct(suite_sha256="s", rows=len(outcomes), target=target, has_own_split=False)
    return Run(None, header, outcomes)


def test_the_scores_are_scikit_learns(sklearn):
    odds, sets = drawn(300, 0)
    answers, metrics, p = scores.answers_of(run_of(odds, sets).outcomes), sklearn.metrics, expit(odds.astype(float))
    loss = sum(metrics.log_loss(sets[:, at], p[:, at]) for at in range(4))
    expected = metrics.accuracy_score(sets, p > 0.5), metrics.f1_score(sets, p > 0.5, average="micro"), loss
    for found in (scores.score(answers), as_rows(odds, sets).score(UNFITTED)):
        assert (found.accuracy, found.micro_f1, found.log_loss) == pytest.approx(expected)
    each = numpy.transpose(metrics.precision_recall_fscore_support(sets, p > 0.5))
    for found in (scores.by_option(answers), as_rows(odds, sets).by_option(UNFITTED, OPTIONS)):
        assert numpy.array([(o.precision, o.recall, o.f1, o.rows) for o in found]) == pytest.approx(each)


@pytest.mark.parametrize("tool", ESTIMATORS)
def test_the_true_probabilities_are_found(tool):
    fit, (inputs, _) = fitted(tool, *drawn(5000, 0, 2)).fit, drawn(1000, 1)
    odds = inputs @ fit.head.matrix().T + fit.head.intercepts if fit.head else inputs
    assert abs(expit(odds / fit.temperature + numpy.array(fit.biases or 0)) - expit(2 * inputs + BIASES)).mean() < 0.015


@pytest.mark.parametrize("tool", ESTIMATORS)
def test_the_promise_about_whole_sets_is_broken_no_more_often_than_its_risk_allows(tool):
    future = as_rows(*drawn(10_000, 10**6, 12))
    found = [future.score(fitted(tool, *drawn(1000, seed, 12), PROMISE).fit) for seed in range(20)]
    assert numpy.mean([each.accuracy for each in found]) < 0.85
    assert sum((each.wrong_when_acting or 0) > PROMISE.max_error for each in found) <= binom.ppf(0.95, 20, PROMISE.risk)
    assert numpy.mean([each.acts_on or 0 for each in found]) > 0.25


@pytest.mark.parametrize("tool", ESTIMATORS)
def test_a_fit_that_only_ever_finds_the_empty_set_has_no_threshold(tool):
    inputs, _ = drawn(1000, 0)
    found = fitted(tool, inputs, numpy.random.default_rng(1).random((1000, 4)) < 0.01, PROMISE)
    assert not found.fit.threshold and "whose label is not empty" in found.why_no_threshold


def test_calibrating_undoes_the_fit_that_was_served_and_names_the_weakest_options():
    odds, sets = drawn(600, 0)
    first = sayso.calibrate(run_of(odds, sets), max_error=0.2)
    fit, test = first.fitted[0].fit, first.fitted[0].test
    assert f"{test.accuracy:.1%} of the whole sets are right, and micro-F1 is {test.micro_f1:.3f}" in str(first)
    assert f"F1 and rows: {min(first.fitted[0].options, key=lambda each: each.f1).option!r}" in str(first)
    served = run_of(logit(expit(odds / fit.temperature + fit.option_biases)), sets, fit)
    again = sayso.calibrate(served, max_error=0.2).fitted[0].fit
    assert [again.temperature, *again.biases] == pytest.approx([fit.temperature, *fit.biases], abs=0.01)
    assert sayso.calibrate(run_of(odds, sets)).fitted[0].fit.name == "type:set"


def test_two_runs_are_compared_by_whole_sets():
    odds, sets = drawn(300, 0)
    found = comparison.compare(run_of(odds, sets), run_of(odds * [1, 1, 1, -1], sets), "all", None)
    assert (found.agreement, found.flips) == (0, 300) and found.regressions()
    assert found.measures["accuracy"].a == pytest.approx(((odds > 0) == sets).all(axis=1).mean())
    # An empty set that is acted on is another decision than one that is referred.
    sure, unsure = (run_of(numpy.full((1, 4), each), sets[:1]) for each in (-9, -1))
    assert comparison.compare(sure, unsure, "all", 0.9).flips == 1


def test_a_replacement_is_judged_by_each_options_name():
    inputs, sets = drawn(1000, 0)
    good, bad = fitted("learn", inputs, sets), fitted("learn", inputs, sets[:, ::-1])
    assert not judge(Candidate(bad.fit, good.held_out), good.fit, is_same_model=True).may_replace
    # With its options named the other way round, the second is as good as the first.
    turned = fit_for("q", {"type": "set", "criteria": dict.fromkeys(OPTIONS[::-1])}, head=bad.fit.head, rows=800)
    turned = turned.model_copy(update={"temperature": bad.fit.temperature, "seen": SeenStates.holding(["0"] * 99)})
    assert judge(good, turned, is_same_model=True).may_replace and not harm_by_name(good, turned)
    assert "its accuracy is" in harm_by_name(dataclasses.replace(good, fit=bad.fit), good.fit)
    assert "the old one is a choice" in harm_by_name(good, fit_for("q", QUESTION | {"type": "choice"}))


def tagged(rows):
    """Made-up tickets, whose tags are the topics that they mention."""
    draw = numpy.random.default_rng(0)
    tags = [[topic for topic in TOPICS if draw.random() < 0.4] for _ in range(rows)]
    texts = [", and ".join(draw.choice(TOPICS[tag]) for tag in each) or "thank you" for each in tags]
    return pandas.DataFrame({"text": [f"Ticket {n}: {t}." for n, t in enumerate(texts)], "tags": map("|".join, tags)})


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "command"), [("minilm", "learn suite {model} --sample 5"), ("llama", "calibrate run")]
)
def test_what_is_reported_is_what_the_served_model_gives(folder, request, name, command):
    model = f"--model {request.getfixturevalue(name)} --engine transformers"
    tagged(200).to_csv("tagged.csv", index=False)
    invoke("suite build tagged.csv --label tags --separator '|' -o suite")
    if name == "llama":
        invoke(f"eval suite {model}")
    [ours] = json.loads(invoke(f"{command.format(model=model)} --max-error 0.2 --json"))
    said = invoke(f"eval suite {model} --calibration calibration.json -o served")
    [theirs], test = json.loads(Path("served/scores.json").read_text())["questions"], ours.get("test") or ours["after"]
    for measure in ("accuracy", "micro_f1", "log_loss", "acts_on"):
        assert test[measure] == pytest.approx(theirs["scores"][measure], abs=0.01)
    assert ours["options"] == theirs["options"] and "of the whole sets are right" in said
    if name == "minilm":
        assert test["micro_f1"] > 0.95 and test["acts_on"] > 0.5
    else:
        assert "[account, billing]" in Path("served/report.html").read_text()


@pytest.mark.model
def test_picking_teaching_and_tuning_refuse_a_set(folder, minilm):
    suite = sayso.build_suite(frame := tagged(60), label="tags", separator="|")
    with pytest.raises(SettingsError, match="cannot teach a set such as 'tags'"):
        sayso.learn(suite, str(minilm), teacher="never-loaded")
    with pytest.raises(SettingsError, match="cannot train on a set such as 'tags'"):
        sayso.learn(suite, str(minilm), tune="tuned")
    with sayso.Decider(minilm, engine="transformers") as decider, pytest.raises(DataError, match="for a set"):
        sayso.pick(frame, decider, question=suite.questions)
