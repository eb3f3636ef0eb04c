"""A decision log of format version 1, as a server wrote it. Every later release must read it whole."""

import json
import shutil
from pathlib import Path

import pytest

from sayso.data.suites.suite import open_suite
from sayso.errors import DataError
from sayso.server.decision_log import lines
from tests.tickets import invoke

STORED = Path(__file__).parents[1] / "stored/v1-log"


def test_its_logged_and_hashed_states_all_become_rows(tmp_path):
    more = f"--states {STORED}/tickets.csv --question {STORED}/questions.json"
    assert not invoke(f"suite build {STORED}/log {more} -o {tmp_path}", "stderr")
    assert {str(case.request["state"]): list(case.labels.values()) for case in open_suite(tmp_path).cases()} == {
        "The parcel is late.": ["true", "shipping", "0"],
        "I was charged twice.": ["false", "billing", "1"],
        "{'text': 'Très bien.'}": ["true", "shipping", "0"],
    }


def test_a_line_that_is_still_being_written_is_passed_over_and_a_later_version_is_refused(tmp_path):
    log = shutil.copytree(STORED / "log", tmp_path / "log")
    (log / "decisions-new.jsonl").write_text('{"format_version": 4, "ti')
    assert "1 of 1 rows" in invoke(f"suite build {log} -o {tmp_path}/suite")
    (log / "decisions-new.jsonl").write_text('{"format_version": 4}\n')
    with pytest.raises(DataError, match="line 1 has the unknown format version 4"):
        invoke(f"suite build {log} -o {tmp_path}/other")


@pytest.mark.parametrize("stem", ["decisions", "feedback"])
@pytest.mark.parametrize("damage", [b'{"format_version": 1, "ti', b"\0\0\0\0", b"\xff{", b"{}", b"[]", b"[" * 9999])
def test_a_damaged_line_is_skipped_named_and_counted(tmp_path, stem, damage):
    path = max(shutil.copytree(STORED / "log", tmp_path / "log").glob(f"{stem}-*"))
    path.write_bytes(b"\n".join([damage, b"", damage, path.read_bytes()]))
    notes = invoke(f"suite build {tmp_path}/log -o {tmp_path}/suite", "stderr")
    assert "skipped: 2." in notes and f"{path}, line 1:" in notes and f"{path}, line 3:" in notes
    assert open_suite(tmp_path / "suite").size == 1


def test_a_decision_that_no_suite_can_hold_stops_no_other(tmp_path):
    path = max(shutil.copytree(STORED / "log", tmp_path / "log").glob("decisions-*"))
    path.write_bytes(path.read_bytes().replace("Très".encode(), b"\\ud800"))
    more = f"--states {STORED}/tickets.csv --question {STORED}/questions.json"
    assert "no valid System One request: 3" in invoke(f"suite build {path.parent} {more} -o {tmp_path}/suite", "stderr")
    assert open_suite(tmp_path / "suite").size == 2


def test_labels_for_referred_answers_alone_get_a_warning(tmp_path):
    for path in shutil.copytree(STORED / "log", tmp_path / "log").glob("decisions-*"):
        path.write_bytes(path.read_bytes().replace(b'"act": null', b'"act": false'))
    assert "from them alone are biased" in invoke(f"suite build {tmp_path}/log -o {tmp_path}/suite", "stderr")


def test_the_lines_of_a_cascade_and_of_a_shadow_open_whole():
    for kind, stem in ((lines.DecisionLine, "decisions"), (lines.ShadowLine, "shadows")):
        [path] = (STORED / "routes").glob(f"{stem}-*")
        written = list(map(json.loads, path.read_text().splitlines()))
        assert [line.model_dump() for line in lines.read(STORED / "routes", kind)] == written


def test_a_log_of_version_2_opens_whole_and_knows_what_was_asked_by_name(tmp_path):
    log = STORED.with_name("v2-log") / "log"
    for kind, stem in lines.STEMS.items():
        written = [json.loads(text) for path in sorted(log.glob(f"{stem}-*")) for text in path.read_text().splitlines()]
        assert written and [line.model_dump() for line in lines.read(log, kind)] == written
    invoke(f"suite build {log} --states {STORED}/tickets.csv -o {tmp_path}")
    [case] = open_suite(tmp_path).cases()
    assert (case.labels, list(case.questions[0].options)) == ({"intent": "loan"}, ["loan", "pay", "close"])


def test_a_log_of_version_3_opens_whole_with_its_sets():
    log = STORED.with_name("v3-log") / "log"
    for kind, stem in lines.STEMS.items():
        written = [json.loads(text) for path in sorted(log.glob(f"{stem}-*")) for text in path.read_text().splitlines()]
        assert written and [line.model_dump() for line in lines.read(log, kind)] == written
    assert [line.labels for line in lines.read(log, lines.FeedbackLine)] == [
        {"a": ["late", "wet"], "b": [], "c": ["wet"]}
    ]
