import asyncio
import csv
import datetime
import json

import pyarrow
import pytest
from pyarrow.parquet import write_table

from sayso.errors import DataError
from sayso.evaluation import pacing
from tests.evaluation.parts import ROWS, TEAMS, invoke, kill_midway, leaning, lines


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


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_batch_that_is_killed_and_resumed_is_the_same_as_an_unbroken_one(folder, server, batch, name):
    batch(f"rows.csv -o whole-{name}")
    command = f"batch rows.csv --question team.json --url {server.url} -o {name}"
    kill_midway(command, server, lambda number: number >= 30, (folder / f"{name}.progress").exists)
    assert not (folder / name).exists()
    with pytest.raises(DataError, match="another input, question or model"):
        batch(f"rows.csv --text label -o {name}")
    server.states.clear()
    batch(f"rows.csv -o {name}")
    assert (folder / name).read_bytes() == (folder / f"whole-{name}").read_bytes()
    assert ROWS[0][0] not in server.states and [path.name for path in folder.glob("out*")] == [name]


async def test_requests_in_flight_grow_with_the_replicas_and_few_rows_are_read_ahead():
    pace, kept, ahead, running, most = pacing.Pace(None), [], [], set(), 0

    def rows():
        for row in range(3000):
            ahead.append(row - len(kept))
            yield row

    async def ask(row):
        nonlocal most
        async with pace.turn():
            running.add(row)
            most = max(most, len(running))
            await asyncio.sleep(0.02 * (1 + row % 3))
            running.remove(row)
        pace.answered(f"replica {row % 2}")
        return row

    await pacing.in_order(rows(), ask, kept.append, pace)
    assert kept == list(range(3000)) and pacing.PER_REPLICA < most <= 2 * pacing.PER_REPLICA and max(ahead) <= 512
