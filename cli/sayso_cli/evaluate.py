"""`sayso eval`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from sayso.errors import SaysoError, SettingsError
from sayso_cli import fits
from sayso_cli.flags import AsJson
from sayso_cli.rows import TargetOptions
from sayso_cli.target import with_target
from sayso_cli.terminal import echo, print_json, print_table

if TYPE_CHECKING:
    from sayso.fitting.comparison import Comparison


class _RunByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = not args or args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if is_named else ["run", *args])


app = typer.Typer(
    cls=_RunByDefault,
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Score a model on a suite, or compare two runs.\n\n`sayso eval SUITE` is short for `sayso eval run SUITE`.",
)


@app.command()
@with_target
def run(
    suite: fits.SuiteFolder,
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's folder.", metavar="DIR")] = Path("run"),
    precision: Annotated[float, typer.Option(help="The accuracy that is wanted.", min=0, max=1)] = 0.9,
    max_error: Annotated[
        float | None,
        typer.Option(help="The share of wrong answers that the threshold allows.", show_default="1 - precision"),
    ] = None,
    risk: fits.Risk = None,
    texts: Annotated[bool, typer.Option(help="Quote the wrong rows' texts in the report.")] = True,
    as_json: AsJson = False,
    *,
    target: TargetOptions,
) -> None:
    """Ask a suite's rows, or those that an earlier attempt left, and score the answers."""
    from sayso.data.suites.suite import open_suite
    from sayso.fitting import evaluation

    # A model is slow to load, so what can be refused without it is refused first.
    evaluation.promise_at(precision, max_error, risk)
    opened = open_suite(suite)
    with target.open() as (decider, progress):
        report = evaluation.evaluate(
            opened,
            decider,
            folder=output,
            precision=precision,
            max_error=max_error,
            risk=risk,
            texts=texts,
            concurrency=target.concurrency,
            progress=progress,
        )
    every = report.summary.parts["all"]
    # The last warning gives the reason.
    failure = report.warnings.pop() if every.failed == every.rows else None
    fits.show(report, as_json=as_json)
    if as_json:
        print_json(dataclasses.asdict(report.summary))
    else:
        echo(f"The report is {output / evaluation.REPORT}")
    if failure:
        raise SaysoError(failure)


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help="The run to compare with.")],
    b: Annotated[Path, typer.Argument(help="The new run.")],
    part: Annotated[Literal["all", "fit", "test"], typer.Option(help="The rows to compare.")] = "all",
    threshold: Annotated[
        float | None,
        typer.Option(help="The probability at which you act. Default: on the likeliest option.", min=0, max=1),
    ] = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Fail if B is worse than chance explains, or fails new rows.")
    ] = False,
    max_accuracy_drop: Annotated[
        float | None, typer.Option(help="Fail if accuracy falls by more, such as 0.01.", min=0, max=1)
    ] = None,
    max_flips: Annotated[
        float | None, typer.Option(help="Fail if a larger share of the decisions flips.", min=0, max=1)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set two runs side by side, on the states and questions that they share."""
    from sayso.data.run import open_run
    from sayso.fitting import comparison

    found = comparison.compare(open_run(a), open_run(b), part, threshold)
    if not found.measures and (max_accuracy_drop is not None or (fail_on_regression and max_flips is None)):
        raise SettingsError("These rows have no labels, so they cannot show which run is worse. Use --max-flips.")
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        _show(found)
    reasons = found.regressions() if fail_on_regression else []
    if max_accuracy_drop is not None and (drop := -found.measures["accuracy"].difference) > max_accuracy_drop + 1e-12:
        reasons.append(f"accuracy fell by {drop:.3f}")
    if max_flips is not None and found.flips / found.rows > max_flips:
        reasons.append(f"{found.flips / found.rows:.1%} of the decisions flipped")
    if reasons:
        raise SaysoError(f"{b} is a regression from {a}: {'; '.join(reasons)}.")


def _show(found: "Comparison") -> None:
    rows = [["", "A", "B", "B - A", "95% interval"], ["failed", f"{found.failed_in_a:,}", f"{found.failed_in_b:,}"]]
    for name, m in found.measures.items():
        interval = "{:+.3f} to {:+.3f}".format(*m.interval) if m.interval else "-"
        name = name.replace("_", " ").replace("brier", "Brier")
        rows.append([name, f"{m.a:.3f}", f"{m.b:.3f}", f"{m.difference:+.3f}", interval])
    print_table(rows)
    typer.echo(f"The likeliest option agrees in {found.agreement:.1%} of {found.rows:,} rows.")
    if found.fit_rows and found.measures:
        typer.echo(
            f"{found.fit_rows:,} of those are fit rows, which flatter a model that was fitted on them. "
            "--part test leaves them out."
        )
    if found.only_in_a or found.only_in_b:
        typer.echo(f"Left out are {found.only_in_a:,} rows that only A has, and {found.only_in_b:,} that only B has.")
    if found.threshold is not None:
        flips = f"{found.flips:,} decisions flip ({found.flips / found.rows:.1%})"
        typer.echo(f"At a threshold of {found.threshold:g}, {flips}.")
    if found.mean_gap is not None:
        typer.echo(
            f"A row's probabilities differ by {found.mean_gap:.4f} on average, and {found.largest_gap:.4f} at most."
        )
