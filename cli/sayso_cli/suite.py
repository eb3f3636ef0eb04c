"""`sayso suite`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from sayso.errors import DataError, SettingsError
from sayso_cli.rows import Encoding, HeaderLine, RowsFile, Sheet, Text
from sayso_cli.terminal import echo

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Freeze and verify a suite of your own rows.")
_LABELS_SHOWN = 12


@app.command()
def build(
    data: RowsFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The suite's folder.", metavar="DIR")],
    question: Annotated[
        Path | None,
        typer.Option(help="A JSON file with one question. Without it, DATA holds logged requests.", metavar="FILE"),
    ] = None,
    text: Text = None,
    label: Annotated[str | None, typer.Option(help="The column of right answers.", show_default="label")] = None,
    rows: Annotated[int | None, typer.Option(help="The most rows to choose.", show_default="all", min=1)] = None,
    fit_share: Annotated[float, typer.Option(help="The share of them to fit on.", min=0, max=1)] = 0.5,
    seed: Annotated[int, typer.Option(help="It decides which rows are chosen, and their parts.")] = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
    header_line: HeaderLine = None,
) -> None:
    """Freeze labelled rows and a question, or logged requests, as a suite."""
    from sayso.tools.evaluation import cells, suite
    from sayso.tools.evaluation.header import fold
    from sayso.tools.evaluation.tables import Table

    labelled = None
    if question:
        labelled = suite.Labelled(cells.read_questions(question), text or ["text"], label or "label")
        if len(labelled.questions) > 1:
            raise DataError(f"{question} has {len(labelled.questions)} questions, and a column of labels is for one.")
        if fold(labelled.label) in map(fold, labelled.text):
            raise SettingsError("The label's column is among the state's, so the model would read the answer.")
    elif text or label:
        raise SettingsError("--text and --label need --question.")
    built, ignored = suite.build(Table(data, encoding, sheet, header_line), labelled, output, seed, rows, fit_share)
    if ignored:
        keys = ", ".join(map(repr, ignored))
        echo(f"These keys have no effect: {keys}. A right answer goes in its question, as label.", err=True)
    manifest = built.manifest
    parts = f"{manifest.fit_rows:,} to fit and {manifest.test_rows:,} to test"
    echo(f"Wrote {output}: {built.size:,} of {manifest.source.rows:,} rows, {parts}.")
    if labels := Counter(label for case in built.cases() for label in case.labels.values()):
        counts = ", ".join(f"{label} ({count:,})" for label, count in labels.most_common(_LABELS_SHOWN))
        more = f", and {len(labels) - _LABELS_SHOWN} more" if len(labels) > _LABELS_SHOWN else ""
        echo(f"Labels: {counts}{more}.")


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(help="The suite's folder.", metavar="SUITE")],
    source: Annotated[
        Path | None, typer.Option(help="The file that it was built from. Default: the one beside it.", metavar="FILE")
    ] = None,
) -> None:
    """Check that a suite and its source are as they were frozen."""
    from sayso.tools.evaluation import suite

    opened = suite.open_suite(folder)
    checked = suite.verify_source(opened, source)
    echo(f"{folder} is intact: {opened.size:,} rows, SHA-256 {opened.manifest.suite_sha256}.")
    missing = f"Its source, {opened.manifest.source.name}, was not found, and so not checked. Name it with --source."
    echo(f"Its source, {checked}, is unchanged." if checked else missing)
