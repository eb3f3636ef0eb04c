import datetime
import json
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from sayso.data.tables.table import Frame, Table, Wanted
from sayso.errors import DataError
from tests.data.tables.test_parquet_reader import CLASSES, VALUES

DAY = datetime.datetime(2026, 2, 3, 4, 5, 6)
PANDAS = pd.DataFrame(
    {
        "text": ["a", None, "c"],
        "objects": pd.Series(["a", float("nan"), None], dtype=object),
        "category": pd.Categorical(["x", None, "y"]),
        "count": pd.array([1, pd.NA, 3], "Int64"),
        "share": pd.Series([0.1, None, 2], dtype="float32"),
        "day": pd.to_datetime([DAY, None, DAY]).as_unit("s"),
        "zoned": pd.to_datetime([DAY, None, DAY]).tz_localize("Europe/Paris"),
        "wait": pd.to_timedelta(["1h", None, "2D"]),
        "month": pd.PeriodIndex(["2026-02", None, "2026-03"], freq="M"),
        "tags": [["a"], [], None],
        "id": ["p", "q", "r"],
    }
).set_index("id")
POLARS = pl.DataFrame(
    {
        "text": ["a", None, "c"],
        "category": pl.Series(["x", None, "y"], dtype=pl.Categorical),
        "enum": pl.Series(["x", None, "y"], dtype=pl.Enum(["y", "x"])),
        "share": pl.Series([0.1, float("nan"), None], dtype=pl.Float32),
        "day": [DAY.date(), None, DAY.date()],
        "price": [Decimal("1.50"), None, Decimal(2)],
        "nothing": [None] * 3,
        "nested": [{"tags": ["a"]}, None, {"tags": []}],
    }
)


def column(frame):
    return [row.cells["text"] for row in Frame(frame).rows(Wanted(["text"]))]


@pytest.mark.parametrize(
    ("frame", "save"),
    [(PANDAS, pd.DataFrame.to_parquet), (POLARS, pl.DataFrame.write_parquet), (pa.table(PANDAS), write_table)],
    ids=["pandas", "polars", "arrow"],
)
@pytest.mark.parametrize("wanted", [Wanted(["Text", "share"], ["id"]), Wanted(["text"], whole=True)])
def test_a_frame_is_read_as_the_same_table_in_parquet_is(folder, frame, save, wanted):
    save(frame, "in.parquet")
    rows = list(Frame(frame).rows(wanted))
    assert rows == list(Table(Path("in.parquet")).rows(wanted))
    assert [row.whole["share"] for row in rows[:2]] == [0.1, None]


@pytest.mark.parametrize(("array", "expected"), VALUES.values(), ids=VALUES)
def test_a_value_is_read_as_a_person_would_write_it(array, expected):
    assert column(pa.table({"text": array})) == expected


def test_a_frame_of_many_batches_keeps_its_order():
    texts = [f"row {at}" for at in range(700)]
    assert column(pl.concat([pl.DataFrame({"text": texts[:300]}), pl.DataFrame({"text": texts[300:]})])) == texts


def test_columns_that_are_not_asked_for_may_hold_anything():
    others = {"mixed": [1, "x"], 7: [object(), None], "complex": [1j, 2j], "sparse": pd.arrays.SparseArray([1, 0])}
    assert column(pd.DataFrame({"text": ["a", "b"], **others}, index=[1, "x"])) == ["a", "b"]


def test_an_arrow_table_from_datasets_keeps_the_names_of_its_classes():
    metadata = {"huggingface": json.dumps({"info": {"features": {"text": CLASSES}}})}
    assert column(pa.table({"text": [2, 0], "other": [1, 2]}, metadata=metadata)) == ["login", "billing"]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"text": [1, "x"]}), "column text .* Give its cells one type"),
        (pd.DataFrame({"body": ["a"]}), "no column named 'text'; it has 'body'"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns have one name .*'text'"),
        (pd.DataFrame({("text", "first"): ["a"]}), "no column named 'text'; it has .*first"),
        (pl.LazyFrame({"text": ["a"]}), "this is a LazyFrame. Give a pandas or Polars DataFrame"),
        (pd.Series(["a"]), "this is a Series"),
    ],
)
def test_what_cannot_be_read_is_named(frame, message):
    with pytest.raises(DataError, match=message):
        column(frame)
