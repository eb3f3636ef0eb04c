"""Fitting questions that share a name only because a dialect made it up."""

import json
from pathlib import Path

import pytest

from sayso.fitting import fit_file
from tests.fitting.parts import file_for, fit_for
from tests.tickets import ROWS, TEAM, invoke

SERVED = {"model_id": "m", "prompt_sha256": "p", "rotations": 1}
CAUSE = TEAM | {"instructions": "Who caused this?"}


@pytest.mark.parametrize(("name", "is_kept"), [("choice", True), ("questions[0]", True), ("team", False)])
def test_a_fit_replaces_one_of_another_wording_only_under_a_name_that_a_caller_chose(tmp_path, name, is_kept):
    old, new, again = fit_for(name, TEAM), fit_for(name, CAUSE), fit_for(name, CAUSE, temperature=3)
    for fit in (old, new, again):
        fit_file.add(path := tmp_path / "fits.json", "m", SERVED, [fit])
    assert fit_file.read_earlier(path).fits == ([old, again] if is_kept else [again])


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
