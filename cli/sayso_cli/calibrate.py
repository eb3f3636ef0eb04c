"""`sayso calibrate`."""

import dataclasses
import functools
import operator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sayso.errors import SettingsError
from sayso_cli import fits
from sayso_cli.flags import AsJson
from sayso_cli.rows import Precision
from sayso_cli.terminal import echo, print_json, print_table

if TYPE_CHECKING:
    from sayso.fitting.fitting import Fitted
    from sayso.fitting.thresholds import Promise


def calibrate(
    runs: Annotated[list[Path], typer.Argument(help="One or more folders from sayso eval.", metavar="RUN...")],
    output: fits.Output = Path("calibration.json"),
    per: Annotated[
        Literal["type", "question"] | None,
        typer.Option(
            help="What each fit is for. One for a question also has a bias for each option.",
            show_default="type, or question with --max-error",
        ),
    ] = None,
    max_error: fits.MaxError = None,
    risk: fits.Risk = None,
    precision: Precision = 0.9,
    as_json: AsJson = False,
) -> None:
    """Fit temperatures on the fit part, score them on the test part, and write a calibration file."""
    from sayso.data.run import open_run
    from sayso.fitting import fit_file, fitting

    if (promise := fits.promise(max_error, risk)) and per == "type":
        raise SettingsError("--max-error makes a promise about one question, so it cannot go with --per type.")
    fit_file.read_earlier(output)
    opened = [open_run(folder) for folder in runs]
    fitted, learned = fitting.calibrate(opened, per == "question" or bool(promise), precision, promise)
    for name in learned:
        echo(f"{name} is left out, because a learned fit answered it. sayso learn fits it again.", err=True)
    for each in fitted:
        name = each.fit.question or f"every {each.fit.type}"
        if not as_json:
            _show(name, each, promise)
        if each.fit.temperature == fitting.MAX_TEMPERATURE:
            echo(f"For {name}, the model's probabilities say little about the labels.", err=True)
        if not each.is_recommended:
            echo(f"For {name}, the fit is worse on the test part than none.", err=True)
    target, mode = opened[0].header.target, functools.reduce(operator.and_, (run.mode for run in opened))
    found, doubted = [each.fit for each in fitted], [each.fit for each in fitted if not each.is_recommended]
    for note in fit_file.add(output, target.model, target.provenance or {}, found, doubted, mode):
        echo(note, err=True)
    if as_json:
        print_json([_as_json(each) for each in fitted])
    else:
        fits.conclude(output, is_recommended=not doubted)


def _as_json(each: "Fitted") -> dict[str, object]:
    return {
        "fit": each.fit.model_dump(exclude={"asked"}),
        "before": dataclasses.asdict(each.before),
        "after": dataclasses.asdict(each.after),
        "recommended": each.is_recommended,
        **fits.threshold_fields(each.choice),
    }


def _show(name: str, each: "Fitted", promise: "Promise | None") -> None:
    from sayso.fitting import summary

    fit = each.fit
    bias = f", bias {fit.bias:+.3g}" if fit.type == "noul" else ""
    if fit.option_biases:
        bias += " and a bias for each option"
    echo(f"{name}: temperature {fit.temperature:.3g}{bias}, fitted on {fit.rows:,} rows.")
    if each.before.rows:
        print_table(summary.table({"test, before": each.before, "after": each.after}))
    fits.show_threshold(each.choice, promise)
