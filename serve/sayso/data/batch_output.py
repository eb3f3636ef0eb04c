"""A batch's rows as JSON Lines, as Parquet, or as CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from sayso.core import answers, documents
from sayso.core.decision import Question, Verdict, as_text
from sayso.data.tables.table import Table
from sayso.errors import DataError
from sayso.fitting.scores import likeliest

# Where a cell could start with a formula's sign, if a line is split at semicolons or tabs.
_SIGN = re.compile(r'(?<=[;\t\r\n])(?=[ "]*([-=+@])(.?))')
# A formula acts through a function, or through a link to a program or a file.
_ACTION = re.compile(r"\w\(|\|(?=[^|]*!)|[]']!")
# After one of these at a cell's end, a formula would go on into the next cell.
_OPERATORS = tuple("-+*/&^=<>(")


@dataclass(frozen=True, slots=True)
class Decided:
    # Rows count from 1.
    number: int
    # The cells that are passed through from the input.
    kept: dict[str, Any]
    probabilities: Sequence[dict[str, float]] = ()
    verdicts: Sequence[Verdict] = ()
    estimated: Any = None
    error: str | None = None


class Output(Protocol):
    """An output format. Rows are appended to an unfinished file, which `finish` turns into the output."""

    columns: list[str]

    def heading(self) -> bytes:
        return b""

    def line(self, decided: Decided) -> bytes: ...

    def finish(self, unfinished: Path, table: Table) -> Path:
        return unfinished


def output_for(path: Path, questions: Sequence[Question], kept: Sequence[str], *, with_act: bool = False) -> Output:
    """`with_act` says that answers may have `x_act`, so that a table needs columns for it."""
    kinds: dict[str, type[_Csv | _JsonLines | _Parquet]] = {".csv": _Csv, ".jsonl": _JsonLines, ".parquet": _Parquet}
    if path.suffix.lower() not in kinds:
        raise DataError(f"The output's name, {path}, should end in .csv, .jsonl or .parquet.")
    return kinds[path.suffix.lower()](questions, kept, with_act)


def _columns(kept: Sequence[str], others: Sequence[str]) -> list[str]:
    """Returns the output's column names. If no input column is kept, the first is the row's number."""
    names = [*(kept or ["row"]), *others]
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise DataError(f"The output would have two columns named {commonest!r}. Rename the question or the column.")
    return names


def _finite(cells: Any) -> Any:
    """A cell such as 1e999 has no JSON of its own, and becomes text."""
    return json.loads(json.dumps(cells), parse_constant=str)


class _JsonLines(Output):
    def __init__(self, questions: Sequence[Question], kept: Sequence[str], with_act: bool) -> None:
        self._questions = questions
        self.columns = _columns(kept, ["answers", "error", "x_estimated_options"])

    def line(self, decided: Decided) -> bytes:
        fields = _finite(decided.kept or {"row": decided.number})
        if decided.error:
            return documents.line(fields | {"error": decided.error})
        found = zip(self._questions, decided.probabilities, decided.verdicts, strict=True)
        fields["answers"] = {q.name: answers.answer(q, list(p.values()), v).model_dump() for q, p, v in found}
        return documents.line(fields | ({"x_estimated_options": decided.estimated} if decided.estimated else {}))


class _Flat:
    """The columns that CSV and Parquet share, with one value in each cell."""

    def __init__(self, questions: Sequence[Question], kept: Sequence[str], with_act: bool) -> None:
        self._questions, self._kept, self._with_act = questions, kept, with_act
        # Each column's name and its type in Parquet.
        self._own: list[tuple[str, str]] = []
        for q in questions:
            self._own.append((q.name, "int64" if q.kind == "score" else "string"))
            if q.kind == "score":
                self._own.append((f"{q.name}.level", "string"))
            if with_act:
                self._own.append((f"{q.name}.act", "bool"))
            self._own += [(f"{q.name}.probability", "double"), *((f"{q.name}[{o}]", "double") for o in q.options)]
        self._own += [("estimated", "string"), ("error", "string")]
        self.columns = _columns(kept, [name for name, _ in self._own])

    def _cells(self, decided: Decided) -> list[Any]:
        cells = list(decided.kept.values()) or [decided.number]
        for question, p, verdict in zip(self._questions, decided.probabilities, decided.verdicts, strict=False):
            best = likeliest(p)
            cells += [int(best), as_text(question.options[best] or "")] if question.kind == "score" else [best]
            cells += [verdict.act] if self._with_act else []
            cells += [max(p.values()), *p.values()]
        cells += [None] * (len(self.columns) - len(cells) - 2)
        return [*cells, decided.estimated, decided.error]


class _Parquet(_Flat, Output):
    def heading(self) -> bytes:
        return documents.line(self.columns)

    def line(self, decided: Decided) -> bytes:
        return documents.line(_finite(self._cells(decided)))

    def finish(self, unfinished: Path, table: Table) -> Path:
        from sayso.data.batch_parquet import convert

        draft = unfinished.with_suffix(".draft")
        documents.create(draft, documents.mode_from(unfinished))
        convert(unfinished, draft, dict.fromkeys(self.columns) | dict(self._own), table, self._kept)
        return draft


class _Csv(_Flat, Output):
    def heading(self) -> bytes:
        # Excel reads a file as UTF-8 only if it starts with a BOM.
        return codecs.BOM_UTF8 + _csv_line(self.columns)

    def line(self, decided: Decided) -> bytes:
        return _csv_line(self._cells(decided))


def _csv_line(cells: Sequence[Any]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_escape_formula, cells))
    return text.getvalue().encode(errors="backslashreplace")


def _escape_formula(cell: Any) -> str | float:
    """Puts an apostrophe before text that a spreadsheet would run, even after splitting a cell at a semicolon."""
    if type(cell) in (int, float):
        return float(cell) if isinstance(cell, float) else int(cell)
    text = cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell, ensure_ascii=False)
    if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text):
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
