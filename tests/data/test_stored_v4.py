"""A calibration file of format version 4, which every release must open whole and answer from. Never regenerate it.

all-MiniLM-L6-v2 learned it from version 3's made-up tickets. They were model-labelled by version 3's fit.
"""

import json
from pathlib import Path

import pytest

from sayso import Decider
from sayso.runtime.calibration.file import Calibration
from tests import releases

STORED = Path(__file__).parents[1] / "stored/v4"
PATH = STORED / "calibration.json"
THEN = json.loads((STORED / "answers.json").read_text())


def test_the_file_opens_whole_and_names_its_teacher():
    file = Calibration.read(PATH)
    assert (file.text(), file.sha256) == (PATH.read_bytes(), THEN["calibration_sha256"])
    assert [fit.teacher for fit in file.fits] == [releases.MINILM]


def test_it_answers_as_it_did(minilm):
    with Decider(releases.MINILM, revision=minilm.name, engine="transformers", calibration=str(PATH)) as decider:
        for state, then in THEN["answers"].items():
            answer = decider.decide(state, {"team": "team"}).answers["team"]
            near = {"probabilities": pytest.approx(then["probabilities"], abs=1e-3)}
            assert answer.model_dump(include=set(then)) == then | near
