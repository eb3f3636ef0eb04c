"""Reads a file as lines, cells or objects. Finding the columns is left to `table`."""

import csv
import datetime
import gzip
import io
import itertools
import json
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

import ijson

from sayso.core import strict_json
from sayso.core.arguments import argument
from sayso.errors import InvalidRequestError, one_line

# As much as a request's body may hold.
MAX_ROW_CHARACTERS = 2**25
# A workbook keeps its cells' texts in one table, which is read whole.
MAX_WORKBOOK_TEXT_BYTES = 2**30
_CHUNK_CHARACTERS = 2**16
_WORKBOOK_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, LookupError, SyntaxError, TypeError, ValueError)

# The number of a record's first line, counted from 1, and its cells.
Record = tuple[int, list[str]]
# openpyxl reads either the cells' saved values or their formulas, so each sheet is open in both ways.
Sheet = tuple[Any, Any]


class UnreadableError(Exception):
    """Why a file cannot be read, and where, such as "line 7". The caller adds the file's name."""

    def __init__(self, reason: str, place: str | None = None) -> None:
        self.reason, self.place = reason, place


class TooLongError(UnreadableError):
    def __init__(self, place: str) -> None:
        super().__init__(f"a row has over {MAX_ROW_CHARACTERS:,} characters", place)


class BrokenQuotesError(UnreadableError):
    def __init__(self, sign: str, line: int) -> None:
        advice = "Quote the whole cell, and double each quote inside it. If all quotes are text, give"
        super().__init__(f"its quotes are broken ({sign}). {advice} {argument('quoting', False)}", f"line {line}")
        self.line = line


@contextmanager
def reading_as(kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's `errors` into one that names the format."""
    try:
        yield
    except errors as error:
        raise UnreadableError(f"it cannot be read as {kind} ({one_line(error)})") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, reading_as("gzip", gzip.BadGzipFile, EOFError, zlib.error):
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file  # type: ignore[misc]


def open_text(file: IO[bytes], start: bytes, encoding: str | None) -> TextIO:
    try:
        return io.TextIOWrapper(file, encoding or json.detect_encoding(start))
    except LookupError:
        raise UnreadableError(f"{encoding} is not the name of an encoding") from None


def _pieces(text: TextIO, most: int) -> Iterator[str]:
    """Yields the text from its start, in pieces that end with a line or after `most` characters."""
    text.seek(0)
    line = 1
    try:
        for piece in iter(partial(text.readline, most), ""):
            yield piece
            if piece.endswith("\n"):
                line += 1
    except UnicodeError as error:
        # The decoder reads ahead of the lines.
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        reason = f"this is not {text.encoding}. Save it as UTF-8, or give {argument('encoding')}, such as cp1252"
        raise UnreadableError(reason, f"line {line}") from None


def opening(text: TextIO) -> str:
    """Returns the first few characters that are not white space."""
    characters = (c for piece in _pieces(text, 80) for c in "".join(piece.split()) if c != "\ufeff")
    return "".join(itertools.islice(characters, 2))


def lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(_pieces(text, MAX_ROW_CHARACTERS + 1), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise TooLongError(f"line {number}")
        # Files that were joined have a BOM at each one's start.
        yield line.removeprefix("\ufeff")


def delimited(text: Iterable[str], delimiter: str, skipped: int, *, quoting: bool) -> Iterator[Record]:
    """Yields the records that start after the first `skipped` lines. Without `quoting`, a quote is text."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    rest = itertools.islice(text, skipped, None)
    quote = '"' if quoting else None
    reader = csv.reader(rest, delimiter=delimiter, quotechar=quote, strict=True, skipinitialspace=delimiter != "\t")
    line = skipped + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BrokenQuotesError(str(error), line) from None


def below(text: TextIO, header_line: int, delimiter: str, *, quoting: bool = True) -> Iterator[Record]:
    """Yields the records after the header, which may itself take several lines."""
    return itertools.islice(delimited(lines(text), delimiter, header_line - 1, quoting=quoting), 1, None)


def distinct(names: Sequence[str]) -> list[str]:
    """Numbers the columns that repeat a name, as pandas does: Labels, Labels.1, Labels.2."""
    taken, repeats, found = set(names), Counter[str](), []
    for name in names:
        own = name
        while repeats[name] and (own := f"{name}.{repeats[name]}") in taken:
            repeats[name] += 1
        repeats[name] += 1
        taken.add(own)
        found.append(own)
    return found


def json_lines(text: TextIO) -> Iterator[tuple[str, Any]]:
    """Yields each line's place and its value, or the error in it."""
    for number, line in enumerate(lines(text), 1):
        if line.strip():
            try:
                yield f"line {number}", strict_json.parse(line.rstrip().encode(), number)
            except InvalidRequestError as error:
                yield f"line {number}", error


class _UniqueKeys(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise strict_json.duplicate(key)
        super().__setitem__(key, value)


def json_array(text: TextIO) -> Iterator[tuple[str, Any]]:
    """Yields each element's place and its value."""
    found, count, pending = ijson.sendable_list(), 0, 0
    # The backend in C is faster, but it refuses large integers and replaces half of a surrogate pair with a "?".
    parser = ijson.get_backend("python").items_coro(found, "item", map_type=_UniqueKeys, use_float=True)
    try:
        for piece in _pieces(text, _CHUNK_CHARACTERS):
            parser.send(piece.encode())
            pending = 0 if found else pending + len(piece)
            if pending > MAX_ROW_CHARACTERS:
                raise TooLongError(f"row {count + 1}")
            for value in found:
                count += 1
                yield f"row {count}", value
            found.clear()
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise UnreadableError(f"Not valid JSON: {one_line(error)[:200]}", f"row {count + len(found) + 1}") from None
    except InvalidRequestError as error:
        raise UnreadableError(error.problems[0]["msg"], f"row {count + len(found) + 1}") from None
    finally:
        # Left open in the middle of the array, it would print a traceback when it is collected.
        with suppress(ijson.JSONError):
            parser.close()


class Formula(str):
    """Stands for a formula that was saved without its value, as a script saves it."""


@contextmanager
def workbook(file: IO[bytes]) -> Iterator[dict[str, Sheet]]:
    """Yields the sheets of an .xlsx file, by their titles."""
    import openpyxl

    with reading_as("an .xlsx workbook", *_WORKBOOK_ERRORS):
        parts = zipfile.ZipFile(file).infolist()
        if "[Content_Types].xml" not in (part.filename for part in parts):
            raise UnreadableError("this is a zip archive, and not an .xlsx workbook. Unpack it")
        if sum(part.file_size for part in parts if "sharedStrings" in part.filename) > MAX_WORKBOOK_TEXT_BYTES:
            raise UnreadableError(f"its texts take over {MAX_WORKBOOK_TEXT_BYTES // 2**30} GiB. Save it as CSV")
        load = partial(openpyxl.load_workbook, file, read_only=True, keep_links=False)
        # It warns of styles and extensions that it does not know, none of which holds a cell.
        with warnings.catch_warnings(action="ignore"):
            values, formulas = load(data_only=True), load(data_only=False)
    with closing(values), closing(formulas):
        yield {sheet.title: (sheet, formulas[sheet.title]) for sheet in values.worksheets}


def sheet_records(sheet: Sheet) -> Iterator[Record]:
    for view in sheet:
        # The size that a sheet declares may be too small, and the rows beyond it would be left out.
        view.reset_dimensions()
    with reading_as("an .xlsx workbook", *_WORKBOOK_ERRORS):
        for number, rows in enumerate(zip(*(view.rows for view in sheet), strict=True), 1):
            yield number, list(map(_cell, *rows))


def _cell(saved: Any, written: Any) -> str:
    """Returns a cell as a CSV file would have it."""
    # A formula whose saved value is an empty text has the type "str".
    if written.data_type == "f" and saved.value is None and saved.data_type != "str":
        return Formula("=")
    value = saved.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    # Excel writes a carriage return as _x000D_.
    return "" if value is None else str(value).replace("_x000D_\n", "\n").replace("_x000D_", "\n").strip()
