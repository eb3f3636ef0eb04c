"""`sayso pick`."""

from pathlib import Path
from typing import Annotated

import typer

from sayso_cli import rows
from sayso_cli.target import with_target
from sayso_cli.terminal import echo

_REASONS = {
    "uncertain": "that the model is least certain of",
    "spread": "spread over the states, since the question has no fit",
    "random": "drawn at random",
    "acted": "drawn at random from the answers that were acted on",
}


@with_target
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
    encoding: rows.Encoding = None,
    sheet: rows.Sheet = None,
    header_line: rows.HeaderLine = None,
    quoting: rows.Quoting = None,
    tenant: rows.Tenant = None,
    states: rows.States = None,
    *,
    target: rows.TargetOptions,
) -> None:
    """Choose the rows to label next, and write them with the model's guess and an empty column of labels."""
    from sayso.data.jobs import PinnedDecider
    from sayso.data.picking.picks import Round
    from sayso.data.tables import writers

    writers.new_format(output)
    reading = encoding, sheet, header_line, quoting
    found = Round.of(data, n, question, skip, random_share, seed, text, ids, reading, tenant, states)
    if found.table:
        with target.open(resumes=False) as (decider, progress):
            picks = found.picks(PinnedDecider.of(decider, target.concurrency, progress))
    else:
        picks = found.picks(None)
    picks.save(output)
    for note in picks.notes.lines():
        echo(note, err=True)
    if picks.counts["uncertain"] and not skip:
        echo("Rows that have labels already may be among these. --skip SUITE leaves them out.", err=True)
    counts = ", and ".join(f"{count:,} {_REASONS[reason]}" for reason, count in picks.counts.most_common())
    echo(f"Wrote {output}: {len(picks.rows):,} rows, {counts}.")
    echo("Fill in its column label, and give it to sayso suite build with your --question.")
