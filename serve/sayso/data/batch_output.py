"""A batch's rows as JSON Lines, as Parquet, or as CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast

from pydantic_core import to_json

from sayso.core import documents
from sayso.data.columns import Columns, Decided
from sayso.data.tables.table import Table
from sayso.errors import DataError

# Most cells are empty, a negative number, or text that starts with a letter or digit and cannot be split.
_HARMLESS = re.compile(r"|-[0-9]+(\.[0-9]+)?|[A-Za-z0-9][^;\t\r\n]*")
# Where a cell could start with a formula's sign, if a line is split at semicolons or tabs.
_SIGN = re.compile(r'(?<=[;\t\r\n])(?=[ "]*([-=+@])(.?))')
# A formula acts through a function, or through a link to a program or a file.
_ACTION = re.compile(r"\w\(|\|(?=[^|]*!)|[]']!")
# After one of these at a cell's end, a formula would go on into the next cell.
_OPERATORS = tuple("-+*/&^=<>(")


class Output(Protocol):
    """An output format. Rows are appended to an unfinished file, which `finish` turns into the output."""

    def heading(self) -> bytes:
        return b""

    def line(self, decided: Decided) -> bytes: ...

    def finish(self, unfinished: Path, table: Table) -> Path:
        return unfinished


def output_for(path: Path, columns: Columns) -> Output:
    kinds: dict[str, type[_Csv | _JsonLines | _Parquet]] = {".csv": _Csv, ".jsonl": _JsonLines, ".parquet": _Parquet}
    if path.suffix.lower() not in kinds:
        raise DataError(f"The output's name, {path}, should end in .csv, .jsonl or .parquet.")
    return kinds[path.suffix.lower()](columns)


def _finite(cells: Any) -> Any:
    """A cell such as 1e999 has no JSON of its own, and becomes text."""
    return json.loads(json.dumps(cells), parse_constant=str)


class _JsonLines(Output):
    def __init__(self, columns: Columns) -> None:
        columns.names(["answers", "error", "x_estimated_options", "x_origin"])
        self._with_model = columns.with_model

    def line(self, decided: Decided) -> bytes:
        fields = _finite(decided.kept) if decided.kept else {"row": decided.number}
        if not (decision := decided.decision):
            return documents.line(fields | {"error": decided.error})
        answers = decision.answers
        if self._with_model:
            answers = {
                name: a.model_copy(update={"x_model": a.x_model or decision.model}) for name, a in answers.items()
            }
        own = {"answers": answers, "x_estimated_options": decision.estimated_options, "x_origin": decision.origin}
        # pydantic writes numbers several times faster than json does, but refuses a kept cell's lone surrogate.
        written = to_json({name: value for name, value in own.items() if value})
        return b"%b, %b\n" % (documents.line(fields).removesuffix(b"}\n"), written.removeprefix(b"{"))


class _Parquet(Output):
    def __init__(self, columns: Columns) -> None:
        self._columns, self._types = columns, columns.types

    def heading(self) -> bytes:
        return documents.line(list(self._types))

    def line(self, decided: Decided) -> bytes:
        return documents.line(self._columns.cells(replace(decided, kept=_finite(decided.kept))))

    def finish(self, unfinished: Path, table: Table) -> Path:
        from sayso.data.batch_parquet import convert

        draft = unfinished.with_suffix(".draft")
        documents.create(draft, documents.mode_from(unfinished))
        convert(unfinished, draft, self._types, table, self._columns.kept)
        return draft


class _Csv(Output):
    def __init__(self, columns: Columns) -> None:
        self._columns, self._names = columns, list(columns.types)

    def heading(self) -> bytes:
        # Excel reads a file as UTF-8 only if it starts with a BOM.
        return codecs.BOM_UTF8 + _csv_line(self._names)

    def line(self, decided: Decided) -> bytes:
        return _csv_line(self._columns.cells(decided))


def _csv_line(cells: Sequence[Any]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_escape_formula, cells))
    return text.getvalue().encode(errors="backslashreplace")


def _escape_formula(cell: Any) -> str | float:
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
