"""Reads typed columns, from Parquet or a frame, as the values that a person would have written in JSON."""

import datetime
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import IO, Any, Self

from sayso.data.tables.readers import reading_as

# Hugging Face's `datasets` describes the columns under this key of the file's metadata.
FEATURES_KEY = b"huggingface"
BATCH_ROWS = 256
_DIGITS_OF_UNIT = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_NUMPY_UNIT_OF_PERIOD = {"A": "Y", "Y": "Y", "M": "M", "D": "D", "h": "h", "min": "m", "s": "s"}


class ClassName(str):
    """The name of a ClassLabel, which the file stores as a number. It is empty for -1, the mark of no label."""

    number: int
    names: Sequence[str]

    @classmethod
    def of(cls, number: int, names: Sequence[str]) -> Self:
        if not -1 <= number < len(names):
            raise ValueError(f"a ClassLabel is {number}, and its column has {len(names)} names")
        name = cls("" if number == -1 else names[number])
        name.number, name.names = number, names
        return name


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    errors = pyarrow.ArrowException, ValueError, OverflowError
    with reading_as("Parquet", *errors), ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
        yield parquet


def features(schema: Any) -> dict[str, Any]:
    """Returns what `datasets` has noted about each column, if it wrote the file."""
    match json.loads((schema.metadata or {}).get(FEATURES_KEY, "null")):
        case {"info": {"features": dict(found)}}:
            return found
    return {}


def columns(source: Any, positions: Mapping[str, int]) -> Iterator[Any]:
    """Yields record batches of some of a file's columns, under new names."""
    own = [source.schema_arrow.names[at] for at in positions.values()]
    # This gives the columns' numbers their meaning, such as the names of a ClassLabel.
    described = features(source.schema_arrow)
    noted = {name: described[old] for name, old in zip(positions, own, strict=True) if old in described}
    metadata = {FEATURES_KEY: json.dumps({"info": {"features": noted}})} if noted else None
    for batch in source.iter_batches(BATCH_ROWS, columns=list(set(own))):
        yield batch.select(own).rename_columns(list(positions)).replace_schema_metadata(metadata)


def rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield from _records(batch.schema, batch.columns, features(batch.schema))


def _records(fields: Any, arrays: Sequence[Any], described: Any) -> list[dict[str, Any]]:
    names = [field.name for field in fields]
    columns = [
        _periods(array, frequency) if (frequency := _frequency(field)) else _values(array, _part(described, field.name))
        for field, array in zip(fields, arrays, strict=True)
    ]
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _part(feature: Any, name: str | None = None) -> Any:
    """Returns the feature of a struct's field `name`, or of a list's items."""
    match feature:
        case {"_type": str(), "feature": inner} | [inner]:
            # Before version 4, a Sequence of structs was stored as a struct of lists.
            return inner if name is None else [_part(inner, name)]
        case dict() if name is not None:
            return feature.get(name)
    return None


def _values(array: Any, feature: Any) -> list[Any]:
    import pyarrow
    from pyarrow import types

    kind = array.type
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode(), feature)
    if isinstance(kind, pyarrow.BaseExtensionType) and kind.extension_name not in ("arrow.uuid", "arrow.bool8"):
        return _values(array.storage, feature)
    if types.is_struct(kind):
        records = _records(kind, array.flatten(), feature)
        return [
            record if is_valid else None for record, is_valid in zip(records, array.is_valid().tolist(), strict=True)
        ]
    if types.is_nested(kind):
        lists = [_values(each.values, _part(feature)) if each.is_valid else None for each in array]
        return [pairs and [list(pair.values()) for pair in pairs] for pairs in lists] if types.is_map(kind) else lists
    if types.is_floating(kind):
        # NumPy prints the fewest digits that give the same number in the column's own precision.
        return [_number(float(str(value))) for value in array.to_numpy(zero_copy_only=False)]
    if types.is_duration(kind):
        return [None if count is None else _duration(count, kind.unit) for count in array.cast("int64").tolist()]
    if types.is_temporal(kind):
        return [text and re.sub(r"\.0+(?!\d)", "", text) for text in array.cast("string").tolist()]
    match feature:
        case {"_type": "ClassLabel", "names": list(names)} if types.is_integer(kind):
            return [None if number is None else ClassName.of(number, names) for number in array.tolist()]
    return list(map(_plain, array.tolist()))


def _number(value: float) -> float | str | None:
    return value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)


def _duration(count: int, unit: str) -> str:
    """Writes it as a workbook's duration is read, such as "2 days, 1:00:00"."""
    digits = _DIGITS_OF_UNIT[unit]
    seconds, fraction = divmod(abs(count), 10**digits)
    text = f"{'-' if count < 0 else ''}{datetime.timedelta(seconds=seconds)}"
    return f"{text}.{fraction:0{digits}}".rstrip("0") if fraction else text


def _frequency(field: Any) -> str | None:
    """Returns the frequency of a column of pandas' periods. Its type is known only once pandas has been used."""
    noted = field.metadata or {}
    if noted.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(noted[b"ARROW:extension:metadata"])["freq"])
    return getattr(field.type, "freq", None)


def _periods(array: Any, frequency: str) -> list[str | None]:
    """A period, such as a month, is stored as the number of periods since 1970."""
    import numpy

    def text(count: int) -> str:
        if (unit := frequency.partition("-")[0]) == "Q":
            return f"{1970 + count // 4}Q{count % 4 + 1}"
        if unit in _NUMPY_UNIT_OF_PERIOD:
            return str(numpy.array(count, f"datetime64[{_NUMPY_UNIT_OF_PERIOD[unit]}]"))
        return f"period {count} of {frequency} since 1970"

    return [None if count is None else text(count) for count in _values(array, None)]


def _plain(value: object) -> object:
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, bytes):
        # Bytes that are not UTF-8 stay marked, so that they can be passed through, and are refused as a state.
        return value.decode(errors="surrogateescape")
    return f"{value:f}" if isinstance(value, Decimal) else str(value)
