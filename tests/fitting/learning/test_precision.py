"""The precision that `sayso learn` chooses."""

import json
import random

import numpy
import pandas
import pytest

import sayso
from sayso.data.jobs import FeatureMatrix
from sayso.fitting import precision, roles
from sayso.fitting.from_suite import Learnable
from sayso.fitting.thresholds import Promise
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.file import Calibration
from tests import samples
from tests.fitting.parts import TOPICS, file_for, fit_for
from tests.tickets import invoke


def tickets(count):
    draw = random.Random(0)
    teams = draw.choices(list(TOPICS), k=count)
    return pandas.DataFrame({"text": [f"{draw.choice(TOPICS[t])} {at}" for at, t in enumerate(teams)], "team": teams})


@pytest.fixture(scope="module")
def found():
    return Learnable.of(sayso.build_suite(tickets(300), label="team"))


@pytest.fixture
def with_few_rows(monkeypatch):
    monkeypatch.setattr(precision, "FEWEST_ROWS", 50)


@pytest.mark.usefixtures("with_few_rows")
@pytest.mark.parametrize("seed", range(4))
def test_no_row_of_the_trial_chooses_a_threshold_or_is_scored(minilm, seed, monkeypatch):
    draw, count, trial = random.Random(seed), 900, set()
    # One question has labels with very few rows, and the other divides the same states differently.
    rare = [f"option {int(draw.expovariate(0.05))}" for _ in range(count)]
    frame = tickets(count).assign(rare=rare)
    found = Learnable.of(sayso.build_suite(frame, label=["team", "rare"], text="text", seed=seed))
    monkeypatch.setattr(
        precision, "_features", lambda _, __, lines, store: (trial.update(lines), FeatureMatrix(None, {}))
    )
    monkeypatch.setattr(precision.heads, "held_out_accuracy", lambda _: 1)
    precision.choose(ModelSettings(model=str(minilm)), found, None, promise := Promise(0.02, 0.1))
    assert len(trial) > 100
    for rows in found.sets:
        given = roles.assign(rows.reading(numpy.zeros((count, 1)), draw.sample(range(count), 200)), promise)
        assert len(given.choosing) > 100 and not trial & set((given.choosing + given.scored).positions)


@pytest.mark.usefixtures("with_few_rows")
def test_learn_takes_int8_where_it_is_as_accurate_and_the_fit_is_served_in_it(minilm, tmp_path):
    tickets(300).to_csv(tmp_path / "tickets.csv", index=False)
    invoke(f"suite build {tmp_path}/tickets.csv --label team -o {tmp_path}/suite")
    invoke(f"learn {tmp_path}/suite --model {minilm} --max-error 0.2 -o {tmp_path}/fits.json")
    file = Calibration.read(tmp_path / "fits.json")
    assert file.precision == "int8" and file.fits[0].threshold
    named = sayso.learn(tmp_path / "suite", str(minilm), max_error=0.2, store=tmp_path / "fits.json.features")
    assert named.fitted[0].fit.id == file.fits[0].id and "runs in int8" in named.warnings[0]
    question = {
        "type": "choice",
        "instructions": file.fits[0].asked.instructions,
        "criteria": file.fits[0].asked.options,
    }
    with sayso.Decider(minilm, calibration=str(tmp_path / "fits.json")) as decider:
        assert decider.provenance.precision == "int8"
        assert decider.decide("the parcel is late 7", {"team": question}).answers["team"].choice == "shipping"


@pytest.mark.usefixtures("with_few_rows")
def test_int8_is_left_where_it_is_less_accurate(minilm, found, monkeypatch):
    def with_noise_in_int8(settings, found, lines, store):
        labels = dict(zip(found.sets[0].fit.positions, found.sets[0].fit.labels, strict=True))
        noise = numpy.random.default_rng(0).normal(0, 1.0 if settings.dtype == "int8" else 0.01, (len(lines), 3))
        return "float32", FeatureMatrix(numpy.float32(numpy.eye(3)[[labels[at] for at in lines]] + noise), {})

    monkeypatch.setattr(precision, "_features", with_noise_in_int8)
    choice = precision.choose(ModelSettings(model=str(minilm)), found, None, None)
    assert choice.settings.dtype == "auto" and "float32 100.0%. So the model runs in float32" in choice.reason


@pytest.mark.usefixtures("with_few_rows")
def test_int8_may_lose_exactly_half_a_point(minilm, found, monkeypatch):
    accuracies = iter([0.975, 0.97])
    monkeypatch.setattr(precision, "_features", lambda *_: ("float32", FeatureMatrix(numpy.empty(0), {})))
    monkeypatch.setattr(precision.heads, "held_out_accuracy", lambda _: next(accuracies))
    assert precision.choose(ModelSettings(model=str(minilm)), found, None, None).settings.dtype == "int8"


def test_int8_is_not_tried_on_few_rows_or_against_the_users_dtype(minilm, found, monkeypatch):
    monkeypatch.delattr(precision, "_features")
    assert precision.choose(ModelSettings(model=str(minilm)), found, None, None).settings.dtype == "auto"
    monkeypatch.setattr(precision, "FEWEST_ROWS", 50)
    assert (
        precision.choose(ModelSettings(model=str(minilm), dtype="float32"), found, None, None).settings.dtype
        == "float32"
    )


@pytest.mark.parametrize(("recorded", "expected"), [("int8", "int8"), ("bfloat16", "bfloat16"), (None, "float32")])
def test_a_file_that_exists_keeps_its_precision(minilm, found, open_checkpoint, recorded, expected):
    file = json.loads(file_for(open_checkpoint(minilm), fit_for("q", samples.noul(), 384)))
    file |= {"format_version": 3, "precision": recorded} if recorded else {}
    earlier = Calibration.parse(json.dumps(file).encode(), "fits.json")
    assert precision.choose(ModelSettings(model=str(minilm)), found, earlier, None).settings.dtype == expected
