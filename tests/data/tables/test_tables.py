"""Files as people save them."""

import datetime
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow.parquet import write_table

from sayso.data.tables import readers
from sayso.data.tables.table import Table, Wanted
from sayso.errors import DataError
from tests import samples
from tests.tickets import TEAM, invoke, lines

CLEAN = 'text,label\n"Charged twice, café",billing\nWhere is it?,shipping\n"She said ""hi""\nand left",other\n'
ROWS = [
    {"text": "Charged twice, café", "label": "billing"},
    {"text": "Where is it?", "label": "shipping"},
    {"text": 'She said "hi"\nand left', "label": "other"},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def delimited(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"twice{delimiter}", "twice,")


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def edited(archive, pattern, replacement):
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(pattern, replacement, old.read(name)))
    return file.getvalue()


CELLS = [["text", "label"], *(list(row.values()) for row in ROWS)]


def built(content, name="data.csv", question=TEAM, flags=""):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    Path("q.json").write_text(json.dumps(question))
    invoke(f"suite build {name} --question q.json -o out {flags}")
    cases = sorted(lines(Path("out/suite.jsonl")), key=lambda case: case["index"])
    assert [case["index"] for case in cases] == list(range(len(cases)))
    return [{"text": case["request"]["state"], "label": case["labels"]["q"]} for case in cases]


SAME = {
    "clean": CLEAN,
    "semicolons": delimited(";"),
    "tabs": delimited("\t"),
    "a BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": delimited("\t").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "a title": f"Tickets, March\n\n{CLEAN}",
    "Excel's hint": f"sep=;\n{delimited(';')}",
    "empty rows": CLEAN.replace("billing\n", "billing\n\n,\n  \n") + ",\n\n",
    "another case": CLEAN.replace("billing", " Billing ").replace("text,label", "TEXT, Label"),
    "two files joined": CLEAN.replace("Where", "\ufefftext,label\nWhere"),
    "no last line end": CLEAN.rstrip(),
    "an empty column": CLEAN.replace("label\n", "label,\n").replace("ing\n", "ing,\n"),
    "JSON Lines": JSONL,
    "JSON Lines from Windows": f"\n{JSONL}\n".replace("\n", "\r\n").encode("utf-16"),
    "a title with a stray quote": f'"Tickets\n{CLEAN}',
    "a JSON array": json.dumps(ROWS),
    "an indented JSON array from Windows": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(JSONL[:20].encode()) + gzip.compress(JSONL[20:].encode()),
    "a workbook": workbook(Tickets=CELLS),
    "a workbook with notes and a title": workbook(Notes=[["Hi"]], Tickets=[["Text"], [], *([None, *r] for r in CELLS)]),
    "a workbook that understates its size": edited(workbook(Tickets=CELLS), b'ref="A1:B4"', b'ref="A1:A2"'),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_gives_the_same_rows_however_it_was_saved(folder, content):
    assert built(content) == ROWS


def test_parquet_and_a_named_encoding_do_too(folder):
    write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    assert built(Path("rows.parquet").read_bytes(), "data.parquet") == ROWS
    Path("out/manifest.json").unlink()
    assert built(CLEAN.encode("cp1252"), flags="--encoding cp1252") == ROWS


def test_named_columns_become_an_object(folder):
    rows = built("team,subject,body\nbilling,Hi,Twice\n", flags="--text subject --text body --label team")
    assert rows == [{"text": {"subject": "Hi", "body": "Twice"}, "label": "billing"}]


@pytest.mark.parametrize(
    ("question", "cells", "labels"),
    [
        (samples.noul(), "Yes TRUE 1 y 1.0 no False 0", ["true"] * 5 + ["false"] * 3),
        (samples.score(), "low HIGH 1", ["0", "2", "1"]),
        (samples.score(["1", "2", "3"]), "1 3", ["0", "2"]),
        (samples.score(["1 star", "2 stars", "3 stars"]), "1 2", ["0", "1"]),
        ({"type": "choice", "criteria": {"Yes": None, "No": None}}, "true 0", ["Yes", "No"]),
    ],
)
def test_a_label_is_read_in_its_usual_spellings(folder, question, cells, labels):
    content = "text,label\n" + "".join(f"row,{cell}\n" for cell in cells.split())
    assert [row["label"] for row in built(content, question=question)] == labels


REFUSED = {
    "an unknown label": (f"{CLEAN}Hi,sales\n", "line 6: the label 'sales' is none of 'billing'"),
    "no label": (f"{CLEAN}Hi,\n", "line 6: the label is empty"),
    "no text": (f"{CLEAN},other\n", "line 6: 'text' is empty"),
    "a bare comma": (f"{CLEAN}Hi, you,other\n", "line 6: it has 3 cells, and the header has 2"),
    "a bare comma before an empty cell": ("label,text,notes\nother,Hi, you,\n", "line 2: it has 4 cells"),
    "a bare comma under no name": ("label,text,\nother,Hi, you\n", "line 2: it has 3 cells"),
    "a quote that swallows rows": ('text\tlabel\n"a\tother\nb\tother\n5"\tother\n', "line 2: its quotes are broken"),
    "a title and another header": ("Export, March\nbody,label\n", "no column named 'text'; it has 'body'"),
    "an open quote": (f'{CLEAN}"Hi,other\nMore,other\n', "line 6: its quotes are broken"),
    "another encoding": (CLEAN.encode("cp1252"), "line 2: this is not utf-8.*--encoding"),
    "another header": (CLEAN.replace("text", "body"), "no column named 'text'; it has 'body', 'label'"),
    "a column twice": ("text,label,label\na,other,other\n", "line 1: two columns are named 'label'"),
    "no rows": ("text,label\n", "it has no rows"),
    "nothing": ("", "the file is empty"),
    "a broken workbook": (b"PK\3\4...", "cannot be read as an .xlsx workbook"),
    "a broken sheet": (edited(workbook(Tickets=CELLS), b"</sheetData>", b""), "cannot be read as an .xlsx workbook"),
    "an old workbook": (b"\xd0\xcf\x11\xe0...", "Save it as .xlsx or CSV"),
    "two sheets": (workbook(May=CELLS, June=CELLS), "several sheets have the columns: 'May', 'June'.*--sheet"),
    "gzip that is cut short": (gzip.compress(CLEAN.encode())[:-9], "cannot be read as gzip"),
    "an array that is cut short": (json.dumps(ROWS)[:-1], "Not valid JSON"),
    "two arrays": (json.dumps(ROWS) * 2, "Not valid JSON"),
    "a key twice in an array": (
        '[{"text": "a", "text": "b", "label": "other"}]',
        "row 1: The key 'text' appears twice",
    ),
    "files joined in two orders": (f"{CLEAN}label,text\n", "line 6: this is the header again.*another order"),
    "a broken line": (JSONL + '{"text": \n', "line 4: Not valid JSON"),
    "a key twice": (JSONL + '{"text": "a", "text": "b", "label": "other"}\n', "line 4: The key 'text' appears twice"),
    "a lone surrogate": (JSONL + '{"text": "\\ud800", "label": "other"}\n', "line 4: .*valid Unicode"),
    "broken Parquet": (b"PAR1 and no more", "cannot be read as Parquet"),
}


@pytest.mark.parametrize(("content", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_read_names_the_line_and_the_cause_and_writes_nothing(folder, content, reason):
    with pytest.raises(DataError, match=reason):
        built(content)
    assert not Path("out").exists()


def test_a_sheet_is_chosen_by_name_and_its_cells_read_as_in_a_csv_file(folder):
    day = datetime.datetime(2026, 1, 2)
    cells = [7, 7.0, 0.1 + 0.2, True, day, day.replace(hour=9), " a_x000D_\nb "]
    content = workbook(May=CELLS, June=[CELLS[0], *([cell, "other"] for cell in cells)])
    texts = [row["text"] for row in built(content, "data.xlsx", flags="--sheet june")]
    assert texts == ["7", "7", "0.3", "TRUE", "2026-01-02", "2026-01-02 09:00:00", "a\nb"]
    with pytest.raises(DataError, match="no such sheet; it has 'Sheet', 'May', 'June'"):
        built(content, "data.xlsx", flags="--sheet July")


@pytest.mark.parametrize(("content", "flag"), [(CLEAN, "--sheet"), (JSONL, "--header-line")])
def test_a_flag_that_cannot_apply_is_refused(folder, content, flag):
    with pytest.raises(DataError, match=f"{flag} has no meaning"):
        built(content, "data.jsonl" if content == JSONL else "data.csv", flags=f"{flag} 1")


@pytest.mark.parametrize("form", ["text\n{}\n", '{{"text": "{}"}}\n', '[{{"text": "{}"}}]'])
def test_a_row_over_the_limit_is_refused(folder, monkeypatch, form):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 2**17)
    Path("data").write_text(form.format("x" * 2**19))
    with pytest.raises(DataError, match="a row has over"):
        list(Table(Path("data")).rows(Wanted(["text"])))


def test_a_formula_without_a_saved_value_is_a_problem_and_not_an_empty_cell(folder):
    Path("data.xlsx").write_bytes(workbook(May=[["text", "note"], ["a", "=1+1"], ['=A2&"!"', None]]))
    table = Table(Path("data.xlsx"))
    assert ["no saved value" in (row.problem or "") for row in table.rows(Wanted(["text"]))] == [False, True]
    assert all(row.problem for row in table.rows(Wanted(["text"], whole=True)))


def test_parquet_columns_that_json_cannot_hold_do_not_stop_the_reading(folder):
    write_table(pyarrow.table({"text": ["a"], "blob": [b"\xff"], "ratio": [float("inf")]}), "data.parquet")
    [row] = Table(Path("data.parquet")).rows(Wanted(["text"], whole=True))
    assert (row.whole["blob"].encode(errors="surrogateescape"), row.whole["ratio"]) == (b"\xff", "Infinity")
