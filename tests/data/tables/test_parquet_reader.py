import json
from decimal import Decimal
from pathlib import Path

import numpy
import pyarrow as pa
import pytest
from pyarrow.parquet import read_table, write_table

from sayso.data.tables.table import Table, Wanted
from sayso.errors import DataError
from tests import samples
from tests.data.suites.test_labels import built
from tests.tickets import invoke

CLASSES = {"names": ["billing", "shipping", "login"], "_type": "ClassLabel"}


def write(columns, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    write_table(pa.table(columns, metadata=metadata if features else None), "in.parquet")


def read():
    return [row.cells["text"] for row in Table(Path("in.parquet")).rows(Wanted(["text"]))]


VALUES = {
    "durations": (pa.array([3600 * 10**6, None, -1500_000], pa.duration("us")), ["1:00:00", None, "-0:00:01.5"]),
    "nanoseconds": (pa.array([2 * 86400 * 10**9 + 1], pa.duration("ns")), ["2 days, 0:00:00.000000001"]),
    "float32": (pa.array([0.1, None, float("nan"), -float("inf")], pa.float32()), [0.1, None, None, "-Infinity"]),
    "float16": (pa.array(numpy.array([0.1], "float16")), [0.1]),
    "float64": (pa.array([0.1 + 0.2]), [0.1 + 0.2]),
    "decimals": (pa.array([Decimal("1e-8"), Decimal(0)], pa.decimal128(12, 8)), ["0.00000001", "0.00000000"]),
    "times": (pa.array([3600 * 10**9, 10**8], pa.time64("ns")), ["01:00:00", "00:00:00.100000000"]),
    "timestamps": (pa.array([86400 * 10**9], pa.timestamp("ns", "UTC")), ["1970-01-02 00:00:00Z"]),
    "a list": (pa.array([[0.1, None], None, []], pa.list_(pa.float32())), [[0.1, None], None, []]),
    "a list of one size": (pa.array([[0.1], [0.2]], pa.list_(pa.float32(), 1)), [[0.1], [0.2]]),
    "a list of timestamps": (pa.array([[1]], pa.list_(pa.timestamp("ns"))), [["1970-01-01 00:00:00.000000001"]]),
    "a struct": (
        pa.array([{"p": 0.1, "t": 60}, None], pa.struct({"p": pa.float32(), "t": pa.duration("s")})),
        [{"p": 0.1, "t": "0:01:00"}, None],
    ),
    "a map": (pa.array([[("a", 0.1)], []], pa.map_(pa.string(), pa.float32())), [[["a", 0.1]], []]),
    "a tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(numpy.full((1, 2), 0.1, "float32")), [[0.1, 0.1]]),
    "categories": (pa.array(["a", None, "a"]).dictionary_encode(), ["a", None, "a"]),
}


@pytest.mark.parametrize(("array", "expected"), VALUES.values(), ids=VALUES)
def test_a_value_is_read_as_a_person_would_write_it(folder, array, expected):
    write({"text": array})
    assert read() == expected


@pytest.mark.parametrize(("frequency", "count", "text"), [("M", 673, "2026-02"), ("Q-DEC", 225, "2026Q2")])
def test_a_period_of_pandas_is_read_as_its_name(folder, frequency, count, text):
    noted = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": json.dumps({"freq": frequency})}
    write_table(pa.table([[count]], schema=pa.schema([pa.field("text", pa.int64(), metadata=noted)])), "in.parquet")
    assert read() == [text]


@pytest.mark.parametrize(
    ("cell", "feature", "expected"),
    [
        (2, CLASSES, "login"),
        ([2, 0], {"feature": CLASSES, "_type": "List"}, ["login", "billing"]),
        ([2], [CLASSES], ["login"]),
        ({"team": 1, "size": 1}, {"team": CLASSES, "size": {"_type": "Value"}}, {"team": "shipping", "size": 1}),
        ({"team": [1]}, {"feature": {"team": CLASSES}, "_type": "Sequence"}, {"team": ["shipping"]}),
    ],
)
def test_a_class_label_in_a_state_is_its_name(folder, cell, feature, expected):
    write({"text": [cell]}, text=feature)
    assert read() == [expected]


@pytest.mark.parametrize(
    ("labels", "feature"), [([0, -1, 2, 1], CLASSES), ([[0], [], [2], [1]], {"feature": CLASSES, "_type": "Sequence"})]
)
def test_class_labels_give_the_options_and_minus_one_is_no_label(folder, labels, feature):
    write({"text": list("abcd"), "label": labels}, label=feature)
    options, found, said = built("in.parquet")
    assert (options, found) == (["billing", "login", "shipping"], {"a": "billing", "c": "login", "d": "shipping"})
    assert "they have no label: 1." in said


def test_a_question_that_knows_none_of_the_names_takes_the_numbers_and_says_so(folder):
    write({"text": ["a", "b"], "label": [0, 1]}, label={"names": ["neg", "pos"], "_type": "ClassLabel"})
    Path("label.json").write_text(json.dumps(samples.noul()))
    _, found, said = built("in.parquet", "--question label.json")
    assert found == {"a": "false", "b": "true"} and "'pos' is read as 'true', because its number is 1" in said


def test_a_class_labels_name_wins_over_its_number(folder):
    write({"text": ["a", "b"], "label": [0, 1]}, label={"names": ["yes", "no"], "_type": "ClassLabel"})
    Path("label.json").write_text(json.dumps(samples.noul()))
    assert built("in.parquet", "--question label.json")[1] == {"a": "true", "b": "false"}


def test_a_number_without_a_name_is_refused(folder):
    write({"text": [-2]}, text=CLASSES)
    with pytest.raises(DataError, match="a ClassLabel is -2, and its column has 3 names"):
        read()


def test_a_batch_passes_class_labels_through_with_their_names(folder, server):
    write({"text": ["a", "b"], "label": [2, 0]}, label=CLASSES)
    invoke(f"batch in.parquet --keep-columns --question team.json --url {server.url} -o out.parquet")
    assert read_table("out.parquet")["label"].to_pylist() == [2, 0]
    assert built("out.parquet")[1] == {"a": "login", "b": "billing"}
