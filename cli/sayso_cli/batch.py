"""`sayso batch`."""

from pathlib import Path
from typing import Annotated

import typer

from sayso.errors import SaysoError
from sayso_cli import rows
from sayso_cli.target import with_target
from sayso_cli.terminal import echo


@with_target
def batch(
    file: rows.RowsFile,
    question: Annotated[
        Path, typer.Option(help="A JSON file of System One questions, or a saved question's name.", metavar="FILE")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new .csv, .jsonl or .parquet file.", metavar="FILE")
    ],
    text: rows.Text = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", help="A column to pass through; may be repeated.", show_default="id")
    ] = None,
    keep_columns: Annotated[bool, typer.Option("--keep-columns", help="Pass every column through.")] = False,
    encoding: rows.Encoding = None,
    sheet: rows.Sheet = None,
    header_line: rows.HeaderLine = None,
    quoting: rows.Quoting = None,
    *,
    target: rows.TargetOptions,
) -> None:
    """Decide every row of a file, or those that an earlier attempt left."""
    from sayso.data import batch
    from sayso.data.jobs import PinnedDecider
    from sayso.data.tables import cells
    from sayso.data.tables.table import Table

    table, name = Table(file, encoding, sheet, header_line, quoting), str(question)
    is_name = name == question.stem and not question.is_file()
    questions = cells.checked({name: name} if is_name else cells.read_unchecked(question), name, with_names=True)
    prepared = batch.prepare(table, questions, text or ["text"], ids or [], output, keep_all=keep_columns)
    with target.open() as (decider, progress):
        failed = batch.write(prepared, PinnedDecider.of(decider, target.concurrency, progress), output)
    echo(f"Wrote {output}: {prepared.size:,} rows, of which {failed:,} failed.")
    if failed == prepared.size:
        raise SaysoError(f"Every row failed. The reasons are in {output}.")
