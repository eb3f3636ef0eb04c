"""Reads a table's columns of labels, with the marks that annotation tools leave beside them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sayso.core.decision import MAX_LEARNED_OPTIONS, Question
from sayso.data.tables import cells
from sayso.data.tables.header import fold
from sayso.data.tables.parquet_reader import ClassName
from sayso.data.tables.table import Row, Table, Wanted

_SHOWN = 12
# The column and the values with which Prodigy and Label Studio say that a row's label is not to be used.
_REJECTIONS = {"answer": ("reject", "ignore"), "was_cancelled": ("true",)}
# Argilla 1 has these beside its column `annotation`.
_ARGILLA_REJECTIONS = {"status": ("discarded",)}
_PRODIGY_COLUMN = "_task_hash"
# How R, pandas, databases and spreadsheets write a missing value, and `datasets` a missing label.
_LIKE_MISSING = ("na", "<na>", "nan", "null", "\\n", "#n/a", "-1")


@dataclass(slots=True)
class Notes:
    """What the user should know about how the labels were read."""

    # By reason, the number of rows.
    left_out: Counter[str] = field(default_factory=Counter)
    # The first few labels that are read as an option of another name.
    renamed: dict[str, str] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        lines = [f"Rows left out because {reason}: {count:,}." for reason, count in self.left_out.most_common()]
        return (
            lines + [f"The label {label[:80]!r} is read as {how}." for label, how in self.renamed.items()] + self.others
        )


def rows(table: Table, columns: Sequence[str], others: Sequence[str], notes: Notes) -> Iterator[Row]:
    """Yields the rows with the labels' `columns` and the `others`, except those marked as having no right label."""
    asked = set(map(fold, [*columns, *others]))
    rejections = _REJECTIONS | (_ARGILLA_REJECTIONS if "annotation" in map(fold, columns) else {})
    rejections = {name: values for name, values in rejections.items() if name not in asked}
    # Argilla 2 has a list of responses, and a list that says which of them were submitted.
    statuses = {column: f"{column}.status" for column in columns if fold(column).endswith(".responses")}
    verdict = next((column for column in columns if fold(column) == "answer"), None)
    marks = [name for name in (*rejections, *statuses.values(), _PRODIGY_COLUMN) if fold(name) not in asked]
    for row in table.rows(Wanted([*others, *columns], marks=marks)):
        if row.problem:
            raise table.refuse(row.problem, row.place)
        for column, status in statuses.items():
            if status in row.cells:
                row.cells[column] = _submitted(row.cells[column], row.cells[status])
        # If Prodigy's verdict is itself the label, "reject" is a right answer, and "ignore" is still none.
        here = rejections | ({verdict: ("ignore",)} if verdict and _PRODIGY_COLUMN in row.cells else {})
        if reason := _rejection(row, here) or _lack(row, columns):
            notes.left_out[reason] += 1
        else:
            yield row


def _submitted(responses: Any, statuses: Any) -> Any:
    given, states = cells.as_list(responses), cells.as_list(statuses)
    if given is None or states is None or len(given) != len(states):
        return responses or []
    return [response for response, state in zip(given, states, strict=True) if state not in ("discarded", "draft")]


def _rejection(row: Row, rejections: Mapping[str, Sequence[str]]) -> str | None:
    for name, values in rejections.items():
        if name in row.cells and (value := fold(cells.cell_text(row.cells[name])[:80])) in values:
            return f"their {name!r} is {value!r}, so their label is not a right one"
    return None


def _lack(row: Row, columns: Sequence[str]) -> str | None:
    """An empty cell may be an oversight, but an empty list or a ClassLabel of -1 says that there is no label."""
    found = [row.cells[column] for column in columns]
    is_marked = any(isinstance(cell, ClassName) or cells.as_list(cell) is not None for cell in found)
    return "they have no label" if is_marked and all(map(is_empty, found)) else None


def is_empty(cell: Any) -> bool:
    return not cells.cell_text(cell).strip() or cells.as_list(cell) in ([], [""])


def options(
    table: Table, columns: Mapping[str, str], unlisted: Sequence[str], others: Sequence[str], notes: Notes
) -> dict[str, dict[str, None]]:
    """Returns the sorted options of each `unlisted` question, from its column. Each is spelt as most rows spell it."""
    every_column, columns = list(columns.values()), {name: columns[name] for name in unlisted}
    spellings: dict[str, dict[str, Counter[str]]] = {name: defaultdict(Counter) for name in columns}
    places: dict[tuple[str, str], str] = {}
    for row in rows(table, every_column, others, unused := Notes()):
        for name, column in columns.items():
            try:
                text = cells.label_text(row.cells[column]).strip()
            except ValueError as error:
                raise table.refuse(str(error), f"{row.place}, column {column!r}") from None
            if text:
                spellings[name][key := cells.unpunctuated(text)][text] += 1
                places.setdefault((name, key), row.place)
            if len(spellings[name]) > MAX_LEARNED_OPTIONS:
                raise table.refuse(f"{column!r} has over {MAX_LEARNED_OPTIONS:,} labels, which is a choice's limit")
    found = {}
    for name, column in columns.items():
        labels = {key: counts.most_common(1)[0][0] for key, counts in spellings[name].items()}
        if not labels:
            raise table.refuse(" ".join([f"no row has a label in {column!r}.", *unused.lines()]))
        for key, label in labels.items():
            parts = [cells.unpunctuated(part) for part in re.split("[#|;,]", label.strip("{}"))]
            if len(set(parts)) > 1 and all(part in labels for part in parts):
                advice = "If that is one option, list the options in a question file"
                raise table.refuse(f"it has several labels, {label[:80]!r}. {advice}", places[name, key])
            if fold(label) in _LIKE_MISSING and (label != "-1" or ("2" in labels and "-2" not in labels)):
                notes.others.append(f"The label {label!r} is an option. If it means no label, delete those rows.")
        if len(labels) == 1:
            notes.others.append(f"Every row has the same label in {column!r}, so the question has only one option.")
        found[name] = dict.fromkeys(sorted(labels.values(), key=cells.plain))
    return found


def reader(question: Question, notes: Notes) -> Callable[[Any], str]:
    """Returns a `cells.label_reader` that notes each label that it reads as an option of another name."""
    read = cells.label_reader(question)

    def is_option(name: str) -> bool:
        try:
            read(name)
        except ValueError:
            return False
        return True

    # Whether the question knows a ClassLabel by its numbers alone, as a noul knows "neg" and "pos" as 0 and 1.
    is_by_number: bool | None = None

    def read_and_note(cell: Any) -> str:
        nonlocal is_by_number
        if isinstance(cell, ClassName) and is_by_number is None:
            is_by_number = not any(map(is_option, cell.names)) and is_option("0")
        if isinstance(cell, ClassName) and is_by_number:
            label, option = str(cell), read(cell.number)
            how = f"{option!r}, because its number is {cell.number}"
        else:
            option = read(cell)
            is_exact = question.kind != "choice" or option == cells.cell_text(cell)
            if is_exact or not _differs_in_punctuation(label := cells.label_text(cell), option):
                return option
            how = f"{option!r}. To keep them apart, list both as options in a question file"
        if len(notes.renamed) < _SHOWN:
            notes.renamed[label] = how
        return option

    return read_and_note


def _differs_in_punctuation(label: str, option: str) -> bool:
    return cells.plain(label) != cells.plain(option) and cells.unpunctuated(label) == cells.unpunctuated(option)
