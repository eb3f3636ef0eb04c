"""`sayso suite`."""

from pathlib import Path
from typing import Annotated

import typer

from sayso_cli.flags import with_options
from sayso_cli.rows import LOG, READING, Text
from sayso_cli.terminal import echo

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Freeze and verify a suite of your own rows.")
_LABELS_SHOWN = 12


@app.command()
@with_options(**READING, **LOG)
def build(
    context: typer.Context,
    data: Annotated[
        list[Path],
        typer.Argument(help="CSV, TSV, .xlsx, JSON Lines, JSON or Parquet; gzip too. Or decision logs' folders."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The suite's folder.", metavar="DIR")],
    questions: Annotated[
        Path | None,
        typer.Option(
            "--question",
            help="A JSON file of questions. Without it, each --label makes a choice among that column's labels, "
            "or a set if some row has several. With neither, DATA holds logged requests.",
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
    separator: Annotated[
        str | None, typer.Option(help="What stands between a set's labels in a cell, such as '|'.", metavar="TEXT")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="A column that says train or test, in place of --fit-share.", metavar="COLUMN")
    ] = None,
    rows: Annotated[int | None, typer.Option(help="The most rows to choose.", show_default="all", min=1)] = None,
    fit_share: Annotated[
        float | None, typer.Option(help="The share of them to fit on.", show_default="0.8", min=0, max=1)
    ] = None,
    seed: Annotated[int, typer.Option(help="It decides which rows are chosen, and their parts.")] = 0,
    **_reading: object,
) -> None:
    """Freeze labelled rows and their questions, logged requests, or a decision log's feedback as a suite."""
    from sayso import build_suite
    from sayso.data.suites.suite import QUESTIONS

    # Each flag is the argument of the same name.
    suite = build_suite(**{name: value for name, value in context.params.items() if name != "output"})
    suite.save(output)
    if (suite.folder / QUESTIONS).exists():
        echo(f"The options are taken from the labels. Clients must send the questions in {output / QUESTIONS}.")
    for note in suite.notes.lines():
        echo(note, err=True)
    manifest, found_labels = suite.manifest, suite.label_counts()
    parts = f"{manifest.fit_rows:,} to fit and {manifest.test_rows:,} to test"
    echo(f"Wrote {output}: {suite.size:,} of {manifest.source_rows:,} rows, {parts}.")
    for name, counted in list(found_labels.items())[:_LABELS_SHOWN]:
        counts = ", ".join(f"{label} ({count:,})" for label, count in counted.most_common(_LABELS_SHOWN))
        more = f", and {len(counted) - _LABELS_SHOWN} more" if len(counted) > _LABELS_SHOWN else ""
        echo(f"Labels{f' of {name}' if len(found_labels) > 1 else ''}: {counts}{more}.")


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(help="The suite's folder.", metavar="SUITE")],
    source: Annotated[
        list[Path] | None, typer.Option(help="A file that it was built from. Default: those beside it.", metavar="FILE")
    ] = None,
) -> None:
    """Check that a suite and its source are as they were frozen."""
    from sayso.data.suites.suite import open_suite, verify_sources

    suite = open_suite(folder)
    checked = verify_sources(suite, source or [])
    echo(f"{folder} is intact: {suite.size:,} rows, SHA-256 {suite.manifest.suite_sha256}.")
    for each, path in checked:
        missing = f"Its source, {each.name}, was not found, and so not checked. Name it with --source."
        echo(f"Its source, {path}, is unchanged." if path else missing)
