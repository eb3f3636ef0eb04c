"""Tells whether a file's quotes enclose cells, as a spreadsheet writes them, or are text, as a script does."""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import TextIO

from sayso.core.arguments import argument
from sayso.data.tables import readers
from sayso.data.tables.header import Reading
from sayso.data.tables.readers import Record, UnreadableError

# A cell's start as a spreadsheet writes it. The group is its closing quote, if that is on the same line.
_QUOTED = re.compile(r'"(?:[^"]++|"")*+("?)')
_TAB = re.compile(r"\S *\t")


def records(text: TextIO, header: Reading, delimiter: str, *, is_csv: bool) -> Iterator[Record]:
    """Yields the records below the header. Raises at a cell that is likely several rows, joined by stray quotes."""
    # CSV is quoted by definition, so it is in doubt only if every line could be a row.
    is_doubtful_csv = is_csv and header.width > 1 and _may_be_plain(text, header, delimiter)
    is_quoted = is_csv or _is_quoted(text, header, delimiter)
    # In prose, a delimiter has a space or a line's end after it, unless it is a number's comma.
    between_cells = re.compile(r",[^\s\d]|\D,\S" if delimiter == "," else rf"{re.escape(delimiter)}\S")
    for line, cells in readers.below(text, header.line, delimiter, quoting=is_quoted):
        for cell in (cell for cell in cells if "\n" in cell):
            # Whatever writes quotes also writes every cell of a row. A tab that only indents a line is no sign.
            is_tsv_rows = delimiter == "\t" and header.width > 1 and (len(cells) < header.width or _TAB.search(cell))
            if is_tsv_rows or (is_doubtful_csv and between_cells.search(cell)):
                raise _doubt(line)
        yield line, cells


def _is_quoted(text: TextIO, header: Reading, delimiter: str) -> bool:
    """Reads the whole TSV file, because a row far down may be the only sign. Raises if rows depend on a guess."""
    if not _may_be_plain(text, header, delimiter):
        return True
    has_stray_quote, left_open = False, None
    # The columns with a cell that has no need of its quotes, and those with words that are not in quotes.
    needless: set[int] = set()
    bare: set[int] = set()
    for number, line in _lines(text, header):
        for at, cell in enumerate(line.rstrip("\n").split(delimiter)):
            if not (quoted := _QUOTED.fullmatch(cell)):
                has_stray_quote = has_stray_quote or '"' in cell
                bare.update([at] if " " in cell else [])
            elif not quoted[1]:
                left_open = left_open or number
            elif '"' in (inside := cell[1:-1]):
                return True
            elif inside and inside == inside.strip() and not re.search("[,;'\t]", inside):
                needless.add(at)
    if not left_open:
        return not (has_stray_quote or needless & bare)
    try:
        deque(readers.below(text, header.line, delimiter), maxlen=0)
    except readers.BrokenQuotesError:
        return False
    raise _doubt(left_open)


def _lines(text: TextIO, header: Reading) -> Iterator[tuple[int, str]]:
    return itertools.islice(enumerate(readers.lines(text), 1), header.line - 1, None)


def _may_be_plain(text: TextIO, header: Reading, delimiter: str) -> bool:
    """Says whether a cell below the header starts with a quote, while each line has the cells of one row."""
    has_quote = False
    for number, line in _lines(text, header):
        if line.strip() and not header.width <= line.count(delimiter) + 1 <= len(header.cells):
            return False
        if line.startswith('"') or f'{delimiter}"' in line:
            if number == header.line:
                return False
            has_quote = True
    return has_quote


def _doubt(line: int) -> UnreadableError:
    return UnreadableError(
        f"its quotes are broken, or they join several lines into one cell. Give {argument('quoting', False)} if each "
        f"line is a row and quotes are text, or {argument('quoting', True)} if they enclose cells",
        f"line {line}",
    )
