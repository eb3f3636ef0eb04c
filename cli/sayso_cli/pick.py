"""`sayso pick`."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from sayso_cli import rows
from sayso_cli.flags import with_options
from sayso_cli.target import with_target
from sayso_cli.terminal import Steps, echo

_REASONS = {
    "uncertain": "that the model is least certain of",
    "spread": "spread over the states, since the question has no fit",
    "random": "drawn at random",
    "acted": "drawn at random from the answers that were acted on",
}


@with_target
@with_options(**rows.READING, **rows.LOG)
def pick(
    data: Annotated[Path, typer.Argument(help="A file of rows, or a decision log's folder.", metavar="ROWS")],
    output: rows.NewFile,
    n: Annotated[int, typer.Option("-n", help="The number of rows to pick.")] = 100,
    question: Annotated[
        Path | None,
        typer.Option(
            help="A JSON file of one question, or a saved question's name.",
            metavar="FILE",
            show_default="the only saved question",
        ),
    ] = None,
    skip: Annotated[
        list[Path] | None,
        typer.Option(help="An earlier round's table, or a suite, whose rows are not picked; may be repeated."),
    ] = None,
    random_share: Annotated[
        float | None, typer.Option(help="The share to draw at random, for a threshold.", show_default="0.15")
    ] = None,
    seed: Annotated[int, typer.Option(help="It decides the random draws.")] = 0,
    text: rows.Text = None,
    ids: rows.Ids = None,
    *,
    target: rows.TargetOptions,
    **reading: Any,
) -> None:
    """Choose the rows to label next, and write them with the model's guess and an empty column of labels."""
    import sayso
    from sayso.data.tables import writers

    writers.new_format(output)
    with Steps() as steps, ExitStack() as stack:
        picks = sayso.pick(
            data,
            lambda: stack.enter_context(target.load(steps)),
            n=n,
            question=question,
            skip=skip,
            random_share=random_share,
            seed=seed,
            text=text or "text",
            ids=ids or (),
            concurrency=target.concurrency,
            progress=steps,
            **reading,
        )
    picks.save(output)
    for note in picks.notes.lines():
        echo(note, err=True)
    if picks.counts["uncertain"] and not skip:
        echo("Rows that have labels already may be among these. --skip SUITE leaves them out.", err=True)
    counts = ", and ".join(f"{count:,} {_REASONS[reason]}" for reason, count in picks.counts.most_common())
    echo(f"Wrote {output}: {len(picks.rows):,} rows, {counts}.")
    columns = "".join(f" --text {shlex.quote(column)}" for column in text or ())
    echo("Fill in label for every row, also where the guess is right, and keep the columns that begin with x_.")
    echo(f"Then give it to sayso suite build{columns} with your --question.")
