"""`Client`, `Decider`, `sayso batch` and `decide_table` ask a saved question by its name."""

import csv
import json
from pathlib import Path

import pyarrow
import pytest

from sayso import Client, DataError, Decider, InvalidRequestError, decide_table
from sayso.runtime.calibration.file import Threshold
from tests import samples
from tests.commands import serving
from tests.fitting.parts import file_for, fit_for
from tests.oracle import FLOAT32, assert_agrees
from tests.tickets import invoke

SAVED = {"late": samples.noul("Late?"), "urgency": samples.score(), "team": samples.choice(5)}
BY_NAME = {f"my {name}": name for name in SAVED}
STATES = [samples.words(10, seed) for seed in range(4)]


@pytest.fixture(scope="module")
def fits(open_checkpoint, llama, tmp_path_factory):
    threshold = Threshold(top=1, max_error=0.05, risk=0.1)
    learned = (fit_for(name, question, 256, threshold=threshold) for name, question in SAVED.items())
    (path := tmp_path_factory.mktemp("saved") / "fits.json").write_text(file_for(open_checkpoint(llama), *learned))
    return path


@pytest.fixture(scope="module")
def decider(llama, fits):
    with Decider(llama, calibration=str(fits)) as decider:
        yield decider


@pytest.fixture(scope="module")
def client(llama, fits):
    with serving(llama, "--no-cluster", "--calibration", fits) as server, Client(server.url) as client:
        yield client


@pytest.mark.parametrize("which", ["decider", "client"])
def test_a_name_gets_the_answer_of_its_wording(which, decider, client):
    asked = client if which == "client" else decider
    assert {each.name: each.type for each in asked.questions()} == {name: q["type"] for name, q in SAVED.items()}
    found = [asked.decide(STATES[0], BY_NAME), *asked.decide_many(STATES[1:], BY_NAME)]
    for decision, worded in zip(found, decider.decide_many(STATES, SAVED), strict=True):
        for answer, expected in zip(decision.answers.values(), worded.answers.values(), strict=True):
            p = [1 - expected.noul, expected.noul] if expected.type == "noul" else [*expected.probabilities.values()]
            assert_agrees(answer, p, FLOAT32)
            assert (answer.x_fit_id, answer.x_refer) == (expected.x_fit_id, "unsure")
        assert decision.answers["my urgency"].legend == worded.answers["urgency"].legend
    with pytest.raises(InvalidRequestError, match="urgency"):
        asked.decide_many(STATES, {"q": "urgent"})


@pytest.mark.parametrize(("question", "column"), [("team", "team"), ("names.json", "topic")])
def test_a_batch_takes_a_name_or_a_file_of_names(folder, client, question, column):
    Path("names.json").write_text(json.dumps({"topic": "team"}))
    invoke(f"batch rows.csv --question {question} --url {client.url} -o out.csv")
    first, *_ = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert first[column] in SAVED["team"]["criteria"]
    assert (first[f"{column}.act"], first[f"{column}.refer"]) == ("false", "unsure")


def test_a_table_names_the_saved_questions_that_there_are(decider):
    frame = pyarrow.table({"text": STATES})
    assert decide_table(frame, {"topic": "team"}, decider).num_rows == len(STATES)
    with pytest.raises(DataError, match=r"no saved question named 'teams'. The model has .*'team'"):
        decide_table(frame, {"topic": "teams"}, decider)
