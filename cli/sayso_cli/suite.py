"""`sayso suite`."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from sayso.errors import SettingsError
from sayso_cli.rows import Encoding, HeaderLine, Quoting, Sheet, Text
from sayso_cli.terminal import echo

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Freeze and verify a suite of your own rows.")
QUESTIONS = "questions.json"
_LABELS_SHOWN = 12


@app.command()
def build(
    data: Annotated[
        Path,
        typer.Argument(help="CSV, TSV, .xlsx, JSON Lines, JSON or Parquet; gzip too. Or a decision log's folder."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The suite's folder.", metavar="DIR")],
    question: Annotated[
        Path | None,
        typer.Option(
            help="A JSON file of questions. Without it, each --label makes a choice among that column's labels. "
            "With neither, DATA holds logged requests.",
            metavar="FILE",
        ),
    ] = None,
    text: Text = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            help="The column of right answers. For one of several questions in a file, write QUESTION=COLUMN.",
            show_default="label, or each question's name",
        ),
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="A column that says train or test, in place of --fit-share.", metavar="COLUMN")
    ] = None,
    rows: Annotated[int | None, typer.Option(help="The most rows to choose.", show_default="all", min=1)] = None,
    fit_share: Annotated[
        float | None, typer.Option(help="The share of them to fit on.", show_default="0.5", min=0, max=1)
    ] = None,
    seed: Annotated[int, typer.Option(help="It decides which rows are chosen, and their parts.")] = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
    header_line: HeaderLine = None,
    quoting: Quoting = None,
    tenant: Annotated[
        str | None, typer.Option(help="For a decision log: whose feedback to use.", show_default="the only one")
    ] = None,
    states: Annotated[
        Path | None,
        typer.Option(help="For a decision log without states: a file of them. It needs --question.", metavar="FILE"),
    ] = None,
) -> None:
    """Freeze labelled rows and their questions, logged requests, or a decision log's feedback as a suite."""
    from sayso.core import documents
    from sayso.data.suites import building, feedback, labels
    from sayso.data.tables import cells
    from sayso.data.tables.header import fold
    from sayso.data.tables.table import Table

    if split and fit_share is not None:
        raise SettingsError("Give --split or --fit-share, not both.")
    labelled, unlisted, notes = None, [], labels.Notes()
    if data.is_dir():
        if (
            label
            or split
            or bool(states) != bool(question)
            or (not states and (text or encoding or sheet or header_line or quoting is not None))
        ):
            raise SettingsError(
                f"{data} is a folder, and so is read as a decision log. Give --states and --question together, or "
                "neither. The other options for a file's rows are then for --states, except --label and --split."
            )
        own = None
        if states and question:
            asked_before = cells.typed(cells.read_questions(question))
            own = feedback.States(Table(states, encoding, sheet, header_line, quoting), text or ["text"], asked_before)
        join = feedback.Join(data, tenant, own)
        table, question, text = Table(join.write(output)), None, None
        for note in join.notes():
            echo(note, err=True)
    elif tenant or states:
        raise SettingsError(f"--tenant and --states are for a decision log's folder, and {data} is not a folder.")
    else:
        table = Table(data, encoding, sheet, header_line, quoting)
    if question or label:
        asked = cells.read_unchecked(question) if question else {name: _choice_about(name) for name in label or ()}
        # A choice without options gets a stand-in, so that a mistake in the file is found before any row is read.
        unlisted = [name for name, each in asked.items() if _lacks_options(each)] if isinstance(asked, dict) else []
        questions = cells.checked(_with_options(asked, {name: {"": None} for name in unlisted}), question or data)
        columns = _label_columns(list(questions), label or []) if question else {name: name for name in questions}
        if {fold(column) for column in columns.values()} & set(map(fold, text or ["text"])):
            raise SettingsError("The label's column is among the state's, so the model would read the answer.")
        if unlisted:
            others = [*(text or ["text"]), *filter(None, [split])]
            found = labels.options(table, columns, unlisted, others, notes)
            questions = cells.checked(_with_options(questions, found), data)
        labelled = building.Labelled(questions, text or ["text"], columns, split)
    elif text or split:
        raise SettingsError("--text and --split need --question or --label.")
    built = building.build(table, labelled, output, seed, rows, 0.5 if fit_share is None else fit_share, notes)
    if labelled and unlisted:
        documents.write(output / QUESTIONS, [documents.pretty(labelled.questions)], built.mode)
        echo(f"The options are taken from the labels. Clients must send the questions in {output / QUESTIONS}.")
    for note in notes.lines():
        echo(note, err=True)
    manifest = built.manifest
    parts = f"{manifest.fit_rows:,} to fit and {manifest.test_rows:,} to test"
    echo(f"Wrote {output}: {built.size:,} of {manifest.source.rows:,} rows, {parts}.")
    found_labels: dict[str, Counter[str]] = defaultdict(Counter)
    for case in built.cases():
        for name, value in case.labels.items():
            found_labels[name][value] += 1
    for name, counted in list(found_labels.items())[:_LABELS_SHOWN]:
        counts = ", ".join(f"{label} ({count:,})" for label, count in counted.most_common(_LABELS_SHOWN))
        more = f", and {len(counted) - _LABELS_SHOWN} more" if len(counted) > _LABELS_SHOWN else ""
        echo(f"Labels{f' of {name}' if len(found_labels) > 1 else ''}: {counts}{more}.")


def _choice_about(column: str) -> dict[str, Any]:
    """A fit is found by its wording, so the instructions keep two columns with the same labels apart."""
    return {"type": "choice", "instructions": f"Which {column} fits best?"}


def _lacks_options(question: object) -> bool:
    return isinstance(question, dict) and question.get("type") == "choice" and "criteria" not in question


def _with_options(questions: Any, options: dict[str, dict[str, None]]) -> Any:
    if not options:
        return questions
    return questions | {name: questions[name] | {"criteria": found} for name, found in options.items()}


def _label_columns(names: list[str], given: list[str]) -> dict[str, str]:
    """Returns each question's column. `given` holds the values of --label."""
    columns = {name: name if len(names) > 1 else "label" for name in names}
    for value in given:
        name, is_pair, column = value.partition("=")
        if is_pair and name in columns:
            columns[name] = column
        elif len(names) == 1:
            columns[names[0]] = value
        else:
            raise SettingsError(f"--label {value} should be QUESTION=COLUMN. The questions are {', '.join(names)}.")
    return columns


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(help="The suite's folder.", metavar="SUITE")],
    source: Annotated[
        Path | None, typer.Option(help="The file that it was built from. Default: the one beside it.", metavar="FILE")
    ] = None,
) -> None:
    """Check that a suite and its source are as they were frozen."""
    from sayso.data.suites import suite

    opened = suite.open_suite(folder)
    checked = suite.verify_source(opened, source)
    echo(f"{folder} is intact: {opened.size:,} rows, SHA-256 {opened.manifest.suite_sha256}.")
    missing = f"Its source, {opened.manifest.source.name}, was not found, and so not checked. Name it with --source."
    echo(f"Its source, {checked}, is unchanged." if checked else missing)
