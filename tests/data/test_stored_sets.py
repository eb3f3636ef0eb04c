"""A suite, a run and a calibration file that hold a set, which every release must open whole. Never regenerate them.

The tickets are made up, and their tags follow from their words. all-MiniLM-L6-v2 learned the fit and made the run.
"""

import json
from pathlib import Path

import pytest

from sayso import Decider
from sayso.data.run import open_run
from sayso.data.suites.suite import open_suite
from sayso.fitting import scores
from sayso.runtime.calibration.file import Calibration
from tests import releases

STORED = Path(__file__).parents[1] / "stored/sets"
PATH = STORED / "calibration.json"


def test_the_files_open_whole_and_the_run_has_the_scores_that_the_fit_recorded():
    run, file = open_run(STORED / "run"), Calibration.read(PATH)
    labels = [case.labels["tags"] for case in open_suite(STORED / "suite").cases()]
    assert labels == [row.answers[0].label for row in run.outcomes] and {(), ("account", "billing")} < set(labels)
    assert b"".join(row.line(run.header) for row in run.outcomes) == (STORED / "run/rows.jsonl").read_bytes()
    assert file.text() == PATH.read_bytes()
    found, then = (
        scores.score(scores.answers_of(run.outcomes, "test")),
        json.loads(PATH.read_text())["fits"][0]["scores"],
    )
    assert {name: getattr(found, name) for name in then} == pytest.approx(then, abs=1e-3)


def test_it_answers_as_it_did(minilm):
    rows = zip(open_suite(STORED / "suite").cases(), open_run(STORED / "run").outcomes[:5], strict=False)
    with Decider(releases.MINILM, revision=minilm.name, engine="transformers", calibration=str(PATH)) as decider:
        for case, row in rows:
            answer, [then] = decider.decide(case.request["state"], {"tags": "tags"}).answers["tags"], row.answers
            assert (answer.probabilities, answer.x_act) == (pytest.approx(then.probabilities, abs=1e-3), then.act)
