"""A batch's rows as JSON Lines, or as CSV that is safe to open in a spreadsheet."""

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

from sayso import answers, documents
from sayso.decision import Question
from sayso.errors import DataError
from sayso.evaluation.scores import likeliest


@dataclass(frozen=True, slots=True)
class Decided:
    # From 1.
    number: int
    ids: dict[str, Any]
    probabilities: Sequence[dict[str, float]] = ()
    estimated: Any = None
    error: str | None = None


class Output(Protocol):
    def heading(self) -> bytes: ...

    def line(self, decided: Decided) -> bytes: ...


def output_for(path: Path, questions: Sequence[Question], ids: Sequence[str]) -> Output:
    kinds: dict[str, type[_Csv | _JsonLines]] = {".csv": _Csv, ".jsonl": _JsonLines}
    if path.suffix.lower() not in kinds:
        raise DataError(f"The output's name, {path}, should end in .csv or .jsonl.")
    return kinds[path.suffix.lower()](questions, ids)


def _leading(ids: Sequence[str], others: Sequence[str]) -> list[str]:
    """Without ids, a row has its number."""
    names = [*(ids or ["row"]), *others]
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise DataError(f"The output would have two columns named {commonest!r}. Rename the question or the column.")
    return names


class _JsonLines:
    def __init__(self, questions: Sequence[Question], ids: Sequence[str]) -> None:
        self._questions = questions
        _leading(ids, ["answers", "error", "x_estimated_options"])

    def heading(self) -> bytes:
        return b""

    def line(self, decided: Decided) -> bytes:
        # An id such as 1e999 has no JSON of its own.
        fields = json.loads(json.dumps(decided.ids or {"row": decided.number}), parse_constant=str)
        if decided.error:
            return documents.line(fields | {"error": decided.error})
        pairs = zip(self._questions, decided.probabilities, strict=True)
        fields["answers"] = {q.name: answers.answer(q, list(p.values())).model_dump() for q, p in pairs}
        return documents.line(fields | ({"x_estimated_options": decided.estimated} if decided.estimated else {}))


class _Csv:
    def __init__(self, questions: Sequence[Question], ids: Sequence[str]) -> None:
        own = [[q.name, f"{q.name}.probability", *(f"{q.name}[{option}]" for option in q.options)] for q in questions]
        self._columns = _leading(ids, [*(name for names in own for name in names), "estimated", "error"])

    def heading(self) -> bytes:
        # Excel reads UTF-8 only behind this.
        return codecs.BOM_UTF8 + _row(self._columns)

    def line(self, decided: Decided) -> bytes:
        cells = list(decided.ids.values()) or [decided.number]
        for p in decided.probabilities:
            cells += [likeliest(p), max(p.values()), *p.values()]
        cells += [None] * (len(self._columns) - len(cells) - 2)
        return _row([*cells, decided.estimated, decided.error])


def _row(cells: Sequence[Any]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, cells))
    return text.getvalue().encode(errors="backslashreplace")


def _inert(cell: Any) -> str | float:
    """An apostrophe goes before what a spreadsheet would run, also where it would split the row at a semicolon."""
    if type(cell) in (int, float):
        return float(cell) if isinstance(cell, float) else int(cell)
    text = cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell, ensure_ascii=False)
    if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text):
        return text
    text = re.sub(r'(?<=[;\t\n\r])(?=[ "]*[-=+@])', "'", text)
    start = unicodedata.normalize("NFKC", text).lstrip()[:1]
    return f"'{text}" if start in tuple("=+-@") or text[:1] in ("\t", "\r") else text
