"""A batch's rows as Parquet. Such a file cannot be appended to, so it is made at the end from lines of JSON."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetWriter

from sayso.data.tables import parquet_reader
from sayso.data.tables.table import Table, Wanted

# A group of rows is held in memory, and ends at the first of these.
GROUP_ROWS = 16_384
_GROUP_BYTES = 2**24


def convert(lines: Path, path: Path, columns: Mapping[str, str | None], table: Table, kept: Sequence[str]) -> None:
    """`lines` has a header, then an array of cells for each row. In `columns`, an input column's type is None."""
    with table.as_parquet() as source:
        # A column from Parquet is copied as it is, and so keeps its exact type.
        names = source.schema_arrow.names if source else []
        copied = {name: names[at] for name, at in Wanted(kept).find(names, None).items()}
        types = _types(lines, columns) | {name: source.schema_arrow.field(own).type for name, own in copied.items()}
        batches = source.iter_batches(256, columns=list(set(copied.values()))) if copied else iter(())
        ahead = pyarrow.table({own: pyarrow.array([], types[name]) for name, own in copied.items()})
        schema = _described(pyarrow.schema(types), source.schema_arrow, copied) if source else pyarrow.schema(types)
        with ParquetWriter(path, schema) as writer:
            for rows in _groups(lines):
                while copied and len(ahead) < len(rows):
                    batch = next(batches)
                    more = pyarrow.table([batch[name] for name in ahead.column_names], schema=ahead.schema)
                    ahead = pyarrow.concat_tables([ahead, more])
                arrays = [
                    ahead[copied[name]][: len(rows)] if name in copied else as_array(cells, types[name])
                    for name, cells in zip(columns, zip(*rows, strict=True), strict=True)
                ]
                writer.write_table(pyarrow.table(arrays, schema=schema))
                ahead = ahead[len(rows) :]


def _described(schema: Any, source: Any, copied: Mapping[str, str]) -> Any:
    """Adds what gives the copied columns' numbers their meaning, such as the names of a ClassLabel."""
    fields = [
        source.field(copied[field.name]).with_name(field.name) if field.name in copied else field for field in schema
    ]
    described = parquet_reader.features(source)
    features = {name: described[own] for name, own in copied.items() if own in described}
    metadata = {parquet_reader.FEATURES_KEY: json.dumps({"info": {"features": features}})}
    return pyarrow.schema(fields, metadata if features else None)


def _groups(lines: Path) -> Iterator[list[list[Any]]]:
    with lines.open("rb") as file:
        file.readline()
        while group := file.readlines(_GROUP_BYTES):
            rest = iter(group)
            while rows := list(map(json.loads, itertools.islice(rest, GROUP_ROWS))):
                yield rows


def _types(lines: Path, columns: Mapping[str, str | None]) -> dict[str, Any]:
    """Returns each column's type. An input column is text unless all its cells are numbers, or all booleans."""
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


def as_array(cells: Sequence[Any], kind: Any) -> Any:
    if kind == pyarrow.string():
        texts = (cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in cells)
        cells = [text and text.encode(errors="backslashreplace").decode() for text in texts]
    return pyarrow.array(cells, kind)
