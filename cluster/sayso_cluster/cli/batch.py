"""`sayso batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sayso.errors import SaysoError
from sayso.settings import ModelSettings
from sayso_cluster.cli.flags import Model, Timeout, Url, with_flags
from sayso_cluster.cli.rows import Asking, Concurrency, Encoding, QuestionFile, Text, UrlModel
from sayso_cluster.cli.terminal import printable


@with_flags(ModelSettings)
def batch(
    file: Annotated[Path, typer.Argument(help="CSV, TSV, JSON Lines or Parquet.")],
    question: QuestionFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new .csv or .jsonl file.", metavar="FILE")],
    text: Text = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", help="A column to pass through; may be repeated.", show_default="id")
    ] = None,
    encoding: Encoding = None,
    url: Url = None,
    model: Model = None,
    url_model: UrlModel = "jev-latest",
    concurrency: Concurrency = None,
    timeout: Timeout = 600,
    **flags: Any,
) -> None:
    """Decide every row of a file, or those that an earlier attempt left."""
    asking = Asking.of(url, model, flags, url_model, timeout, concurrency)
    from sayso.evaluation import batch, cells
    from sayso.evaluation.tables import Table

    job = batch.plan(Table(file, encoding), cells.read_questions(question), text or ["text"], ids or [], output)
    failed = asking.run(lambda target, progress: batch.decide(job, target, progress))
    typer.echo(printable(f"Wrote {output}: {job.size:,} rows, of which {failed:,} failed."))
    if failed == job.size:
        raise SaysoError(f"Every row failed. The reasons are in {output}.")
