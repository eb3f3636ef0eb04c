"""Whatever is made from private rows is as private as they are."""

import json
import os
from pathlib import Path

import pytest

from tests.data.test_stored_log import STORED
from tests.tickets import ROWS, invoke


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in Path(folder).rglob("*") if path.is_file()}


def write_log(folder):
    """Writes the stored decision that has its state, and its feedback, once for each of the sample rows."""
    folder.mkdir()
    for stem in ("decisions", "feedback"):
        line = json.loads(max((STORED / "log").glob(f"{stem}-*")).read_text())
        with (folder / f"{stem}-all.jsonl").open("w") as file:
            for index, (text, team) in enumerate(ROWS):
                own = {"state": text, "state_hash": text} if stem == "decisions" else {"labels": {"team": team}}
                print(json.dumps(line | own | {"index": index}), file=file)


def test_nothing_that_is_made_from_a_decision_log_is_readable_by_all(folder, llama):
    write_log(folder / "log")
    invoke("suite build log -o made/suite")
    invoke(f"eval made/suite --model {llama} --engine transformers -o made/run")
    invoke("calibrate made/run --per question -o made/calibrated.json")
    # An earlier command may have left this one open to all.
    Path("made/learned.json.features").touch()
    invoke(f"learn made/suite --model {llama} --engine transformers --sample 0 -o made/learned.json")
    found = modes("made")
    assert {"suite.jsonl", "labelled-requests.jsonl", "report.html", "learned.json.features"} < found.keys()
    assert found == dict.fromkeys(found, 0o640)


def test_a_run_follows_its_suite_and_a_file_that_is_written_again_gains_no_reader(suite, server):
    for mode in (0o644, 0o600):
        (suite / "suite.jsonl").chmod(mode)
        invoke(f"eval suite --url {server.url}")
        assert set(modes("run").values()) == {mode}
    (suite / "suite.jsonl").chmod(0o644)
    invoke(f"eval suite --url {server.url}")
    assert set(modes("run").values()) == {0o600}


@pytest.mark.parametrize("mode", [0o644, 0o640, 0o600])
def test_a_suite_and_a_batchs_output_are_as_private_as_their_file_of_rows(folder, server, mode):
    Path("rows.csv").chmod(mode)
    invoke("suite build rows.csv --label label -o made/suite")
    for name in ("out.csv", "out.parquet"):
        invoke(f"batch rows.csv --question team.json --url {server.url} -o made/{name}")
    assert set(modes("made").values()) == {mode}
