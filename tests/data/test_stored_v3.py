"""A calibration file of format version 3, which every release must open whole and answer from. Never regenerate it.

The rows are made up and model-labelled. The model is all-MiniLM-L6-v2. The file has two wordings of one question: the
newer was learned from tickets.csv, and the earlier from the same rows without the option `legal`.
"""

import json
from pathlib import Path

import pytest

from sayso import Decider, build_suite
from sayso.runtime.calibration.file import Calibration
from tests import releases

STORED = Path(__file__).parents[1] / "stored/v3"
PATH = STORED / "calibration.json"
THEN = json.loads((STORED / "answers.json").read_text())


def test_the_file_opens_whole_and_keeps_its_hash():
    file = Calibration.read(PATH)
    assert (file.text(), file.sha256) == (PATH.read_bytes(), THEN["calibration_sha256"])
    assert [len(fit.asked.options) for fit in file.saved_questions()["team"]] == [4, 3]


def test_a_fit_still_knows_the_states_that_it_learned_from():
    newest, cases = Calibration.read(PATH).fits[0], build_suite(STORED / "tickets.csv", label="team").cases()
    unseen = newest.seen.lacks(case.state_sha256 for case in cases)
    assert 0.6 * (len(unseen) - newest.rows) < unseen.sum() <= len(unseen) - newest.rows


def test_both_wordings_answer_as_they_did(minilm):
    with Decider(releases.MINILM, revision=minilm.name, engine="transformers", calibration=str(PATH)) as decider:
        for then in THEN["decisions"]:
            for name, answer in decider.decide(then["state"], THEN["questions"]).answers.items():
                expected = then["answers"][name]
                near = {"probabilities": pytest.approx(expected["probabilities"], abs=1e-3)}
                assert answer.model_dump(include=set(expected)) == expected | near
