"""Tables inside one JSON object. The samples have the shapes that pandas 3 writes."""

import json
from pathlib import Path

import pytest

from sayso.data.tables import readers
from sayso.data.tables.table import Table, Wanted
from sayso.errors import DataError

ROWS = [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]
BY_COLUMNS = {"text": {"0": "a", "1": "b"}, "label": {"0": "x", "1": "y"}}
SHAPES = {
    "columns": BY_COLUMNS,
    "lists": {"text": ["a", "b"], "label": ["x", "y"]},
    "index": {"0": ROWS[0], "1": ROWS[1]},
    "split": {"columns": ["text", "label"], "index": [0, 1], "data": [["a", "x"], ["b", "y"]]},
    "split without an index": {"columns": ["text", "label"], "data": [["a", "x"], ["b", "y"]]},
    "table": {"schema": {"fields": [{"name": "text"}, {"name": "label"}]}, "data": ROWS},
    "an API's page": {"count": 2, "links": [{"next": None}], "results": ROWS},
}


def read(content, name="in.json"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    rows = list(Table(Path(name)).rows(Wanted(["text"], whole=True)))
    assert not any(row.problem for row in rows)
    return [row.whole for row in rows]


@pytest.mark.only(r"^(?!.*jsonl-lists)")
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("indent", "name"), [(None, "in.json"), (2, "in.json"), (None, "in.jsonl")])
def test_every_orientation_gives_the_same_rows(folder, shape, indent, name):
    assert read(json.dumps(shape, indent=indent), name) == ROWS


def test_an_index_of_ids_becomes_a_column_and_a_gap_an_empty_cell(folder):
    assert read({"text": {"T7": "a"}, "label": {"T7": "x"}}) == [{"index": "T7", **ROWS[0]}]
    assert read({"text": {"5": "a", "2": "b"}}) == [{"index": "5", "text": "a"}, {"index": "2", "text": "b"}]
    assert read(BY_COLUMNS | {"label": {"1": "y"}}) == [{"text": "a", "label": None}, ROWS[1]]


@pytest.mark.parametrize("state", [{"subject": "a", "body": "b"}, ["a", "b"]])
def test_a_row_whose_state_is_structured_stays_one_row(folder, state):
    assert read({"text": state}, "in.jsonl") == [{"text": state}]
    assert read(f"{json.dumps({'text': state})}\n" * 2) == [{"text": state}] * 2


REFUSED = {
    "one column or one row": ({"text": {"T1": "a", "T2": "b"}}, r"may be one row, or a table.*\.jsonl"),
    "lists of two lengths": ({"text": ["a", "b"], "label": ["x"]}, "may be one row"),
    "columns beside a title": (BY_COLUMNS | {"title": "March"}, "may be one row"),
    "two tables joined": (f"{json.dumps(BY_COLUMNS)}\n" * 2, "line 1: this is a whole table"),
    "two lists of rows": ({"train": ROWS, "test": ROWS}, "under both 'train' and 'test'"),
    "a short row": ({"columns": ["text", "label"], "data": [["a"]]}, "a list of 2 cells"),
    "an indented file that is cut": (json.dumps(BY_COLUMNS, indent=2)[:-3], "Not valid JSON.*line 9"),
}


@pytest.mark.parametrize(("content", "reason"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_shape_is_refused(folder, content, reason):
    with pytest.raises(DataError, match=reason):
        read(content)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_table_over_the_limit_is_refused_with_a_way_to_save_it(folder, monkeypatch, indent):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 50)
    with pytest.raises(DataError, match=r"50 characters.*lines=True"):
        read(json.dumps(BY_COLUMNS, indent=indent))


@pytest.mark.parametrize("cell", [["hi", "I want a refund"], {"en": "Late", "de": "Spät"}])
def test_the_one_row_of_a_json_lines_file_is_not_taken_for_columns(folder, cell):
    assert [row["text"] for row in read({"text": cell, "title": cell}, "in.jsonl")] == [cell]
