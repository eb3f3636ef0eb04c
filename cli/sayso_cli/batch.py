"""`sayso batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sayso.errors import SaysoError
from sayso_cli import rows
from sayso_cli.flags import with_options
from sayso_cli.target import with_target
from sayso_cli.terminal import echo


@with_target
@with_options(**rows.READING)
def batch(
    file: rows.RowsFile,
    question: Annotated[
        Path, typer.Option(help="A JSON file of System One questions, or a saved question's name.", metavar="FILE")
    ],
    output: rows.NewFile,
    text: rows.Text = None,
    ids: rows.Ids = None,
    keep_columns: Annotated[bool, typer.Option("--keep-columns", help="Pass every column through.")] = False,
    *,
    target: rows.TargetOptions,
    **reading: Any,
) -> None:
    """Decide every row of a file, or those that an earlier attempt left."""
    from sayso.data.batch import Batch, write
    from sayso.data.columns import Columns
    from sayso.data.jobs import PinnedDecider
    from sayso.data.tables import cells, writers
    from sayso.data.tables.table import Table

    table, questions = Table(file, **reading), cells.named_or_written(question)
    # A model is slow to load, so what can be refused without it is refused first.
    as_lines = writers.new_format(output) == ".jsonl"
    job = Batch(table, questions, text or ["text"], ids or [], keep_all=keep_columns)
    Columns(questions, job.kept).types(as_lines=as_lines)
    with target.open() as (decider, progress):
        failed = write(job, PinnedDecider.of(decider, target.concurrency, progress), output)
    echo(f"Wrote {output}: {job.size:,} rows, of which {failed:,} failed.")
    if failed == job.size:
        raise SaysoError(f"Every row failed. The reasons are in {output}.")
