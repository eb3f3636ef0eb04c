"""Builds a suite from frames, files and decision logs."""

import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from sayso.core import documents
from sayso.core.arguments import argument
from sayso.core.questions import parse_questions
from sayso.data.suites import feedback, labels
from sayso.data.suites.freezing import freeze
from sayso.data.suites.new_options import NewOptions
from sayso.data.suites.reading import Labelled
from sayso.data.suites.suite import JOINED, QUESTIONS, TEMPORARY, Notes, Suite
from sayso.data.tables import cells
from sayso.data.tables.cells import QuestionSource
from sayso.data.tables.header import fold
from sayso.data.tables.table import BaseTable, Table, is_folder, is_path, listed, open_table
from sayso.errors import SettingsError

LabelColumns = str | Sequence[str] | Mapping[str, str]


def build_suite(
    data: Any,
    *,
    label: LabelColumns | Literal[False] | None = None,
    questions: QuestionSource | None = None,
    text: str | Sequence[str] | None = None,
    separator: str | None = None,
    split: str | None = None,
    rows: int | None = None,
    fit_share: float | None = None,
    seed: int = 0,
    encoding: str | None = None,
    sheet: str | None = None,
    header_line: int | None = None,
    quoting: bool | None = None,
    tenant: str | None = None,
    states: Any = None,
) -> Suite:
    """Freezes labelled rows and their questions as a `Suite`, as `sayso suite build` does.

        suite = sayso.build_suite(frame, label="intent")
        suite = sayso.build_suite(["tickets.csv", "decisions/"], questions={"refund": Noul(instructions="A refund?")})

    Args:
        data: A pandas, Polars or Arrow table, a file's path, a decision log's folder, or a list of these.
        label: The column of right answers, several columns, or a column by each question's name. The default is
            `label`, or with several questions each one's name. With False, the suite has no labels.
        questions: Questions by name, or a question file. Without them, each label's column becomes a choice among
            its labels, or a set if some row has several. With neither these nor `label`, a table holds logged requests.
        text: The column that is the state, or several that make an object. The default is `text`.
        separator: What stands between a set's labels in a cell of text, such as `|`. A list needs none.
        split: A column that says train or test.
        rows: The most rows to choose. The default is all.
        fit_share: Without `split`, the share of each label's states to fit on. The default is 0.8. Beside
            rows that `pick` drew at random, it is 1, and is only for the rows that were not picked.
        seed: It decides which rows are chosen, and their parts.
        encoding, sheet, header_line, quoting: How every file is read, where that cannot be found out.
        tenant: Whose feedback to take from a log that has several tenants.
        states: A table or a file of the states, for a log that does not hold them.

    A row that cannot be read raises `DataError`. `suite.notes` tell what was left out or merged.
    """
    given = list(data) if isinstance(data, list | tuple) else [data]
    logs = [Path(each) for each in given if is_folder(each)]
    columns, has_states = listed(text) or ["text"], states is not None
    reading = (encoding, sheet, header_line, quoting)
    tables = [
        open_table(each, reading, f"Frame {number}" if len(given) > 1 else "The frame")
        for number, each in enumerate(given, 1)
        if not is_folder(each)
    ]
    has_file = is_path(states) or any(isinstance(table, Table) for table in tables)
    mistakes = {
        "Give a frame, a file or a decision log's folder to build the suite from.": not given,
        f"{argument('separator')} should not be empty.": separator == "",
        f"{argument('rows')} should be 1 or more.": rows is not None and rows < 1,
        f"{argument('header_line')} should be 1 or more.": header_line is not None and header_line < 1,
        f"{argument('fit_share')} should be from 0 to 1.": not 0 <= (fit_share or 0) <= 1,
        f"Give {argument('split')} or {argument('fit_share')}, not both.": split and fit_share is not None,
        f"{_named('tenant', 'states')} are for a decision log's folder, and none is given.": (
            not logs and (tenant or has_states)
        ),
        f"A folder is read as a decision log, where {argument('questions')} goes only with {argument('states')}.": (
            questions and not (has_states or tables)
        ),
        f"A folder is read as a decision log, which has no column for {argument('split')}.": logs and split,
        f"A folder is read as a decision log, which has no column for {argument('label')}.": label and not tables,
        f"{_named('text', 'split')} need {argument('questions')} or {argument('label')}.": (
            ((text and not has_states) or split) and not (questions or label)
        ),
        f"{_named('encoding', 'sheet', 'header_line', 'quoting')} are for files.": (
            not has_file and set(reading) != {None}
        ),
    }
    if mistake := next((message for message, is_made in mistakes.items() if is_made), None):
        raise SettingsError(mistake)
    notes = Notes()
    labelled, has_new_options = _labelled(tables, questions, label, columns, split, separator, notes)
    asked = parse_questions(labelled.questions) if labelled else ()
    if separator and not any(question.kind == "set" for question in asked):
        notes.warnings.append(f"No question is a set, so {argument('separator')} has no effect.")
    options = NewOptions(asked if tables else ())
    own = feedback.States(open_table(states, reading, "The frame of states"), columns, asked) if has_states else None
    with documents.named(Path(tempfile.gettempdir())):
        folder = Path(tempfile.mkdtemp(prefix=TEMPORARY))
    sources: dict[BaseTable, Labelled | None] = dict.fromkeys(tables, labelled)
    try:
        if logs:
            feedback.Join(logs, tenant, own, notes, options).write(folder / JOINED)
            sources[joined := Table(folder / JOINED)] = None
            joined.name = JOINED
            if labelled:
                labelled.questions.update(options.widened(labelled.questions))
        suite = freeze(sources, folder, seed, rows, fit_share, notes)
        if has_new_options or options.changed:
            written = {question.name: question.written() for question in options.changed.values()}
            written |= labelled.questions if labelled and tables else {}
            documents.write(folder / QUESTIONS, [documents.pretty(written)], suite.mode)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(suite, shutil.rmtree, folder, ignore_errors=True)
    return suite


def _named(*names: str) -> str:
    return f"{', '.join(map(argument, names[:-1]))} and {argument(names[-1])}"


def _labelled(
    tables: Sequence[BaseTable],
    questions: QuestionSource | None,
    label: LabelColumns | Literal[False] | None,
    text: Sequence[str],
    split: str | None,
    separator: str | None,
    notes: Notes,
) -> tuple[Labelled | None, bool]:
    """Also says whether a question has taken its options from the labels."""
    if not (questions or label):
        return None, False
    where = questions if is_path(questions) else "questions" if questions else tables[0].name
    if questions and (label is False or not tables):
        return Labelled(cells.checked(cells.unchecked(questions), where), text, {}, split), False
    columns = dict(label) if isinstance(label, Mapping) else {name: name for name in listed(label or None)}
    # A fit is found by its wording, so the instructions keep two columns with the same labels apart.
    choices = {name: {"type": "choice", "instructions": f"Which {name} fits best?"} for name in columns}
    asked = cells.unchecked(questions) if questions else choices
    unlisted = [name for name, each in asked.items() if _lacks_options(each)] if isinstance(asked, Mapping) else []

    def checked(options: Mapping[str, Mapping[str, None]], several: Collection[str] = ()) -> dict[str, Any]:
        sets = {name: {"type": "set", "instructions": f"Which {name} apply?"} for name in several}
        completed = {name: sets.get(name, asked[name]) | {"criteria": found} for name, found in options.items()}
        return cells.checked({**asked, **completed} if completed else asked, where)

    # A question without options gets a stand-in, so that a mistake in the questions is found before any row is read.
    complete = checked({name: {"": None} for name in unlisted})
    if questions:
        columns = _label_columns(list(complete), columns, is_by_name=isinstance(label, Mapping))
    if set(map(fold, columns.values())) & set(map(fold, text)):
        raise SettingsError("The label's column is among the state's, so the model would read the answer.")
    if unlisted:
        may_be_sets = [name for name in columns if not questions or complete[name]["type"] == "set"]
        others = [*text, *listed(split or None)]
        options, several = labels.options(tables, columns, unlisted, others, notes, separator, may_be_sets)
        complete = checked(options, () if questions else several)
        for name, count in () if questions else several.items():
            notes.warnings.append(f"{name!r} is a set, because rows have several labels: {count:,}.")
    return Labelled(complete, text, columns, split, separator), bool(unlisted)


def _lacks_options(question: object) -> bool:
    return isinstance(question, dict) and question.get("type") in ("choice", "set") and "criteria" not in question


def _label_columns(names: list[str], given: Mapping[str, str], *, is_by_name: bool) -> dict[str, str]:
    """Returns each question's column. Unless it `is_by_name`, `given` holds columns, or texts like QUESTION=COLUMN."""
    columns = {name: name if len(names) > 1 else "label" for name in names}
    for key, value in given.items():
        name, is_pair, column = (key, "=", value) if is_by_name else value.partition("=")
        if is_pair and name in columns:
            columns[name] = column
        elif len(names) == 1 and not is_by_name:
            columns[names[0]] = value
        else:
            raise SettingsError(
                f"{argument('label', key)} should be QUESTION=COLUMN. The questions are {', '.join(names)}."
            )
    return columns
