"""Files of format version 1, which every release must open whole. Never regenerate them.

The rows are made up and model-labelled. The run is SmolLM2-135M-Instruct's.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from sayso.data.run import open_run
from sayso.data.suites.suite import open_suite
from sayso.fitting.summary import Summary
from sayso.fitting.thresholds import Promise
from tests import releases, samples
from tests.tickets import invoke

STORED = Path(__file__).parents[1] / "stored/v1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return lambda name: json.loads((STORED / name).read_text())


def test_the_suite_verifies_and_its_source_gives_the_same_rows(stored):
    assert "is unchanged" in invoke("suite verify suite")
    invoke("suite build tickets.csv --question complaint.json -o again")
    # The default split has changed since.
    again, then = ([dataclasses.replace(c, part="") for c in open_suite(Path(n)).cases()] for n in ("again", "suite"))
    assert again == then


def test_the_run_gives_its_scores_and_its_calibration(stored):
    scored = dataclasses.asdict(Summary.of(open_run(Path("run")), 0.9, Promise(0.1, 0.1)))["parts"]
    for part, measures in stored("run/scores.json")["parts"].items():
        # These two were chosen on the rows that they were scored on, and are no longer written.
        for name in measures.keys() - {"coverage", "threshold"}:
            assert scored[part][name] == pytest.approx(measures[name])
    [fitted], [fit] = json.loads(invoke("calibrate run -o again.json --json")), stored("calibration.json")["fits"]
    assert {name: fitted["fit"][name] for name in fit} == pytest.approx(fit, abs=1e-3)


def test_the_calibration_file_still_fits_its_model(stored, open_checkpoint, make_request, smol):
    checkpoint = open_checkpoint(releases.SMOL, revision=smol.name, calibration="calibration.json")
    [plan], [fit] = checkpoint.plans(make_request("A box.", {"q": samples.noul()})), stored("calibration.json")["fits"]
    assert plan.scale.temperature == fit["temperature"]
    assert plan.scale.bias == pytest.approx((0, fit["bias"] * fit["temperature"]))


def test_a_suite_opens_though_its_requests_have_misspelt_keys_that_a_server_now_refuses(stored):
    assert "is intact: 2 rows" in invoke("suite verify misspelt")
