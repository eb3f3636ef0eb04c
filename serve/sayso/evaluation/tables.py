"""Rows from CSV, TSV, JSON Lines and Parquet files as people save them, one at a time."""

import codecs
import csv
import itertools
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from sayso import documents, strict_json
from sayso.errors import DataError, InvalidRequestError, one_line

_DELIMITERS = ",;\t|"
# For a file with one column, whose commas are text.
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 50
_UNDECODABLE = "\udfff"
_PARQUET_ROWS = 256
_BROKEN_QUOTES = "its quotes are broken ({}). Quote the whole cell, and double each quote inside it"

codecs.register_error("sayso-mark", lambda error: (_UNDECODABLE, error.end))
csv.field_size_limit(2**25)


@dataclass(frozen=True, slots=True)
class Row:
    # Such as "line 7".
    place: str
    # Under the names that were asked for, however the file spells them.
    cells: dict[str, Any] = field(default_factory=dict)
    # Why this row cannot be used. The rows after it can.
    problem: str | None = None


def fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True, slots=True)
class Table:
    path: Path
    encoding: str | None = None

    def rows(self, needed: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
        """Every row that is not empty. With no columns named, JSON Lines give their whole objects."""
        with documents.named(self.path):
            if self.path.exists() and not (self.path.is_file() or self.path.is_dir()):
                raise self.refuse("it is read more than once, so it should be a file and not a pipe")
            with self.path.open("rb") as file:
                start = file.read(4)
            if start == b"PAR1":
                yield from self._parquet(needed, optional)
            elif start in (b"PK\3\4", b"\xd0\xcf\x11\xe0") or start.startswith(b"\x1f\x8b"):
                raise self.refuse("this is a workbook or an archive. Save it as CSV, or unpack it")
            else:
                with self._open(start) as text:
                    yield from self._text(text, needed, optional)

    def refuse(self, reason: str, place: str | None = None) -> DataError:
        return DataError(f"{self.path}{f', {place}' if place else ''}: {reason.rstrip('.')}.")

    def _open(self, start: bytes) -> TextIO:
        try:
            return self.path.open(encoding=self.encoding or json.detect_encoding(start), errors="sayso-mark")
        except LookupError:
            raise self.refuse(f"{self.encoding} is not the name of an encoding") from None

    def _lines(self, text: TextIO) -> Iterator[str]:
        text.seek(0)
        try:
            for number, line in enumerate(text, 1):
                if _UNDECODABLE in line:
                    reason = f"this is not {text.encoding}. Save it as UTF-8, or give --encoding, such as cp1252"
                    raise self.refuse(reason, f"line {number}")
                # Files that were joined have a BOM at each one's start.
                yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise self.refuse(one_line(error)) from None

    def _text(self, text: TextIO, needed: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
        first = next(filter(str.strip, self._lines(text)), "").lstrip()
        if not first:
            raise self.refuse("the file is empty")
        if first.startswith("[") and "json" in self.path.suffix.lower():
            raise self.refuse("this is a JSON array. Write one object on each line, as `jq -c '.[]'` does")
        if first.startswith("{") or self.path.suffix.lower() in (".jsonl", ".ndjson"):
            return self._json_lines(text, needed, optional)
        if not needed:
            raise self.refuse("logged requests are JSON Lines. For a table of rows, give --question")
        return self._delimited(text, needed, optional)

    def _json_lines(self, text: TextIO, needed: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
        for number, line in enumerate(self._lines(text), 1):
            if not line.strip():
                continue
            place = f"line {number}"
            try:
                value = strict_json.parse(line.rstrip().encode(), number)
            except InvalidRequestError as error:
                yield Row(place, problem=error.problems[0]["msg"])
                continue
            if not isinstance(value, dict):
                yield Row(place, problem="the line should be a JSON object")
            elif not needed:
                yield Row(place, value)
            else:
                keys = list(value)
                columns = self._columns(keys, [*needed, *optional], place)
                cells = {name: value[keys[at]] for name, at in columns.items()}
                yield Row(place, cells, None if cells.keys() >= set(needed) else _lacking(needed, columns, keys))

    def _delimited(self, text: TextIO, needed: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
        skipped, delimiter, header = self._header(text, needed)
        columns = self._columns(header, [*needed, *optional], f"line {skipped}")
        header = [name.strip() for name in header]
        width = max(at for at, name in enumerate(header, 1) if name)
        lines = itertools.islice(self._lines(text), skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
        while True:
            place = f"line {skipped + reader.line_num + 1}"
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                raise self.refuse(_BROKEN_QUOTES.format(error), place) from None
            if delimiter == "\t" and any(0 < c.count("\n") * (width - 1) <= c.count("\t") for c in cells):
                raise self.refuse(_BROKEN_QUOTES.format("a cell seems to hold whole rows"), place)
            # Files that were joined have the header again.
            if any(cells) and cells != header:
                is_ragged = any(cells[width:]) or not max(columns.values()) < len(cells) <= len(header)
                problem = f"it has {len(cells)} cells, and the header has {width}" if is_ragged else None
                yield Row(place, {name: cells[at] for name, at in columns.items() if at < len(cells)}, problem)

    def _header(self, text: TextIO, needed: Sequence[str]) -> tuple[int, str, list[str]]:
        """The first line that names the columns, and the delimiter with which it does. Titles may stand above it."""
        likest: list[str] = []

        def likeness(cells: list[str]) -> tuple[int, bool]:
            return len(set(map(fold, needed)) & set(map(fold, cells))), len(cells) > 1

        for number, line in enumerate(itertools.islice(self._lines(text), _HEADER_WITHIN), 1):
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([line.rstrip("\n")[: 2**20]], delimiter=delimiter, skipinitialspace=True), [])
                if set(map(fold, needed)) <= set(map(fold, cells)):
                    return number, delimiter if delimiter in line else _NO_DELIMITER, cells
                cells = list(filter(str.strip, cells))
                likest = max(likest or cells, cells, key=likeness)
        raise self.refuse(_lacking(needed, self._columns(likest, needed, None), likest))

    def _columns(self, header: Sequence[str], wanted: Iterable[str], place: str | None) -> dict[str, int]:
        columns = {}
        for name in wanted:
            found = [at for at, cell in enumerate(header) if cell == name]
            found = found or [at for at, cell in enumerate(header) if fold(cell) == fold(name)]
            if len(found) > 1:
                raise self.refuse(f"two columns are named {name!r}", place)
            if found:
                columns[name] = found[0]
        return columns

    def _parquet(self, needed: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
        import pyarrow
        from pyarrow.parquet import ParquetFile

        try:
            with ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                header = file.schema_arrow.names
                columns = self._columns(header, [*needed, *optional] or header, None)
                if not columns.keys() >= set(needed):
                    raise self.refuse(_lacking(needed, columns, header))
                batches = file.iter_batches(_PARQUET_ROWS, columns=[header[at] for at in set(columns.values())])
                for number, row in enumerate(itertools.chain.from_iterable(map(_plain_rows, batches)), 1):
                    yield Row(f"row {number}", {name: row[header[at]] for name, at in columns.items()})
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise self.refuse(f"it cannot be read as Parquet ({one_line(error)})") from None


def _plain_rows(batch: Any) -> Any:
    """Dates, decimals and bytes become text, and NaN an empty cell."""
    import pyarrow

    columns = [column.cast("string") if pyarrow.types.is_temporal(column.type) else column for column in batch.columns]
    rows = pyarrow.record_batch(columns, names=batch.schema.names).to_pylist()
    text = json.dumps(rows, default=lambda value: value.decode() if isinstance(value, bytes) else str(value))
    return json.loads(text, parse_constant=lambda _: None)


def _lacking(needed: Sequence[str], found: Iterable[str], header: Sequence[str]) -> str:
    missing = ", ".join(repr(name) for name in needed if name not in found)
    has = ", ".join(repr(name[:30]) for name in header[:12]) or "none"
    return f"there is no column named {missing}; it has {has}. --text, --label and --id name others"
