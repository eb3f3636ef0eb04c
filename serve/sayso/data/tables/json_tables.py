"""Finds the rows in a file that starts with a JSON object: one to a line, or all inside that object."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from sayso.core import strict_json
from sayso.data.tables import readers
from sayso.data.tables.header import fold
from sayso.data.tables.readers import UnreadableError
from sayso.errors import InvalidRequestError

_AS_RECORDS = 'Save one object for each row, as pandas\' to_json(orient="records", lines=True) does'


def objects(text: TextIO, needed: Sequence[str], *, is_named_lines: bool) -> Iterator[tuple[str, Any]]:
    """Yields each row's place and its value. `is_named_lines` says that the file's name is one of JSON Lines."""
    try:
        (place, first), *others = itertools.islice(readers.json_lines(text), 2)
    except readers.TooLongError as error:
        raise UnreadableError(f"{error.reason}. If that is a whole table: {_AS_RECORDS}", error.place) from None
    if others and isinstance(first, InvalidRequestError) and (whole := _indented(text)) is not None:
        first, others = whole, []
    if not isinstance(first, dict) or (others and not _is_by_row_number(first)):
        return readers.json_lines(text)
    if others:
        raise UnreadableError(f"this is a whole table, saved by columns, and more follows. {_AS_RECORDS}", place)
    rows = _rows(first, set(map(fold, needed)), is_named_lines=is_named_lines) if needed else None
    return iter([(place, first)]) if rows is None else ((f"row {at}", row) for at, row in enumerate(rows, 1))


def _indented(text: TextIO) -> Any:
    """Returns the value that takes all the file's lines, or None if these are JSON Lines with a broken first one."""
    size, parts = 0, []
    for line in readers.lines(text):
        parts.append(line)
        if (size := size + len(line)) > readers.MAX_ROW_CHARACTERS:
            break
    try:
        return strict_json.parse((whole := "".join(parts)).encode())
    except InvalidRequestError as error:
        if whole.lstrip().partition("\n")[0].strip() != "{":
            return None
        too_long = f"one JSON object may have {readers.MAX_ROW_CHARACTERS:,} characters"
        reason = too_long if size > readers.MAX_ROW_CHARACTERS else error.problems[0]["msg"]
        raise UnreadableError(f"{reason}. {_AS_RECORDS}") from None


def _is_numbered(column: Any) -> bool:
    return isinstance(column, dict) and bool(column) and all(key.isdecimal() for key in column)


def _is_by_row_number(value: dict[str, Any]) -> bool:
    return bool(value) and all(_is_numbered(column) and "0" in column for column in value.values())


def _rows(value: dict[str, Any], needed: set[str], *, is_named_lines: bool) -> list[Any] | None:
    """Returns the rows of a table in any of pandas' orientations, or None if `value` is itself a row."""
    match value:
        case {"columns": list(names), "data": list(data)} if not needed.isdisjoint(fold(str(name)) for name in names):
            names = readers.distinct(list(map(str, names)))
            if not all(isinstance(cells, list) and len(cells) == len(names) for cells in data):
                raise UnreadableError(f"each row in 'data' should be a list of {len(names)} cells, as 'columns' is")
            index = value.get("index")
            rows = [dict(zip(names, cells, strict=True)) for cells in data]
            return _indexed(index, rows) if isinstance(index, list) and len(index) == len(rows) else rows
    if asked := [cell for name, cell in value.items() if fold(name) in needed]:
        return _from_columns(value, asked, is_named_lines=is_named_lines)
    if value and all(_has_any(row, needed) for row in value.values()):
        return _indexed(list(value), list(value.values()))
    lists = {
        name: rows for name, rows in value.items() if isinstance(rows, list) and rows and _has_any(rows[0], needed)
    }
    if len(lists) > 1:
        raise UnreadableError(f"it has rows under both {' and '.join(map(repr, list(lists)[:2]))}. {_AS_RECORDS}")
    return next(iter(lists.values()), None)


def _has_any(row: Any, needed: set[str]) -> bool:
    return isinstance(row, dict) and not needed.isdisjoint(map(fold, row))


def _from_columns(value: dict[str, Any], asked: list[Any], *, is_named_lines: bool) -> list[Any] | None:
    columns = list(value.values())
    if is_named_lines and not all(map(_is_numbered, columns)):
        return None
    is_aligned = len(columns) > 1 and all(type(column) is type(columns[0]) for column in columns)
    if is_aligned and isinstance(columns[0], list) and len(set(map(len, columns))) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    is_aligned = is_aligned and isinstance(columns[0], dict) and all(c.keys() == columns[0].keys() for c in columns)
    if is_aligned or all(map(_is_numbered, columns)):
        index = list(dict.fromkeys(itertools.chain(*columns)))
        return _indexed(index, [{name: column.get(key) for name, column in value.items()} for key in index])
    may_be_columns = all(isinstance(column, dict) for column in columns) or all(
        isinstance(cell, list) or _is_numbered(cell) for cell in asked
    )
    if may_be_columns:
        raise UnreadableError(
            f"this may be one row, or a table saved by columns. {_AS_RECORDS}, in a file whose name ends in .jsonl"
        )
    return None


def _indexed(index: list[Any], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An index that does more than count the rows becomes a column."""
    if list(map(str, index)) == list(map(str, range(len(rows)))):
        return rows
    return [{"index": key} | row for key, row in zip(index, rows, strict=True)]
