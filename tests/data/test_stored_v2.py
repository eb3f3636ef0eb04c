"""Files of format version 2, which every release must open whole. Never regenerate them.

The rows are made up and model-labelled. The model is SmolLM2-135M-Instruct. Two of its fits are learned, and one is
calibrated.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from sayso import Decider
from sayso.data.run import open_run
from sayso.data.suites.suite import open_suite
from sayso.fitting.summary import Summary
from sayso.fitting.thresholds import Promise
from sayso.runtime.calibration.file import Calibration
from tests import releases
from tests.oracle import FLOAT32, assert_agrees
from tests.tickets import invoke

STORED = Path(__file__).parents[1] / "stored/v2"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return lambda name: json.loads((STORED / name).read_text())


def test_the_suite_verifies_and_its_source_gives_the_same_rows():
    assert "is unchanged" in invoke("suite verify suite")
    invoke("suite build tickets.csv --question questions.json --split part -o again")
    assert Path("again/suite.jsonl").read_bytes() == (STORED / "suite/suite.jsonl").read_bytes()


def test_the_run_gives_its_scores_and_the_fit_that_it_was_served_with(stored):
    scored = dataclasses.asdict(Summary.of(open_run(Path("run")), 0.9, Promise(0.1, 0.1)))["parts"]
    for part, measures in stored("run/scores.json")["parts"].items():
        # These two were chosen on the rows that they were scored on, and are no longer written.
        for name in measures.keys() - {"coverage", "threshold"}:
            assert scored[part][name] == pytest.approx(measures[name])
    [fitted] = json.loads(invoke("calibrate run --per question -o again.json --json"))
    assert fitted["fit"]["option_biases"] == pytest.approx(
        stored("calibration.json")["fits"][0]["option_biases"], abs=0.01
    )


def test_the_calibration_file_still_gives_the_runs_answers(smol):
    rows = list(zip(open_suite(Path("suite")).cases(), open_run(Path("run")).outcomes, strict=True))
    with Decider(releases.SMOL, revision=smol.name, engine="transformers", calibration="calibration.json") as decider:
        for case, outcome in rows[:3]:
            answers = decider.decide(case.request["state"], case.request["questions"]).answers
            for answer, then in zip(answers.values(), outcome.answers, strict=True):
                assert_agrees(answer, list(then.probabilities.values()), [10 * bound for bound in FLOAT32])
                assert (answer.x_fit, answer.x_act) == (then.fit, then.act)


def test_a_file_whose_fit_has_a_mix_opens_whole():
    file = Calibration.read(Path("with-mix.json"))
    assert sum(file.fits[0].mix.values()) == 48 and file.text() == Path("with-mix.json").read_bytes()
