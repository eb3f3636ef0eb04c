"""Quotes in a file, which enclose cells if a spreadsheet wrote it and are text if a script did."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso.data.tables.table import Table, Wanted
from sayso.errors import DataError
from tests.tickets import invoke, lines

OPEN_AND_CLOSED = ['"Next day delivery took a week.', "Refund it.", 'I ordered the screen in 12"', "Hello."]


def plain(texts, label="\tother"):
    return "text" + "\tlabel" * bool(label) + "\n" + "".join(f"{text}{label}\n" for text in texts)


def read(content, name="in.tsv", **options):
    Path(name).write_text(content)
    rows = list(Table(Path(name), **options).rows(Wanted(["text"])))
    assert not any(row.problem for row in rows)
    return [row.cells["text"] for row in rows]


@pytest.mark.parametrize("label", ["\tother", ""])
@pytest.mark.parametrize(
    "texts",
    [
        ["It is late.", '"Next day" delivery took a week.'],
        ['"Never closed', "It is late."],
        ['"Great, thanks"', 'A 12" screen'],
        ['"Great"', "It is late."],
        ['"Great, thanks"', *["Fine."] * 200, '"Next day" it was not.'],
    ],
)
def test_quotes_that_no_spreadsheet_would_write_are_text(folder, texts, label):
    assert read(plain(texts, label)) == texts


@pytest.mark.parametrize(("name", "label"), [("in.tsv", ""), ("in.txt", ""), ("in.tsv", "\tother")])
def test_quotes_that_may_join_rows_need_the_flag(folder, name, label):
    content = plain(OPEN_AND_CLOSED, label)
    with pytest.raises(DataError, match=r"line 2: .*quoting=False.*quoting=True"):
        read(content, name)
    assert read(content, name, quoting=False) == OPEN_AND_CLOSED
    assert read(content, name, quoting=True) == [f"{label}\n".join(OPEN_AND_CLOSED[:3])[1:-1], "Hello."]


@pytest.mark.parametrize("delimiter", ",;|")
def test_a_csv_file_is_quoted_unless_a_cell_would_join_whole_rows(folder, delimiter):
    with pytest.raises(DataError, match=r"line 2: .*quoting=False"):
        read(plain(OPEN_AND_CLOSED).replace("\t", delimiter), "in.csv")
    for text in (f"Hi{delimiter} you\nBye", f"Hi{delimiter}\nBye", *["1,000\nBye"] * (delimiter == ",")):
        assert read(plain([f'"{text}"'], f"{delimiter}other").replace("\t", delimiter), "in.csv") == [text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.tsv", 'id\ttext\tnote\n1\t"Next day\n2\tfine\n3\tscreen is 15"\n4\tok\n'),
        ("in.tsv", 'id\ttext\tnote\n1\t"Next day\tn\n2\tfine\n3\tscreen is 15"\tn\n4\tok\tn\n'),
        ("in.tsv", 'text\tnote\n"Next day\nfine\nscreen is 15"\nok\tn\n'),
        ("in.csv", 'id|text\n1|"Next day\n2|2 left\n3|3 left, size 15"\n4|ok\n'),
    ],
)
def test_rows_that_lack_their_last_cell_or_start_with_a_digit_are_not_joined_either(folder, name, content):
    with pytest.raises(DataError, match=r"line 2: .*quoting=False"):
        read(content, name)
    assert len(read(content, name, quoting=False)) == 4


def test_a_spreadsheets_cell_may_have_indented_lines(folder):
    assert read('id\ttext\n1\t"Error\n\tat main\nThanks"\n') == ["Error\n\tat main\nThanks"]


def test_both_commands_take_the_flag(folder, server):
    Path("in.tsv").write_text(plain(OPEN_AND_CLOSED))
    invoke(f"batch in.tsv --no-quoting --question team.json --url {server.url} -o out.jsonl")
    invoke("suite build in.tsv --no-quoting --question team.json -o built")
    in_suite = [case["request"]["state"] for case in lines(Path("built/suite.jsonl"))]
    assert sorted(server.states) == sorted(in_suite) == sorted(OPEN_AND_CLOSED)


def test_a_quoted_file_that_is_cut_short_is_not_taken_for_a_plain_one(folder):
    with pytest.raises(DataError, match="line 3: its quotes are broken"):
        read('"label"\t"text"\n"a"\t"One"\n"b"\t"Tw')


@given(
    texts=st.lists(st.text('ab ,"\n\t', min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=4),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    width=st.integers(1, 2),
)
def test_what_a_csv_writer_saves_is_read_rightly_or_refused(folder, texts, quoting, width):
    rows = [("text", "id"), *((text, "7") for text in texts)]
    csv.writer(file := io.StringIO(), delimiter="\t", quoting=quoting).writerows(row[:width] for row in rows)
    expected = [text.strip() for text in texts]
    assert read(file.getvalue(), quoting=True, header_line=1) == expected
    try:
        found = read(file.getvalue(), header_line=1)
    except DataError as error:
        assert "quoting=True" in str(error) and any("\n" in text for text in texts)
    else:
        assert found == expected
