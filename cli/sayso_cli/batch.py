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
    output: rows.NewFile,
    text: rows.Text = None,
    ids: rows.Ids = None,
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

    table, questions = Table(file, encoding, sheet, header_line, quoting), cells.named_or_written(question)
    prepared = batch.prepare(table, questions, text or ["text"], ids or [], output, keep_all=keep_columns)
    with target.open() as (decider, progress):
        failed = batch.write(prepared, PinnedDecider.of(decider, target.concurrency, progress), output)
    echo(f"Wrote {output}: {prepared.size:,} rows, of which {failed:,} failed.")
    if failed == prepared.size:
        raise SaysoError(f"Every row failed. The reasons are in {output}.")
