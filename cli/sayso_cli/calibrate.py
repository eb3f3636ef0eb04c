"""`sayso calibrate`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import typer

from sayso.errors import DataError
from sayso_cli.flags import AsJson
from sayso_cli.rows import Precision
from sayso_cli.terminal import echo, print_json, print_table


def calibrate(
    runs: Annotated[list[Path], typer.Argument(help="One or more folders from sayso eval.", metavar="RUN...")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.", metavar="FILE")] = Path(
        "calibration.json"
    ),
    per: Annotated[
        Literal["type", "question"],
        typer.Option(help="What each fit is for. One for a question also has a bias for each option."),
    ] = "type",
    precision: Precision = 0.9,
    as_json: AsJson = False,
) -> None:
    """Fit temperatures on the fit part, score them on the test part, and write a calibration file."""
    from sayso.calibration.file import Calibration
    from sayso.core import documents
    from sayso.tools.evaluation import fitting, summary
    from sayso.tools.evaluation.run import open_run

    try:
        earlier = Calibration.read(output).fits if output.exists() else []
    except DataError:
        raise DataError(f"{output} exists, and is no calibration file. Name another with -o.") from None
    opened = [open_run(folder) for folder in runs]
    calibration, fitted = fitting.calibrate(opened, per_question=per == "question", precision=precision)
    if {(fit.type, fit.question) for fit in earlier} - {(fit.type, fit.question) for fit in calibration.fits}:
        raise DataError(f"{output} has other fits, which would be lost. Give their runs too, or another file with -o.")
    documents.write(output, [calibration.text()])
    if as_json:
        print_json([dataclasses.asdict(each) | {"fit": each.fit.model_dump()} for each in fitted])
    for each in fitted:
        fit, name = each.fit, each.fit.question or f"every {each.fit.type}"
        if not as_json:
            bias = f", bias {fit.bias:+.3g}" if fit.type == "noul" else ""
            if fit.option_biases:
                bias += " and a bias for each option"
            echo(f"{name}: temperature {fit.temperature:.3g}{bias}, fitted on {fit.rows:,} rows.")
            if each.before.rows:
                print_table(summary.table({"test, before": each.before, "after": each.after}, precision))
        if fit.temperature == fitting.MAX_TEMPERATURE:
            echo(f"For {name}, the model's probabilities say little about the labels.", err=True)
        elif (each.after.log_loss or 0) > (each.before.log_loss or 0):
            echo(f"For {name}, the fit is worse on the test part than none.", err=True)
    if not as_json:
        echo(f"Wrote {output}. Serve with --calibration {output}")
