"""`build_suite`, from Python."""

import gc
import json
import shutil
import stat
import tempfile
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sayso.core.questions import Noul
from sayso.data.suites.building import build_suite
from sayso.data.suites.suite import Suite
from sayso.errors import DataError, SaysoError
from tests.data.test_stored_log import STORED as LOG
from tests.tickets import TEAM, invoke

COLUMNS = {
    "text": ["One", "Two", "Three", "Four", "Five", "One"],
    "team": ["billing", "Billing", "sales", "billing.", "billing", "sales"],
    "angry": [True, False, None, True, False, True],
}
FRAME = pd.DataFrame(COLUMNS)


@pytest.fixture(autouse=True)
def scratch(folder, monkeypatch):
    (folder / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "tmp"))
    return folder / "tmp"


def in_order(suite):
    return sorted(suite.cases(), key=lambda case: case.index)


@pytest.mark.parametrize("frame", [FRAME, FRAME.astype("category"), pl.DataFrame(COLUMNS), pa.table(COLUMNS)])
def test_a_frame_gives_the_suite_that_the_command_makes_of_its_rows(frame, capsys):
    FRAME.to_csv("in.csv")
    suite = build_suite(frame, label="team", rows=5, seed=3, fit_share=0.4)
    invoke("suite build in.csv --label team --rows 5 --seed 3 --fit-share 0.4 -o built")
    assert suite.manifest.suite_sha256 == Suite.open("built").manifest.suite_sha256
    assert suite.questions == json.loads(Path("built/questions.json").read_text())
    assert capsys.readouterr() == ("", "")


def test_a_suite_is_saved_and_opened_again_and_leaves_nothing_else_behind(scratch):
    suite = build_suite(FRAME, label="team")
    cases = list(suite.cases())
    assert stat.S_IMODE(suite.folder.stat().st_mode) == 0o700
    suite.save("deep/saved")
    with pytest.raises(DataError, match="a suite is frozen"):
        build_suite(FRAME[:3], label="team").save("deep/saved")
    with pytest.raises(DataError, match="The frame, row 2: 'text' is empty"):
        build_suite(FRAME.replace("Two", None), label="team")
    del suite
    gc.collect()
    assert not list(scratch.iterdir())
    Suite.open("deep/saved").save("deep/saved")
    Suite.open("deep/saved").save("copy")
    assert list(Suite.open("copy").cases()) == cases
    assert "is intact: 6 rows" in invoke("suite verify copy")


def test_the_notes_are_data():
    suite = build_suite(FRAME.assign(answer=["accept"] * 4 + ["reject", "accept"]), label="team")
    assert list(suite.notes.rows_left_out.values()) == [1]
    assert suite.notes.merged == {"team": {"Billing": "billing", "billing.": "billing"}}
    assert "One text is 'billing' in row 1 and 'sales' in row 6." in suite.notes.warnings
    assert suite.label_counts() == {"team": {"billing": 3, "sales": 2}}


def test_questions_may_be_objects_with_a_column_for_each():
    questions = {"team": {"type": "choice"}, "upset": Noul(instructions="Upset?")}
    suite = build_suite(FRAME, questions=questions, label={"upset": "angry"})
    assert [case.labels.get("upset") for case in in_order(suite)] == ["true", "false", None, "true", "false", "true"]
    assert list(suite.questions["team"]["criteria"]) == ["billing", "sales"]


def test_several_sources_give_the_suite_of_their_rows_joined():
    FRAME[:2].to_csv("first.csv")
    FRAME[4:].to_parquet("last.parquet")
    suite = build_suite(["first.csv", pl.DataFrame(COLUMNS)[2:4], Path("last.parquet")], label="team")
    assert suite.manifest.suite_sha256 == build_suite(FRAME, label="team").manifest.suite_sha256
    assert "One text is 'billing' in first.csv, line 2 and 'sales' in last.parquet, row 2." in suite.notes.warnings


def test_the_command_takes_several_files_and_each_is_verified_and_guards_the_suite():
    Path("other").mkdir()
    FRAME[:2].to_csv("in.csv")
    FRAME[2:].to_csv("other/in.csv")
    Path("other/in.csv").chmod(0o600)
    assert "6 of 6 rows" in invoke("suite build in.csv other/in.csv --label team -o built")
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("built").iterdir()} == {0o600}
    assert "not checked" in invoke("suite verify built")
    assert invoke("suite verify built --source other/in.csv").count("is unchanged") == 2
    FRAME[3:].to_csv("other/in.csv")
    with pytest.raises(DataError, match=r"has changed: the SHA-256 of other/in\.csv"):
        invoke("suite verify built --source other/in.csv")


def test_a_log_may_be_in_two_folders_and_its_states_in_a_frame():
    shutil.copytree(LOG / "log", "decisions", ignore=shutil.ignore_patterns("feedback-*"))
    shutil.copytree(LOG / "log", "feedback", ignore=shutil.ignore_patterns("decisions-*"))
    invoke(f"suite build {LOG}/log --states {LOG}/tickets.csv --question {LOG}/questions.json -o built")
    states = pd.read_csv(LOG / "tickets.csv")
    suite = build_suite(["decisions", "feedback"], states=states, questions=LOG / "questions.json")
    assert suite.size == 3 and suite.manifest == Suite.open("built").manifest


@pytest.mark.parametrize("seed", range(4))
def test_a_table_and_a_log_each_keep_their_own_questions(seed):
    [logged] = build_suite(LOG / "log").cases()
    suite = build_suite([LOG / "log", FRAME], label={"owner": "team"}, seed=seed)
    suite.save("built")
    *from_frame, from_log = in_order(Suite.open("built"))
    assert [list(case.request["questions"]) for case in from_frame] == [["owner"]] * 6
    assert (from_log.request, from_log.labels) == (logged.request, logged.labels)
    assert suite.notes.labels_left_out == {"their state is not logged; give `states`": 6}


def test_a_text_that_a_table_and_a_log_label_differently_is_named():
    logged = build_suite(LOG / "log")
    [case] = logged.cases()
    frame = pd.DataFrame({"text": [case.request["state"]], "label": ["billing"]})
    suite = build_suite([frame, LOG / "log"], questions={"team": logged.questions["team"]})
    note = "One text is 'billing' in Frame 1, row 1 and 'shipping' in labelled-requests.jsonl, line 1."
    assert note in suite.notes.warnings


def test_a_name_with_two_wordings_is_not_given_as_one_question():
    with pytest.raises(DataError, match="'team' has several wordings"):
        build_suite([LOG / "log", FRAME], label="team").questions  # noqa: B018


@pytest.mark.parametrize(
    ("data", "options", "reason"),
    [
        ([], {}, "Give a frame, a file"),
        (COLUMNS, {"label": "team"}, "this is a dict"),
        (FRAME, {}, "give `questions` or `label`"),
        (FRAME, {"label": "team", "rows": 0}, "1 or more"),
        (FRAME, {"label": "team", "fit_share": float("nan")}, "from 0 to 1"),
        (FRAME, {"label": "team", "sheet": "May"}, "are for files"),
        (FRAME, {"label": {"other": "team"}, "questions": {"q": Noul()}}, "The questions are q"),
        (FRAME, {"questions": {"q": {"type": "noul", "instruction": "?"}}}, "questions: .*instruction"),
        ([FRAME, FRAME[:0]], {"label": "team"}, "Frame 2: it has no rows"),
        (["rows.csv", "./rows.csv"], {"label": "label"}, "would count twice"),
        ([FRAME, LOG / "log"], {"label": "team", "split": "angry"}, "no column for `split`"),
    ],
)
def test_a_mistake_is_named(data, options, reason):
    with pytest.raises(SaysoError, match=reason):
        build_suite(data, **options)


def test_a_suite_without_labels_reads_no_column_of_them(folder):
    frame = pa.table({"text": ["a", "b"], "label": ["no option", ""], "answer": ["reject", "accept"]})
    cases = list(build_suite(frame, questions={"team": TEAM}, label=False).cases())
    assert sorted((case.request["state"], case.labels) for case in cases) == [("a", {}), ("b", {})]
    assert all(case.request["questions"] == {"team": TEAM} for case in cases)
