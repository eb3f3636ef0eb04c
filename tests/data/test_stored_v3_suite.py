"""A suite and a run of format version 3, which every release must open whole. Never regenerate them.

The rows are those of version 1, and the answers are made up.
"""

import json
from pathlib import Path

from sayso.data.run import open_run
from sayso.data.suites.suite import open_suite
from tests.tickets import invoke

STORED = Path(__file__).parents[1] / "stored/v3-suite"
SOURCES = STORED.with_name("v1")


def test_the_suite_verifies_and_its_source_gives_the_same_rows_and_parts(tmp_path):
    assert "is unchanged" in invoke(f"suite verify {STORED}/suite --source {SOURCES}/tickets.csv")
    invoke(f"suite build {SOURCES}/tickets.csv --question {SOURCES}/complaint.json --rows 10 -o {tmp_path}")
    assert (tmp_path / "suite.jsonl").read_bytes() == (STORED / "suite/suite.jsonl").read_bytes()


def test_the_run_opens_whole_and_has_the_hashes_of_its_suites_states():
    run, cases = open_run(STORED / "run"), open_suite(STORED / "suite").cases()
    assert [row.state_sha256 for row in run.outcomes] == [case.state_sha256 for case in cases]
    assert b"".join(row.line(run.header) for row in run.outcomes) == (STORED / "run/rows.jsonl").read_bytes()
    assert run.header.has_own_split is json.loads((STORED / "run/run.json").read_text())["has_own_split"] is False
