"""`learn` with `tune`. A state's label is its middle word, which a frozen encoder hardly shows."""

import itertools
import random
from pathlib import Path

import numpy
import pandas
import pytest

import sayso
from sayso.errors import DataError, SettingsError
from sayso.fitting import roles, training, tuning
from sayso.fitting.from_suite import Learnable
from sayso.fitting.thresholds import Promise
from sayso.operation.settings import ModelSettings
from tests.tickets import invoke

WORDS = ["dog", "car", "tea", "sun", "box", "map", "pen", "ice"]
ORDERS = random.Random(0).sample(list(itertools.permutations(WORDS, 5)), 600)
FRAME = pandas.DataFrame({"text": [" ".join(each) for each in ORDERS], "label": [each[2] for each in ORDERS]})


def states_of(*parts):
    return {state for rows in parts for state in rows.states}


@pytest.mark.parametrize("promise", [None, Promise(0.1, 0.1), Promise(0.01, 0.1)])
def test_no_question_is_judged_on_a_state_that_is_tuned_on_and_the_comparison_chooses_no_threshold(promise):
    frame = FRAME.assign(first=[each[0] for each in ORDERS])
    sets = Learnable.of(sayso.build_suite(frame, label=["label", "first"])).sets
    trained = states_of(*tuning._to_train_on(sets, promise))
    record = tuning.Tuning().adding(list(trained))
    assert len(sets) == 2 and len(trained) > len(sets[0].fit) // 5
    for each in sets:
        after = record.applied(each)
        given, comparing = roles.assign(after, promise), tuning._to_compare_on(each, after, promise)
        validating = [rows.take(fold) for rows in (given.learned, comparing) for fold in rows.folds()]
        assert len(after.test) == len(each.test) and all(validating)
        assert not trained & states_of(given.choosing, given.scored, *validating)
        assert not states_of(comparing) & states_of(given.choosing, roles.assign(each, promise).choosing)


def test_tuning_again_compares_on_no_row_that_chooses_the_first_encoders_threshold(folder, minilm, monkeypatch):
    found, promise = Learnable.of(sayso.build_suite(FRAME, label="label")), Promise(0.1, 0.1)
    earlier, compare_on = tuning.Tuning().adding(found.sets[0].fit.states[::3]), tuning._to_compare_on

    def stopping(*arguments):
        raise InterruptedError(states_of(compare_on(*arguments)))

    monkeypatch.setattr(tuning.Tuning, "of_model", lambda _: earlier)
    monkeypatch.setattr(tuning, "_to_compare_on", stopping)
    with pytest.raises(InterruptedError) as stopped:
        tuning.tune(found, ModelSettings(model=str(minilm)), folder / "again", promise, None, print)
    choosing = states_of(roles.assign(earlier.applied(found.sets[0]), promise).choosing)
    assert choosing and not choosing & stopped.value.args[0]


def test_a_later_suite_has_no_tuned_state_among_its_test_rows_and_needs_some_new_ones():
    [rows] = Learnable.of(sayso.build_suite(FRAME, label="label")).sets
    after = tuning.Tuning().adding(rows.test.states[:10]).applied(rows)
    assert states_of(after.test) == set(rows.test.states[10:])
    assert set(after.fit.states[~after.fit.may_be_held_out]) == set(rows.test.states[:10])
    with pytest.raises(DataError, match="tuned on all but 5 of the fit rows for label"):
        tuning.Tuning().adding(rows.fit.states[5:]).applied(rows)


def test_every_row_is_in_each_epoch_once_among_rows_of_like_length():
    lengths = list(numpy.random.default_rng(0).integers(1, 50, 100))
    batches = list(training._batches(lengths))
    assert sorted(itertools.chain(*batches)) == sorted([*range(100)] * 4)
    assert all(lengths[batch[-1]] == max(lengths[row] for row in batch) for batch in batches)


def test_what_cannot_be_tuned_is_refused_before_any_training(folder, minilm, llama, server):
    FRAME.to_csv("words.csv", index=False)
    invoke("suite build words.csv --label label -o words")
    invoke("suite build words.csv --label label --rows 80 -o few")
    for line, phrase in [
        (f"words --model {minilm} --tune words", "words is not empty"),
        (f"words --model {minilm} --tune tuned -o tuned/fits.json", "tuned is for the tuned encoder alone"),
        (f"words --model {llama} --tune tuned", "needs a sentence encoder"),
        (f"words --url {server.url} --tune tuned", "as a local model"),
        (f"few --model {minilm} --tune tuned", "Tuning needs 100 fit rows"),
    ]:
        with pytest.raises((DataError, SettingsError), match=phrase):
            invoke(f"learn {line}")
    assert not list(folder.glob("*tuned*"))


def test_a_better_encoder_is_saved_for_sentence_transformers_and_its_states_stay_out_of_later_fits(
    folder, minilm, sklearn, monkeypatch
):
    monkeypatch.syspath_prepend(Path(sklearn.__file__).parent.parent)
    from sentence_transformers import SentenceTransformer

    suite, steps = sayso.build_suite(FRAME, label="label"), set()
    with sayso.Decider(minilm) as decider:
        frozen = sayso.learn(suite, decider)
        fits = sayso.learn(suite, decider, tune="tuned", max_error=0.2, progress=lambda step, *_: steps.add(step))
    assert "Tuning" in steps and f"for the model {folder / 'tuned'}" in str(fits)
    assert fits.fitted[0].test.accuracy > frozen.fitted[0].test.accuracy and fits.fitted[0].fit.threshold
    fits.save("fits.json")
    with sayso.Decider("tuned", calibration="fits.json") as served:
        assert served.decide(FRAME.text[0], {"label": "label"}).answers["label"].x_fit == "learned:label"
        [features] = served.features([{"state": "dog car"}])
    assert features.values == pytest.approx(SentenceTransformer("tuned").encode("dog car"), abs=1e-4)

    record = tuning.Tuning.read(folder / "tuned/sayso_tuning.json")
    with sayso.Decider("tuned") as decider:
        given = sayso.learn(sayso.build_suite(FRAME, label="label", seed=7), decider, max_error=0.2).fitted[0].roles
        assert given.choosing and not any(map(record.has, states_of(given.choosing, given.scored)))
        with pytest.raises(DataError, match="tuned encoder knows its own rows"):
            sayso.calibrate(sayso.evaluate(suite, decider))


@pytest.mark.long
def test_an_encoder_that_is_no_better_is_not_kept(folder, minilm, monkeypatch):
    monkeypatch.setattr(training, "_RATE", 0)
    FRAME.to_csv("words.csv", index=False)
    invoke("suite build words.csv --label label -o words")
    assert "So it is not kept" in invoke(f"learn words --model {minilm} --tune tuned -o fits.json", "stderr")
    assert not list(folder.glob("*tuned*"))
    with sayso.Decider(minilm, calibration="fits.json") as served:
        assert served.questions()[0].name == "label"
