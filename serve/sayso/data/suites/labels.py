"""Reads a table's columns of labels, with the marks that annotation tools leave beside them."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from sayso.core.arguments import argument
from sayso.core.decision import MAX_LEARNED_OPTIONS, Question
from sayso.data.suites.suite import Notes
from sayso.data.tables import cells, picked
from sayso.data.tables.header import fold
from sayso.data.tables.parquet_reader import ClassName
from sayso.data.tables.table import BaseTable, Row, Wanted

_SHOWN = 12
# The column and the values with which Prodigy and Label Studio say that a row's label is not to be used.
_REJECTIONS = {"answer": ("reject", "ignore"), "was_cancelled": ("true",)}
# Argilla 1 has these beside its column `annotation`.
_ARGILLA_REJECTIONS = {"status": ("discarded",)}
_PRODIGY_COLUMN = "_task_hash"
# How R, pandas, databases and spreadsheets write a missing value, and `datasets` a missing label.
_LIKE_MISSING = ("na", "<na>", "nan", "null", "\\n", "#n/a", "-1")


def rows(
    table: BaseTable, columns: Sequence[str], others: Sequence[str], notes: Notes, sets: Collection[str] = ()
) -> Iterator[Row]:
    """Yields the rows with the labels' `columns` and the `others`, except those marked as having no right label.

    `sets` are those of the columns in which an empty cell is a label too.
    """
    asked = set(map(fold, [*columns, *others]))
    rejections = _REJECTIONS | (_ARGILLA_REJECTIONS if "annotation" in map(fold, columns) else {})
    rejections = {name: values for name, values in rejections.items() if columns and name not in asked}
    # Argilla 2 has a list of responses, and a list that says which of them were submitted.
    statuses = {column: f"{column}.status" for column in columns if _has_responses(column)}
    verdict = next((column for column in columns if fold(column) == "answer"), None)
    added = (*rejections, *statuses.values(), _PRODIGY_COLUMN, picked.REASON, picked.EXACT)
    marks = [name for name in added if fold(name) not in asked]
    for row in _whole_rows(table, Wanted([*others, *columns], marks=marks), sets):
        for column, status in statuses.items():
            if status in row.cells:
                row.cells[column] = _submitted(row.cells[column], row.cells[status])
        # If Prodigy's verdict is itself the label, "reject" is a right answer, and "ignore" is still none.
        here = rejections | ({verdict: ("ignore",)} if verdict and _PRODIGY_COLUMN in row.cells else {})
        if reason := _rejection(row, here) or _lack(row, columns, sets):
            notes.rows_left_out[reason] += 1
        else:
            yield row


def _whole_rows(table: BaseTable, wanted: Wanted, sets: Collection[str]) -> Iterator[Row]:
    """A JSON object may leave a set's field out. If all of them do, its name is more likely a mistake."""
    unseen: dict[str, Row | None] = dict.fromkeys(sets)
    for row in table.rows(wanted):
        absent = set(wanted.needed) - row.cells.keys()
        if row.problem and not (row.whole and absent.issubset(sets)):
            raise table.refuse(row.problem, row.place)
        unseen = {column: first or row for column, first in unseen.items() if column in absent}
        yield Row(row.place, dict.fromkeys(absent) | row.cells) if absent else row
    if first := next(iter(unseen.values()), None):
        raise table.refuse(str(first.problem), first.place)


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


def _lack(row: Row, columns: Sequence[str], sets: Collection[str]) -> str | None:
    """An empty cell may be an oversight, but an empty list or a ClassLabel of -1 says that there is no label."""
    found = [row.cells[column] for column in columns]
    if not found or not all(map(is_empty, found)):
        return None
    if row.cells.get(picked.REASON):
        return None if any(cells.as_list(row.cells[column]) == [] for column in sets) else "they have no label yet"
    if not all(is_unanswered(column, row.cells[column]) for column in sets):
        return None
    is_marked = any(isinstance(cell, ClassName) or cells.as_list(cell) is not None for cell in found)
    return "they have no label" if is_marked else None


def _has_responses(column: str) -> bool:
    """Says whether a column's list has an item for each person who answered, as in Argilla 2."""
    return fold(column).endswith(".responses")


def is_unanswered(column: str, cell: Any) -> bool:
    """Says whether a set's cell has no label, as opposed to the empty set."""
    return _has_responses(column) and is_empty(cell)


def is_empty(cell: Any) -> bool:
    return not cells.cell_text(cell).strip() or cells.as_list(cell) in ([], [""])


def options(
    tables: Sequence[BaseTable],
    columns: Mapping[str, str],
    unlisted: Sequence[str],
    others: Sequence[str],
    notes: Notes,
    separator: str | None,
    may_be_sets: Collection[str],
) -> tuple[dict[str, dict[str, None]], Counter[str]]:
    """Returns the sorted options of each `unlisted` question, from its column. Each is spelt as most rows spell it.

    It also counts the rows that have several labels, which only `may_be_sets` may have.
    """
    spellings: dict[str, dict[str, Counter[str]]] = {name: defaultdict(Counter) for name in unlisted}
    places: dict[tuple[str, str], tuple[BaseTable, str]] = {}
    unused, several, sets = Notes(), Counter[str](), [columns[name] for name in may_be_sets]
    every_row = ((table, row) for table in tables for row in rows(table, [*columns.values()], others, unused, sets))
    for table, row in every_row:
        for name in unlisted:
            try:
                texts = _texts(column := columns[name], row, separator, may_be_set=name in may_be_sets)
            except ValueError as error:
                raise table.refuse(str(error), f"{row.place}, column {column!r}") from None
            if len(by_key := {cells.unpunctuated(text): text for text in texts if text}) > 1:
                several[name] += 1
            for key, text in by_key.items():
                spellings[name][key][text] += 1
                places.setdefault((name, key), (table, row.place))
            if len(spellings[name]) > MAX_LEARNED_OPTIONS:
                raise table.refuse(f"{column!r} has over {MAX_LEARNED_OPTIONS:,} labels, which is a question's limit")
    found = {}
    for name in unlisted:
        labels = {key: counts.most_common(1)[0][0] for key, counts in spellings[name].items()}
        if not labels:
            raise tables[0].refuse(" ".join([f"no row has a label in {columns[name]!r}.", *unused.lines()]))
        if {key: counts.total() for key, counts in spellings[name].items()} == dict.fromkeys("01", several[name]):
            raise tables[0].refuse(
                f"the labels in {columns[name]!r} are vectors such as [0, 1]. List their names instead"
            )
        alone = {cells.unpunctuated(label.strip("{}")) for label in labels.values()}
        for key, label in labels.items():
            parts = [cells.unpunctuated(part) for part in re.split("[#|;,]", label.strip("{}"))]
            if len(set(parts)) > 1 and alone.issuperset(parts):
                table, place = places[name, key]
                advice = (
                    f"For a set, name what is between them with {argument('separator')}. "
                    "If that is one option, list the options in a question file"
                )
                raise table.refuse(f"it has several labels, {label[:80]!r}. {advice}", place)
            if fold(label) in _LIKE_MISSING and (label != "-1" or ("2" in labels and "-2" not in labels)):
                notes.warnings.append(f"The label {label!r} is an option. If it means no label, delete those rows.")
        if len(labels) == 1:
            notes.warnings.append(
                f"Every row has the same label in {columns[name]!r}, so the question has only one option."
            )
        found[name] = dict.fromkeys(sorted(labels.values(), key=cells.plain))
    return found, several


def _texts(column: str, row: Row, separator: str | None, *, may_be_set: bool) -> list[str]:
    cell = row.cells[column]
    # People whose responses differ have not given a set between them.
    is_disputed = _has_responses(column) and not all(isinstance(each, list) for each in cells.as_list(cell) or ())
    return cells.label_texts(cell, separator) if may_be_set and not is_disputed else [cells.label_text(cell).strip()]


def reader(question: Question, notes: Notes, separator: str | None) -> Callable[[Any], cells.Label]:
    """Returns a `cells.label_reader` for one column. It notes each label that it reads as an option of another name."""
    read, warned = cells.option_reader(question), itertools.count()

    def is_option(name: str) -> bool:
        try:
            read(name)
        except ValueError:
            return False
        return True

    def note(label: str, option: str, why: str | None) -> str:
        merged = notes.merged.setdefault(question.name, {})
        if why and label not in merged and next(warned) < _SHOWN:
            notes.warnings.append(f"The label {label[:80]!r} is read as {option!r}{why}.")
        merged[label] = option
        return option

    # Whether the question knows a ClassLabel by its numbers alone, as a noul knows "neg" and "pos" as 0 and 1.
    is_by_number: bool | None = None

    def read_and_note(cell: Any) -> str:
        nonlocal is_by_number
        if isinstance(cell, ClassName) and is_by_number is None:
            is_by_number = not any(map(is_option, cell.names)) and is_option("0")
        if isinstance(cell, ClassName) and is_by_number:
            return note(str(cell), read(cell.number), f", because its number is {cell.number}")
        option = read(cell)
        if question.kind not in ("choice", "set") or option == cell or option == (label := str(cells.label_text(cell))):
            return option
        # Another letter case is not worth a warning.
        is_other = cells.plain(label) != cells.plain(option) and cells.unpunctuated(label) == cells.unpunctuated(option)
        return note(
            label, option, ". To keep them apart, list both as options in a question file" if is_other else None
        )

    return cells.set_reader(question, read_and_note, separator) if question.kind == "set" else read_and_note
