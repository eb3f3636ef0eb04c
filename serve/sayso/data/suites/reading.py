"""Reads and checks a suite's rows, from a table of labelled rows or of logged requests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sayso.core.arguments import argument
from sayso.core.questions import StateOnly, parse_questions, validate
from sayso.core.requests import SystemOneRequest
from sayso.data.suites import labels
from sayso.data.suites.suite import Notes, Part
from sayso.data.tables import cells, picked
from sayso.data.tables.header import fold
from sayso.data.tables.table import BaseTable, Row, Wanted
from sayso.errors import InvalidRequestError

# What else a logged request may hold that changes its answer.
_IMAGE_FIELDS = ("assets", "images")
_QUESTION_FIELDS = ("type", "instructions", "criteria")
_IGNORED_SHOWN = 12
# A fit is validated on its own rows, so validation rows are fitted on too.
_PARTS: dict[str, Part] = {
    **dict.fromkeys(("fit", "train", "training", "val", "valid", "validation", "dev"), "fit"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class Labelled:
    """How a table's rows become cases."""

    questions: dict[str, Any]
    text: Sequence[str]
    # Each question's column of labels. It is empty if no labels are read.
    labels: dict[str, str]
    # The column that gives each row's part.
    split: str | None = None
    # What stands between a set's labels in a cell of text.
    separator: str | None = None


class CheckedRow(NamedTuple):
    place: str
    # The part that a column gives, or why the row was picked.
    part: str | None
    # A labelled row's request has no questions, because they are the same for all.
    request: dict[str, Any]
    labels: dict[str, cells.Label]
    # The hash of each question, by its name.
    wordings: dict[str, str]


def labelled_rows(table: BaseTable, labelled: Labelled, notes: Notes) -> Iterator[CheckedRow]:
    questions = parse_questions(labelled.questions)
    read_here = [each for each in questions if each.name in labelled.labels]
    readers = {each.name: labels.reader(each, notes, labelled.separator) for each in read_here}
    sets = {each.name: labelled.labels[each.name] for each in read_here if each.kind == "set"}
    wordings = {question.name: question.sha256 for question in questions}
    others = [*labelled.text, *filter(None, [labelled.split])]
    for row in labels.rows(table, list(labelled.labels.values()), others, notes, sets.values()):
        column = None
        try:
            validate(StateOnly, request := {"state": picked.state(row, labelled.text)})
            part, found = picked.reason(row) or (_part(row.cells[labelled.split]) if labelled.split else None), {}
            for name, read in readers.items():
                cell = row.cells[column := labelled.labels[name]]
                # Of several questions, a row may leave some unlabelled. A set's empty cell is the empty set.
                is_blank = labels.is_unanswered(column, cell) if name in sets else labels.is_empty(cell)
                if not is_blank or len(readers) == 1:
                    found[name] = read(cell)
            if readers and not found:
                raise table.refuse("every label is empty", row.place)
        except (ValueError, InvalidRequestError) as error:
            place = f"{row.place}, column {column!r}" if column and len(readers) > 1 else row.place
            raise table.refuse(str(error), place) from None
        yield CheckedRow(row.place, part, request, found, wordings)


def _part(cell: Any) -> Part:
    if (name := fold(cells.cell_text(cell))) not in _PARTS:
        raise ValueError(f"the part {name[:80]!r} is none of {', '.join(_PARTS)}")
    return _PARTS[name]


def logged_rows(table: BaseTable, notes: Notes) -> Iterator[CheckedRow]:
    ignored: dict[str, None] = {}
    for row in table.rows(Wanted(whole=True)):
        try:
            yield _logged_row(row, ignored)
        except (ValueError, InvalidRequestError) as error:
            raise table.refuse(str(error), row.place) from None
    if ignored:
        keys = ", ".join(map(repr, ignored))
        notes.warnings.append(f"These keys have no effect: {keys}. A right answer goes in its question, as label.")


def _logged_row(row: Row, ignored: dict[str, None]) -> CheckedRow:
    """Returns a logged request, and apart from it the `label` of each question."""
    if row.problem or "questions" not in row.whole:
        advice = f"For rows with labels, give {argument('questions')} or {argument('label')}"
        raise ValueError(row.problem or f"this is no System One request. {advice}")
    request = {name: row.whole[name] for name in ("state", "questions", *_IMAGE_FIELDS) if name in row.whole}
    unknown = {key: value for key, value in row.whole.items() if key not in SystemOneRequest.model_fields}
    found, wordings, keys = {}, {}, list(unknown)
    for question in validate(SystemOneRequest, unknown | request).to_request().questions:
        written, wordings[question.name] = request["questions"][question.name], question.sha256
        if (label := written.pop("label", None)) is not None:
            found[question.name] = cells.label_reader(question)(label)
        keys += [key for key in written if key not in _QUESTION_FIELDS]
    for key in keys:
        if len(ignored) < _IGNORED_SHOWN:
            ignored[key[:30]] = None
    return CheckedRow(row.place, None, request, found, wordings)
