"""Which line is the header, for a batch: it needs only `text`, which a title or a row may hold too."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso.data.tables.table import Table, Wanted
from sayso.errors import DataError


def texts(content, **options):
    Path("in.csv").write_text(content)
    rows = list(Table(Path("in.csv"), **options).rows(Wanted(["text"], ["id"])))
    assert not any(row.problem for row in rows)
    return [row.cells["text"] for row in rows]


READ = {
    "a title that is the column's name": ('Text\nid,text,kind\n1,"a,\nb",email\n2,c,chat\n', ["a,\nb", "c"]),
    "that title padded by a spreadsheet": ("Text;;\n;;\nnote;text;kind\nx;a;email\n", ["a"]),
    "that title above a header with spaces": ("Text\nid, text\n1, a\n2, b\n", ["a", "b"]),
    "a title with a comma": ("Tickets, March\ntext,notes\na,b\n", ["a"]),
    "a date above the header": ("Exported,2026-01-02\ntext,notes\na,b\n", ["a"]),
    "a title above one column": ("Tickets\n\ntext\na\nb\n", ["a", "b"]),
    "a long title above one column": ("Tickets that were exported on 2026-01-02\ntext\na\n", ["a"]),
    "one column with commas": ("text\nHello, world\nHi, there\n", ["Hello, world", "Hi, there"]),
    "one column with the name after a comma": ("text\nYes, text\nNo\nThanks\n", ["Yes, text", "No", "Thanks"]),
    "one column with numbers": ("text\nI paid 1,000\nI paid 2,000\n", ["I paid 1,000", "I paid 2,000"]),
    "the name as a cell below the header": ("id,text,kind\n1,text,text\nb,c,text\n", ["text", "c"]),
    "a header with years and questions": ("text,2026,Would you buy it from us again?\na,1,no\n", ["a"]),
    "a header cell of two lines": ('id,"Customer\nnote",text\n1,x,a\n', ["a"]),
    "pandas' index": (",text\n0,hello\n1,Text\n", ["hello", "Text"]),
    "a title above pandas' index": ("Text\n,text\n0,hello\n1,bye\n", ["hello", "bye"]),
    "two files joined": ("id,text\n1,a\nID,Text\n2,b\n", ["a", "b"]),
}


@pytest.mark.parametrize(("content", "expected"), READ.values(), ids=READ)
def test_the_header_is_found(folder, content, expected):
    assert texts(content) == expected


REFUSED = {
    "the name only as a cell": (
        "id,body,channel\n1,It broke.,email\n2,Call me.,text\n3,Thanks.,chat\n",
        "no column named 'text'; it has 'id', 'body', 'channel'",
    ),
    "that cell among words": ("name,channel\nann,text\nbo,chat\n", "line 1 .* or line 2 .*`header_line`"),
    "that cell in a double-spaced file": ("body\n\nHello.\n\ntext\n\nBye.\n", "line 1 .* or line 5"),
    "the name inside a quoted cell": ('id,body\n1,"Dear all,\n\ntext\nBye"\n2,Hi\n', "no column named 'text'"),
    "the name after a comma in a cell": ("id;body\n1;Call, text\n2;Hi\n", "no column named 'text'"),
    "the name as a title only": ("Text\nid,body\n1,a\n2,b\n", "line 1 .* or line 2 .*no column named 'text'"),
    "the name in a title of two cells": ("Type,Text\nid,text\n1,a\n", "line 1 .* or line 2"),
    "the name in a narrower title": ("Type,Text\nnote,text,kind\nx,a,chat\n", "line 1 .* or line 2"),
    "the name after a comma in one column": ("text\nI prefer a call, text\nthanks, bye\n", "line 1 .* or line 2"),
    "that row without a space, below others": ("text\nplain one\ncall,text\nthanks,bye\n", "line 1 .* or line 3"),
    "that row at the end": ("text\nplain one\ncall,text\n", "line 1 .* or line 3"),
    "a row that is the same as the header": ("text\nIt broke.\ntext\nThanks.\n", "line 3: .*`header_line=1`"),
}


@pytest.mark.parametrize(("content", "reason"), REFUSED.values(), ids=REFUSED)
def test_a_header_that_is_missing_or_in_doubt_stops_the_reading(folder, content, reason):
    with pytest.raises(DataError, match=reason):
        texts(content)


@pytest.mark.parametrize(
    "names",
    ["No.,channel,body", "#,kind,body", "ticket,,body", "At:,By:,Body:", "2023,2024,kind", "a,b c d e f g h?,i"],
)
def test_a_row_is_not_the_header_however_the_real_one_is_spelt(folder, names):
    with pytest.raises(DataError, match="may be line 1"):
        texts(f"{names}\nT1,text,call me back\nT2,email,bye\n")


def test_the_headers_line_settles_a_doubt(folder):
    assert texts("Type,Text\nid;text\n1;a\n", header_line=2) == ["a"]
    assert texts("text\nIt broke.\ntext\n", header_line=1) == ["It broke.", "text"]
    assert texts("A title.\n" * 500 + "text\na\n", header_line=501) == ["a"]
    with pytest.raises(DataError, match="line 1: there is no column named 'text'; it has 'Tickets'"):
        texts("Tickets\ntext\na\n", header_line=1)


CELLS = st.sampled_from(["text", "Text", "email", "7", "It broke.", '"a\ntext\nb"', '"Hi, text"', '"a;\n\ntext"'])


@given(
    title=st.sampled_from(["", "Text\n", "Text\n\n", "Tickets, March\n", "Export of 2026-01-02\n\n"]),
    name=st.sampled_from(["text", "body"]),
    delimiter=st.sampled_from(",;|"),
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
)
def test_no_row_is_taken_for_the_header_whatever_it_holds(folder, title, name, delimiter, rows):
    table = [("id", name, "channel"), *((str(index), *row) for index, row in enumerate(rows))]
    content = title + "".join(delimiter.join(row) + "\n" for row in table)
    if name == "text":
        assert texts(content) == [text.strip('"') for text, _ in rows]
    else:
        with pytest.raises(DataError):
            texts(content)
