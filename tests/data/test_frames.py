"""`decide_table`, and the manual's recipe for Ray Data."""

import asyncio
import re
import subprocess
import sys
from typing import Literal

import narwhals
import pandas
import polars
import pyarrow
import pytest
from pyarrow.parquet import read_table, write_table
from pydantic import BaseModel, Field

from sayso import Client, Decider
from sayso.data.frames import decide_table
from sayso.errors import DataError
from tests import samples
from tests.commands import ROOT
from tests.tickets import ROWS, TEAM, TEAMS, invoke, leaning

COLUMNS = {"ID": [2**60, 2, 3], "text": ["for billing", None, "for other"], "team": ["a", "b", "c"]}


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.mark.parametrize("kind", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
def test_a_frame_comes_back_as_its_own_kind_with_the_cells_of_a_batch(folder, server, client, kind):
    write_table(pyarrow.table(COLUMNS), "in.parquet")
    invoke(f"batch in.parquet --question team.json --url {server.url} -o out.parquet")
    decided = decide_table(frame := kind(COLUMNS), {"team": TEAM}, client)
    assert type(decided) is type(frame)
    found = narwhals.from_native(decided).to_arrow()
    assert (found.column_names, found.to_pylist()) == ((w := read_table("out.parquet")).column_names, w.to_pylist())
    assert found["error"].to_pylist() == [None, "row 2: 'text' is empty", None]


def test_a_pandas_index_is_kept_and_columns_pass_through_untouched(client):
    frame = pandas.DataFrame({"body": ["for other", "for billing"], 7: [object(), 1]}, index=["z", "z"])
    numbered = decide_table(frame, {"team": TEAM}, client, text="body")
    assert list(numbered.index) == ["z", "z"] and list(numbered["row"]) == [1, 2]
    whole = decide_table(frame, {"team": TEAM}, client, text="body", keep_columns=True)
    assert list(whole.columns[:3]) == ["body", "7", "team"] and list(whole["7"]) == list(frame[7])
    assert list(whole["team[other]"]) == [leaning(text, TEAMS)[2] for text in frame["body"]]
    assert list(frame.columns) == ["body", 7]
    with pytest.raises(DataError, match="two columns named 'body'"):
        decide_table(frame, {"body": TEAM}, client, text="body", keep_columns=True)


def test_a_local_model_decides_a_frame_inside_a_running_loop_and_prints_nothing(llama, capsys):
    class Ticket(BaseModel):
        team: Literal["billing", "shipping"] = Field(description="Who handles this?")

    async def cell():
        return decide_table(frame, Ticket, decider, progress=lambda *call: calls.append(call[1:]))

    frame, calls = polars.DataFrame({"text": [samples.words(4, seed) for seed in range(3)]}), []
    with Decider(llama, engine="transformers") as decider:
        capsys.readouterr()
        decided = asyncio.run(cell())
        expected = [
            each.answers["team"].probabilities["billing"] for each in decider.decide_many(frame["text"], Ticket)
        ]
    assert list(decided["team[billing]"]) == pytest.approx(expected, abs=1e-4)
    assert calls == [(done, 3) for done in range(4)] and capsys.readouterr() == ("", "")


@pytest.mark.long
def test_the_manuals_recipe_for_ray_data_decides_every_row(folder, server):
    (folder / "tickets").mkdir()
    for part in range(3):
        ids = range(part, len(ROWS), 3)
        write_table(pyarrow.table({"id": ids, "text": [ROWS[at][0] for at in ids]}), f"tickets/{part}.parquet")
    [recipe] = re.findall(r"```python\n(import ray\.data.*?)```", (ROOT / "docs/batch.md").read_text(), re.DOTALL)
    program = (
        "from sayso_cluster.launch.local import start_ray\n"
        f"url, questions = {server.url!r}, {{'team': {TEAM!r}}}\n"
        f"with start_ray(cpus=4):\n    exec({recipe!r})"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    found = {row["id"]: row["team[other]"] for row in read_table("decided").to_pylist()}
    assert found == {at: leaning(text, TEAMS)[2] for at, (text, _) in enumerate(ROWS)}
