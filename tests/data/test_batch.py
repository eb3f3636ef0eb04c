import csv
import datetime
import json

import pyarrow
import pytest
from pyarrow.parquet import read_table, write_table

from sayso import Client, SaysoError
from sayso.data import jobs
from sayso.data.store import open_store
from sayso.data.tables import writers
from sayso.errors import DataError
from tests import samples
from tests.tickets import ROWS, TEAM, TEAMS, invoke, kill_midway, leaning, lines, saved_rows


@pytest.fixture
def batch(folder, server):
    return lambda more: invoke(f"batch --question team.json --url {server.url} {more}")


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_every_row_is_written_in_order_and_one_that_fails_with_its_reason(folder, server, batch):
    (folder / "in.csv").write_text("id;text\n007;for billing\nb;\nc;refused\nd;one;two\ne;for other\n")
    server.fault = lambda state: 400 * (state == "refused")
    assert "5 rows, of which 3 failed" in batch("in.csv -o out.csv")
    rows = table(folder / "out.csv")
    assert [row["id"] for row in rows] == ["007", *"bcde"]
    assert [float(rows[0][f"team[{team}]"]) for team in TEAMS] == leaning("for billing", TEAMS)
    reasons = ["", "line 3: 'text' is empty", "Not this one", "line 5: it has 3 cells", ""]
    for row, reason in zip(rows, reasons, strict=True):
        assert reason in row["error"] and bool(row["error"]) == bool(reason) != bool(row["team"])
    with pytest.raises(DataError, match="exists"):
        batch("in.csv -o out.csv")


def test_a_state_that_json_cannot_hold_fails_alone(folder, batch):
    (folder / "in.jsonl").write_text('{"text": {"a": 1e999}}\n{"text": "\\ud800"}\n{"text": "fine"}\n')
    assert "3 rows, of which 2 failed" in batch("in.jsonl -o out.jsonl")


def test_parquet_columns_become_the_state_and_ids_keep_their_type(folder, server, batch):
    row = {"key": 2**60 + 1, "subject": b"Hi", "day": datetime.date(2026, 1, 2), "secret": "not sent"}
    write_table(pyarrow.Table.from_pylist([row]), folder / "in.parquet")
    batch("in.parquet --text subject --text day --id key -o out.jsonl")
    [written], [state] = lines(folder / "out.jsonl"), server.states
    assert (written["key"], state) == (2**60 + 1, {"subject": "Hi", "day": "2026-01-02"})
    assert list(written["answers"]["team"]["probabilities"].values()) == leaning(state, TEAMS)


def test_no_cell_of_a_csv_is_a_formula(folder, batch):
    ids = ["=1+1", "+1", "-A1", "@SUM(A1)", " =1", "\tA", "\uff1d1", "a;=1", "-5"]
    (folder / "in.jsonl").write_text("\n".join(json.dumps({"id": name, "text": "x"}) for name in ids))
    (folder / "team.json").write_text(json.dumps({"=q": {"type": "choice", "criteria": {"=cmd()": None}}}))
    batch("in.jsonl -o out.csv")
    rows = table(folder / "out.csv")
    assert [row["id"] for row in rows] == [*(f"'{name}" for name in ids[:7]), "a;'=1", "-5"]
    assert rows[0]["'=q"] == "'=cmd()"


def written_ids(folder, batch, ids):
    (folder / "in.jsonl").write_text("\n".join(json.dumps({"id": name, "text": "x"}) for name in ids))
    batch("in.jsonl -o out.csv")
    return [row["id"] for row in table(folder / "out.csv")]


def test_ordinary_text_inside_a_cell_of_a_csv_stays_as_it_was(folder, batch):
    ids = [
        "Steps:\n- open\n- click (twice)!",
        "Steps:\r\n  - open\r\n  + close",
        "Hi\n@ann, see this\n-- \nBo\n+44 20 7946 0000",
        "Title\n=====\n=> next",
        "low; -5 degrees\t+3",
        "It calls f(x); - then stops",
    ]
    assert written_ids(folder, batch, ids) == ids


def test_what_could_run_after_a_cell_is_split_is_still_escaped(folder, batch):
    escaped = [
        "a\n'=A1",
        "a\r'- HYPERLINK(A1)\n- open",
        "a\n'-2+3+cmd|' /C calc'!A0",
        "a;'@SUM(A1)",
        "a;'+\tcmd|x!A0",
        "a\n' \"==SUM(A1)",
        "a\n'-1&",
    ]
    ids = [text.replace("'", "", 1) for text in escaped]
    assert written_ids(folder, batch, ids) == escaped


def test_columns_that_repeat_a_name_are_numbered_and_all_kept(folder, batch):
    (folder / "in.csv").write_text("Summary,Labels,Labels,Labels.1,Labels,id,id\nRefund,a,b,c,d,1,2\nLate,a,,,,3,4\n")
    batch("in.csv --text Summary --keep-columns -o out.csv")
    first, second = (list(row.items())[:7] for row in table(folder / "out.csv"))
    assert [name for name, _ in first] == ["Summary", "Labels", "Labels.2", "Labels.1", "Labels.3", "id", "id.1"]
    assert [cell for _, cell in first + second] == ["Refund", *"abcd12", "Late", "a", "", "", "", "3", "4"]
    with pytest.raises(DataError, match="two columns are named 'Labels'"):
        batch("in.csv --text Labels -o other.csv")


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_batch_that_is_killed_and_resumed_is_the_same_as_an_unbroken_one(folder, server, batch, name):
    batch(f"rows.csv -o whole-{name}")
    command = f"batch rows.csv --question team.json --url {server.url} -o {name}"
    partial, store = folder / f"{name}.partial", folder / f"{name}.answers"
    is_held = name == "out.parquet"
    kill_midway(command, server, lambda at: at >= 30, lambda: saved_rows(store) and (is_held or partial.stat().st_size))
    assert not (folder / name).exists() and b"ticket" not in (folder / f"{name}.answers").read_bytes()
    server.states.clear()
    batch(f"rows.csv -o {name}")
    assert (folder / name).read_bytes() == (folder / f"whole-{name}").read_bytes()
    assert ROWS[0][0] not in server.states and [path.name for path in folder.glob("out*")] == [name]


@pytest.mark.parametrize("other", ["--text label", "--question other.json", "a newer model"])
def test_rows_that_were_kept_for_another_input_question_or_model_are_not_used(folder, server, batch, other):
    (folder / "other.json").write_text(json.dumps({"team": TEAM | {"instructions": "Who else?"}}))
    server.fault = lambda state: 401 * (state == ROWS[30][0])
    with pytest.raises(SaysoError, match="401"):
        batch("rows.csv -o out.csv")
    server.fault, server.probabilities = lambda state: None, lambda state, options: [1, 0, 0]
    server.model, flags = ("newer", "") if other == "a newer model" else (server.model, other)
    batch(f"rows.csv {flags} -o out.csv")
    assert [row["team[billing]"] for row in table(folder / "out.csv")] == ["1.0"] * 60


def test_few_rows_that_need_no_asking_wait_behind_one_that_does(server, monkeypatch):
    monkeypatch.setattr(jobs, "_MAX_WAITING", 10)
    read = []

    def rows():
        for row in range(300):
            read.append(row)
            yield row, DataError("empty") if row % 100 else {"state": f"{row}", "questions": {"team": TEAM}}

    with Client(server.url) as client, open_store(None, "answers") as store:
        found = jobs.decide_rows(jobs.PinnedDecider.of(client), rows(), 300, store)
        seen = [(row, isinstance(result, DataError), len(read) - row <= 12) for row, result in found]
    assert seen == [(row, bool(row % 100), True) for row in range(300)]


def test_two_commands_never_write_one_output(folder, batch):
    with open_store(folder / "out.csv.answers", "answers"), pytest.raises(DataError, match="Another command"):
        batch("rows.csv -o out.csv")


def test_a_score_has_its_levels_name_and_every_column_can_be_kept(folder, batch):
    (folder / "in.csv").write_text(",Text,channel\n0,it is a 2,chat\n1,,email\n")
    (folder / "team.json").write_text(json.dumps({"q": samples.score(["low", "medium", "high"])}))
    batch("in.csv --keep-columns -o out.csv")
    decided, failed = table(folder / "out.csv")
    assert list(decided.items())[:5] == [
        ("column 1", "0"),
        ("Text", "it is a 2"),
        ("channel", "chat"),
        ("q", "2"),
        ("q.level", "high"),
    ]
    assert (failed["channel"], failed["q.level"], failed["error"]) == ("email", "", "line 3: 'text' is empty")


def test_parquet_has_the_values_of_csv_and_a_type_for_each_column_that_fits_all_its_cells(folder, batch):
    rows = [
        {"text": "for billing", "whole": 2**60, "real": 1, "mixed": 1, "huge": 2**60},
        {"text": "", "whole": 1, "real": 0.5, "mixed": "a", "huge": 0.5, "late": {"a": True}},
    ]
    (folder / "in.json").write_text(json.dumps(rows))
    batch("in.json --keep-columns -o out.parquet")
    batch("in.json --keep-columns -o out.csv")
    written, [decided, _] = read_table(folder / "out.parquet").to_pydict(), table(folder / "out.csv")
    assert list(written) == list(decided)
    assert [written[name] for name in ("whole", "real", "mixed", "huge", "late")] == [
        [2**60, 1],
        [1.0, 0.5],
        ["1", "a"],
        [str(2**60), "0.5"],
        [None, '{"a": true}'],
    ]
    assert (written["team"], written["team[other]"]) == ([decided["team"], None], [float(decided["team[other]"]), None])
    assert sorted(path.name for path in folder.glob("out*")) == ["out.csv", "out.parquet"]


def test_parquet_columns_pass_through_with_their_own_types(folder, batch, monkeypatch):
    monkeypatch.setattr(writers, "GROUP_BYTES", 70)
    source = pyarrow.table(
        {
            "text": [f"row {index}" for index in range(300)],
            "at": [datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC) + datetime.timedelta(i) for i in range(300)],
            "tags": [[index, None] for index in range(300)],
            "kind": pyarrow.array("abc" * 100).dictionary_encode(),
        }
    )
    write_table(source, folder / "in.parquet", row_group_size=128)
    batch("in.parquet --keep-columns -o out.parquet")
    written, source = read_table(folder / "out.parquet"), read_table(folder / "in.parquet")
    assert (written.select(range(4)).to_pylist(), written.schema.types[:4]) == (source.to_pylist(), source.schema.types)
    assert written["team[other]"].to_pylist() == [leaning(text, TEAMS)[2] for text in source["text"].to_pylist()]


CHANGES = {
    "rewritten in place": lambda path, text: path.write_text(text.replace("ticket", "TICKET")),
    "cut short": lambda path, text: path.write_text(text[: len(text) // 2]),
    "added to": lambda path, text: path.write_text(f"{text}one more,other\n"),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("at", [30, 59])
def test_an_input_that_changes_stops_the_batch_with_its_rows_kept(folder, server, batch, change, at):
    path = folder / "rows.csv"
    path.write_text(original := path.read_text().replace("ticket", "ticket" + " of some length" * 100))
    batch("rows.csv -o whole.jsonl")
    whole = (folder / "whole.jsonl").read_bytes()
    server.fault = lambda state: f" {at} for" in state and change(path, original) and None
    with pytest.raises(DataError, match=r"rows\.csv: it has changed"):
        batch("rows.csv --concurrency 1 -o out.jsonl")
    kept = (folder / "out.jsonl.partial").read_bytes()
    assert kept.count(b"\n") >= at and whole.startswith(kept) and not (folder / "out.jsonl").exists()

    path.write_text(original)
    server.fault = lambda state: None
    batch("rows.csv -o out.jsonl")
    assert (folder / "out.jsonl").read_bytes() == whole


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_output_that_appears_meanwhile_is_left_alone_and_the_rows_are_kept(folder, server, batch, name):
    server.fault = lambda state: state == ROWS[30][0] and (folder / name).write_text("Somebody's work") and None
    with pytest.raises(DataError, match=f"{name} has appeared"):
        batch(f"rows.csv -o {name}")
    assert (folder / name).read_text() == "Somebody's work"
    (folder / name).unlink()
    server.fault = lambda state: None
    server.states.clear()
    assert "60 rows, of which 0 failed" in batch(f"rows.csv -o {name}") and ROWS[0][0] not in server.states


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"q": {"type": "noul", "instruction": "Is it?"}}, "instruction"),
        ({"type": "noul", "instructions": "Is it?", "threshold": 0.9}, "threshold"),
        ({"q": samples.noul(), "comment": "Mine"}, "comment"),
        ({"q": {"type": "noul", "criteria": {"true": "So", "False": "Not so"}}}, "False"),
        ({"state": "", "questions": {"q": samples.noul()}, "images": []}, "images"),
    ],
)
def test_an_unknown_key_in_a_question_file_is_named(folder, batch, content, key):
    (folder / "team.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=rf"\b{key}\b"):
        batch("rows.csv -o out.csv")
