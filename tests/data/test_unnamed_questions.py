"""Fitting questions that share a name only because a dialect made it up."""

import json
from pathlib import Path

from tests.fitting.parts import file_for, fit_for
from tests.tickets import ROWS, TEAM, invoke

CAUSE = TEAM | {"instructions": "Who caused this?"}


def test_a_learned_question_keeps_no_other_of_its_kind_from_being_calibrated(folder, llama, open_checkpoint):
    checkpoint = open_checkpoint(llama)
    learned = fit_for("choice", TEAM, checkpoint.feature_count)
    Path("fits.json").write_text(file_for(checkpoint, learned))
    requests = [
        {"state": text, "questions": {"choice": question | {"label": label}}}
        for text, label in ROWS
        for question in (TEAM, CAUSE)
    ]
    Path("requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    invoke("suite build requests.jsonl -o suite")
    invoke(f"eval suite --model {llama} --engine transformers --calibration fits.json")
    [fitted] = json.loads(invoke("calibrate run --per question --json"))
    assert fitted["fit"]["question_sha256"] == fit_for("choice", CAUSE).question_sha256
