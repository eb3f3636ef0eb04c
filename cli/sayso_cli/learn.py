"""`sayso learn`."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from sayso.errors import SettingsError
from sayso.operation.settings import ModelSettings
from sayso_cli import fits
from sayso_cli.flags import AsJson, with_options
from sayso_cli.rows import LOG, READING, TargetOptions, Text, job_steps
from sayso_cli.target import with_target


@with_target
@with_options(**READING, **LOG)
def learn(
    suite: Annotated[
        Path, typer.Argument(help="A folder from sayso suite build. With --teacher, also a table or a decision log.")
    ],
    output: fits.Output = Path("calibration.json"),
    max_error: fits.MaxError = None,
    risk: fits.Risk = None,
    sample: Annotated[int, typer.Option(help="The test rows to ask unlearned too, for comparison.", min=0)] = 50,
    force: fits.Force = False,
    as_json: AsJson = False,
    tune: Annotated[
        Path | None, typer.Option(help="Train the encoder too, and save it here if that helps.", metavar="FOLDER")
    ] = None,
    teacher: Annotated[
        str | None,
        typer.Option(
            help="Learn this model's answers, and no labels. --max-error is then 0.02 by default.",
            metavar="MODEL_OR_URL",
        ),
    ] = None,
    teacher_calibration: Annotated[str | None, typer.Option(help="The teacher's own fits.", metavar="FILE")] = None,
    teacher_url_model: Annotated[str | None, typer.Option(help="The model that requests to the teacher name.")] = None,
    questions: Annotated[
        Path | None, typer.Option("--question", help="A JSON file of questions for the teacher.", metavar="FILE")
    ] = None,
    text: Text = None,
    rows: Annotated[int | None, typer.Option(help="The most rows for the teacher.", show_default="all", min=1)] = None,
    *,
    target: TargetOptions,
    **reading: Any,
) -> None:
    """Learn each of a suite's questions from the fit part's labels or from a teacher, and score it on the test part."""
    from sayso.fitting import pipeline

    large = _teacher(target, teacher, teacher_calibration, teacher_url_model)
    reading |= {"questions": questions, "text": text, "rows": rows}
    with job_steps() as progress, ExitStack() as clients:
        learned = pipeline.learn(
            suite,
            target.settings or clients.enter_context(target.client()),
            output=output,
            teacher=(large.settings or clients.enter_context(large.client())) if large else None,
            tune=tune,
            max_error=max_error,
            risk=risk,
            sample=sample,
            store=f"{output}.features",
            concurrency=target.concurrency,
            progress=progress,
            **reading,
        )
    fits.save_and_show(learned, output, force=force, as_json=as_json)


def _teacher(
    small: TargetOptions, teacher: str | None, calibration: str | None, name: str | None
) -> TargetOptions | None:
    """The flags and variables of a model's settings are the small model's, so the teacher has the defaults."""
    is_url = (teacher or "").startswith(("http://", "https://"))
    if name and not is_url:
        raise SettingsError("--teacher-url-model needs a URL as --teacher.")
    if calibration and (is_url or not teacher):
        raise SettingsError("--teacher-calibration needs a model as --teacher; a server has its own settings.")
    if teacher and not (small.settings or small.url):
        raise SettingsError("--teacher needs --model, the small model that is to learn.")
    settings = ModelSettings.parse({"model": teacher, "calibration": calibration}) if teacher and not is_url else None
    return (
        dataclasses.replace(small, url=teacher, settings=settings, url_model=name or "jev-latest") if teacher else None
    )
