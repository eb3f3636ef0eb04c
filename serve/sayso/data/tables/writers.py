"""Writes rows as Parquet, or as CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

from sayso.errors import DataError

# Each column's type in Arrow, by its name.
Types = Mapping[str, str]
Rows = Iterable[Sequence[Any]]

# Parquet's group of rows is held in memory until it has so many bytes.
GROUP_BYTES = 2**24
_BATCH_ROWS = 256
# Most cells are empty, a negative number, or text that starts with a letter or digit and cannot be split.
_HARMLESS = re.compile(r"|-[0-9]+(\.[0-9]+)?|[A-Za-z0-9][^;\t\r\n]*")
# Where a cell could start with a formula's sign, if a line is split at semicolons or tabs.
_SIGN = re.compile(r'(?<=[;\t\r\n])(?=[ "]*([-=+@])(.?))')
# A formula acts through a function, or through a link to a program or a file.
_ACTION = re.compile(r"\w\(|\|(?=[^|]*!)|[]']!")
# After one of these at a cell's end, a formula would go on into the next cell.
_OPERATORS = tuple("-+*/&^=<>(")


def new_format(path: Path) -> str:
    """Returns the suffix of a file that is yet to be written."""
    if os.path.lexists(path):
        raise DataError(f"{path} exists. Delete it, or name another file.")
    if (suffix := path.suffix.lower()) not in (".csv", ".jsonl", ".parquet"):
        raise DataError(f"The output's name, {path}, should end in .csv, .jsonl or .parquet.")
    return suffix


def finite(cells: dict[str, Any]) -> Any:
    """A cell such as 1e999 has no JSON of its own, and becomes text."""
    return json.loads(json.dumps(cells), parse_constant=str)


def widened(kind: str, cell: Any) -> str:
    """Returns the type of a column that also holds `cell`. It is text unless all are numbers, or all booleans."""
    own = {bool: "bool", float: "double", type(None): kind}.get(type(cell), "string")
    if type(cell) is int and abs(cell) < 2**63:
        # An integer that is "exact" fits both a column of integers and one of floats.
        own = "exact" if abs(cell) <= 2**53 else "int64"
    if kind in (own, "null") or (kind == "exact" and own in ("int64", "double")):
        return own
    return kind if own == "exact" and kind in ("int64", "double") else "string"


def arrow_tables(types: Types, rows: Rows, typed: Iterable[Any] = ()) -> Iterator[Any]:
    """Yields a few rows at a time. `typed` may give the first columns as record batches, which keep their own types."""
    import pyarrow

    def array(kind: str, cells: Sequence[Any]) -> Any:
        if kind in ("string", "null"):
            texts = (cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in cells)
            return pyarrow.array([text and text.encode(errors="backslashreplace") for text in texts], "string")
        if kind == "strings":
            return pyarrow.array(cells, pyarrow.list_(pyarrow.string()))
        return pyarrow.array(cells, "int64" if kind == "exact" else kind)

    def table_of(some: list[Any], source: Any) -> Any:
        table = pyarrow.table(list(map(array, types.values(), zip(*some, strict=True))), names=list(types))
        for at, field in enumerate(source.schema):
            table = table.set_column(at, field, source[at][: len(some)])
        return table.replace_schema_metadata(source.schema.metadata)

    rest = iter(rows)
    for source in itertools.chain(filter(len, typed), itertools.repeat(pyarrow.table({}))):
        some: list[Any] = []
        try:
            some.extend(itertools.islice(rest, len(source) or _BATCH_ROWS))
        finally:
            # If the rows end in an error, those before it come first.
            if some:
                yield table_of(some, source)
        if not some:
            return


def write_parquet(file: BinaryIO, tables: Iterator[Any]) -> None:
    """If `tables` raises, the file is still a whole one, of the rows so far."""
    import pyarrow.parquet

    group = next(tables)
    with pyarrow.parquet.ParquetWriter(file, group.schema) as writer:
        try:
            for table in tables:
                if group.get_total_buffer_size() > GROUP_BYTES:
                    writer.write_table(group)
                    group = table
                else:
                    group = pyarrow.concat_tables([group, table])
        finally:
            writer.write_table(group)


def write_csv(file: BinaryIO, names: Iterable[str], rows: Rows) -> None:
    # Excel reads a file as UTF-8 only if it starts with a BOM.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace"), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(escape_formula, cells) for cells in itertools.chain([names], rows))


def escape_formula(cell: Any) -> str | float:
    """Puts an apostrophe before text that a spreadsheet would run, even after splitting a cell at a semicolon."""
    if type(cell) in (int, float):
        return cast(float, cell)
    text = cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell, ensure_ascii=False)
    if _HARMLESS.fullmatch(text):
        return text
    start = unicodedata.normalize("NFKC", text).lstrip()[:1]
    text = f"'{text}" if start in tuple("=+-@") or text[:1] in ("\t", "\r") else text
    return re.sub(r"[;\t\r\n][^\r\n]*", _escape_line, text)


def _escape_line(found: re.Match[str]) -> str:
    """Excel where lists have semicolons misses a cell's quotes, and so starts a new cell at each of its lines.

    There only what could run is escaped, so that a list's dashes or a mention stay as they were written.
    """
    line = found[0]
    last_action = max((action.start() for action in _ACTION.finditer(line)), default=-1)
    if found.end() == len(found.string) and line.rstrip().endswith(_OPERATORS):
        last_action = len(line)

    def escape(sign: re.Match[str]) -> str:
        is_formula = sign[1] == "=" and sign[2] not in ("", "=", ">")
        return "'" if is_formula or sign.start() <= last_action else ""

    return _SIGN.sub(escape, line)
