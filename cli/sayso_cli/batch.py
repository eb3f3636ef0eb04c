"""`sayso batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sayso.errors import SaysoError
from sayso.settings import ModelSettings
from sayso_cli.flags import Model, Timeout, Url, with_flags
from sayso_cli.rows import Asking, Concurrency, Encoding, HeaderLine, QuestionFile, RowsFile, Sheet, Text, UrlModel
from sayso_cli.terminal import printable


@with_flags(ModelSettings)
def batch(
    file: RowsFile,
    question: QuestionFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new .csv, .jsonl or .parquet file.", metavar="FILE")
    ],
    text: Text = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", help="A column to pass through; may be repeated.", show_default="id")
    ] = None,
    keep_columns: Annotated[bool, typer.Option("--keep-columns", help="Pass every column through.")] = False,
    encoding: Encoding = None,
    sheet: Sheet = None,
    header_line: HeaderLine = None,
    url: Url = None,
    model: Model = None,
    url_model: UrlModel = "jev-latest",
    concurrency: Concurrency = None,
    timeout: Timeout = 600,
    **flags: Any,
) -> None:
    """Decide every row of a file, or those that an earlier attempt left."""
    asking = Asking.of(url, model, flags, url_model, timeout, concurrency)
    from sayso.tools.evaluation import batch, cells
    from sayso.tools.evaluation.tables import Table

    table, questions = Table(file, encoding, sheet, header_line), cells.read_questions(question)
    job = batch.plan(table, questions, text or ["text"], ids or [], output, keep_all=keep_columns)
    failed = asking.run(lambda target, progress: batch.decide(job, target, progress))
    typer.echo(printable(f"Wrote {output}: {job.size:,} rows, of which {failed:,} failed."))
    if failed == job.size:
        raise SaysoError(f"Every row failed. The reasons are in {output}.")
