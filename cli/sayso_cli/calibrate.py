"""`sayso calibrate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sayso_cli import fits
from sayso_cli.flags import AsJson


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
    force: fits.Force = False,
    as_json: AsJson = False,
) -> None:
    """Fit temperatures on the fit part, score them on the test part, and write a calibration file."""
    from sayso.fitting import fit_file, pipeline

    fit_file.read_earlier(output)
    calibrated = pipeline.calibrate(runs, per=per, max_error=max_error, risk=risk)
    fits.save_and_show(calibrated, output, force=force, as_json=as_json)
