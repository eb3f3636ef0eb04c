import hashlib
import json

import pytest

from sayso.data.suites.suite import open_suite
from sayso.errors import DataError, SaysoError
from tests import samples
from tests.tickets import ROWS, TEAM, invoke, lines


def test_rows_are_chosen_by_the_hash_of_seed_and_index_and_the_same_input_gives_the_same_bytes(folder):
    for name in ("one", "two"):
        invoke(f"suite build rows.csv --question team.json --rows 10 --fit-share 0.3 --seed 7 -o {name}")
    order = sorted(range(len(ROWS)), key=lambda index: hashlib.sha256(f"7:{index}".encode()).hexdigest())[:10]
    cases = lines(folder / "one/suite.jsonl")
    assert [(case["request"]["state"], case["labels"]["team"]) for case in cases] == [ROWS[at] for at in order]
    assert sorted(case["part"] for case in cases) == ["fit"] * 3 + ["test"] * 7
    one, two = ({path.name: path.read_bytes() for path in (folder / name).iterdir()} for name in ("one", "two"))
    assert one == two and one.keys() == {"suite.jsonl", "manifest.json"}
    manifest = json.loads(one["manifest.json"])
    assert manifest["suite_sha256"] == hashlib.sha256(one["suite.jsonl"]).hexdigest()
    assert manifest["source"]["sha256"] == hashlib.sha256((folder / "rows.csv").read_bytes()).hexdigest()


def test_a_suite_is_not_overwritten_by_another(suite):
    invoke("suite build rows.csv --question team.json -o suite")
    with pytest.raises(DataError, match="a suite is frozen"):
        invoke("suite build rows.csv --question team.json --seed 1 -o suite")
    assert "is unchanged" in invoke("suite verify suite")


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("suite/suite.jsonl", '"team": "billing"', '"team": "other"', "suite.jsonl has changed"),
        ("suite/suite.jsonl", '"part"', '"index": 1, "part"', "line 1: The key 'index' appears twice"),
        ("suite/manifest.json", '"seed": 0', '"seed": 1', "manifest.json has changed"),
        ("suite/manifest.json", '"fit_rows": 48', '"fit_rows": 47', "manifest.json has changed"),
        ("suite/manifest.json", '"seed": 0', '"seed": 1, "seed": 0', "The key 'seed' appears twice"),
        ("suite/manifest.json", '"format_version": 3', '"format_version": 4', "unknown format version 4"),
        ("rows.csv", "ticket 1 ", "ticket one ", "The source has changed"),
    ],
)
def test_verify_finds_a_change(folder, suite, name, old, new, reason):
    (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
    with pytest.raises(DataError, match=reason):
        invoke("suite verify suite")


def test_verify_says_when_it_has_not_seen_the_source(folder, suite):
    (folder / "rows.csv").rename("moved.csv")
    assert "not checked" in invoke("suite verify suite")
    assert "is unchanged" in invoke("suite verify suite --source moved.csv")


def logged(folder, *labels):
    requests = (
        {"state": f"Row {index}", "questions": {"q": samples.score() | label}, "trace": index}
        for index, label in enumerate(labels)
    )
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, requests)))
    return invoke("suite build log.jsonl -o logged", "stderr")


def test_logged_requests_keep_their_labels_apart_and_other_keys_are_named(folder):
    assert "no effect: 'trace', 'answer'" in logged(folder, {"label": "HIGH"}, {"label": 0, "answer": 1})
    cases = sorted(lines(folder / "logged/suite.jsonl"), key=lambda case: case["index"])
    assert [case["labels"] for case in cases] == [{"q": "2"}, {"q": "0"}]
    assert cases[0]["request"] == {"state": "Row 0", "questions": {"q": samples.score()}}


@pytest.mark.parametrize(("second", "reason"), [({}, "some have none"), ({"label": "huge"}, "'huge' is none of")])
def test_a_logged_label_that_is_missing_or_unknown_names_its_line(folder, second, reason):
    with pytest.raises(DataError, match=f"line 2: .*{reason}"):
        logged(folder, {"label": "low"}, second)


TICKETS = """text;Team;angry;part
One;Billing;yes;Train
Two;billing;no;val
Three; billing ;NO;TEST
Four;Sales;1;test
"""


def cases(folder):
    return sorted(open_suite(folder / "built").cases(), key=lambda case: case.index)


def test_options_come_from_the_labels_and_parts_from_a_column(folder):
    (folder / "tickets.csv").write_text(TICKETS)
    assert "2 to fit and 2 to test" in invoke("suite build tickets.csv --label team --split part -o built")
    expected = [("fit", "billing"), ("fit", "billing"), ("test", "billing"), ("test", "Sales")]
    assert [(case.part, case.labels["team"]) for case in cases(folder)] == expected
    written = json.loads((folder / "built/questions.json").read_text())
    assert list(written["team"]["criteria"]) == ["billing", "Sales"]
    assert all(case.request["questions"] == written for case in cases(folder))


def test_several_questions_have_a_column_each_which_may_have_gaps_and_are_stored_once(folder):
    (folder / "tickets.csv").write_text(TICKETS.replace("NO", ""))
    (folder / "two.json").write_text(json.dumps({"team": {"type": "choice"}, "upset": samples.noul("Upset?")}))
    invoke("suite build tickets.csv --question two.json --label upset=angry -o built")
    assert [tuple(case.labels.values()) for case in cases(folder)][2:] == [("billing",), ("Sales", "true")]
    assert (folder / "built/suite.jsonl").read_text().count("Upset?") == 1


@pytest.mark.parametrize(
    ("old", "new", "flags", "reason"),
    [
        ("val", "later", "--label team --split part", "line 3: the part 'later' is none of"),
        ("Sales", "", "--label team", "line 5: the label is empty"),
        ("test", "val", "--label team --split part --rows 1 --seed 1", "no chosen row has test"),
        ("NO", "maybe", "--question two.json", "line 4, column 'angry': the label 'maybe' is none of"),
        ("", "", "--question two.json --label team", "should be QUESTION=COLUMN"),
        ("", "", "--label text", "would read the answer"),
    ],
)
def test_a_mistake_in_the_columns_names_its_cause(folder, old, new, flags, reason):
    (folder / "tickets.csv").write_text(TICKETS.replace("TEST", "test").replace(old, new))
    team = TEAM | {"criteria": {"billing": None, "sales": None}}
    (folder / "two.json").write_text(json.dumps({"team": team, "angry": samples.noul()}))
    with pytest.raises(SaysoError, match=reason):
        invoke(f"suite build tickets.csv {flags} -o built")
