"""A batch's rows as Parquet. Such a file cannot be appended to, so it is made at the end from lines of JSON."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetWriter

from sayso.tools.evaluation.tables import Table, Wanted

# A group of rows is held in memory, and ends at the first of these.
_GROUP_ROWS = 16_384
_GROUP_BYTES = 2**24


def convert(lines: Path, path: Path, columns: Mapping[str, str | None], table: Table, kept: Sequence[str]) -> None:
    """Below their header, `lines` are arrays of cells. `columns` has their types, or None for one of the input."""
    with table.as_parquet() as source:
        # A column from Parquet is copied as it is, and so keeps its exact type.
        copied = _source_names(source.schema_arrow.names, kept) if source else {}
        types = {
            **_types(lines, columns),
            **{name: source.schema_arrow.field(own).type for name, own in copied.items()},
        }
        batches = source.iter_batches(256, columns=list(set(copied.values()))) if copied else iter(())
        ahead = pyarrow.table({own: pyarrow.array([], types[name]) for name, own in copied.items()})
        with ParquetWriter(path, schema := pyarrow.schema(types)) as writer:
            for rows in _groups(lines):
                while copied and len(ahead) < len(rows):
                    ahead = pyarrow.concat_tables([ahead, _plain_table(next(batches), ahead)])
                arrays = [
                    ahead[copied[name]][: len(rows)] if name in copied else _array(cells, types[name])
                    for name, cells in zip(columns, zip(*rows, strict=True), strict=True)
                ]
                writer.write_table(pyarrow.table(arrays, schema=schema))
                ahead = ahead[len(rows) :]


def _plain_table(batch: Any, like: Any) -> Any:
    return pyarrow.table([batch[name] for name in like.column_names], schema=like.schema)


def _source_names(names: Sequence[str], kept: Sequence[str]) -> dict[str, str]:
    return {name: names[at] for name, at in Wanted(kept).find(names, None).items()}


def _groups(lines: Path) -> Iterator[list[list[Any]]]:
    with lines.open("rb") as file:
        file.readline()
        while group := file.readlines(_GROUP_BYTES):
            rest = iter(group)
            while rows := list(map(json.loads, itertools.islice(rest, _GROUP_ROWS))):
                yield rows


def _types(lines: Path, columns: Mapping[str, str | None]) -> dict[str, Any]:
    """A column of the input is of numbers or booleans if all of its cells are, and else of text."""
    seen: dict[str, set[str]] = {name: {known} if known else set() for name, known in columns.items()}
    for rows in _groups(lines):
        for (name, known), cells in zip(columns.items(), zip(*rows, strict=True), strict=True):
            if not known:
                seen[name].update(_type(cell) for cell in cells if cell is not None)
    return {name: pyarrow.type_for_alias(_common(types)) for name, types in seen.items()}


def _type(cell: Any) -> str:
    if type(cell) is int:
        return "exact" if abs(cell) <= 2**53 else "int64" if abs(cell) < 2**63 else "string"
    return {bool: "bool", float: "double"}.get(type(cell), "string")


def _common(types: set[str]) -> str:
    """An integer that is "exact" fits both a column of integers and one of floats."""
    if types == {"exact"}:
        return "int64"
    if len(others := types - {"exact"}) == 1 and (others == types or others < {"int64", "double"}):
        return others.pop()
    return "string"


def _array(cells: Sequence[Any], kind: Any) -> Any:
    if kind == pyarrow.string():
        texts = (cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in cells)
        cells = [text and text.encode(errors="backslashreplace").decode() for text in texts]
    return pyarrow.array(cells, kind)
