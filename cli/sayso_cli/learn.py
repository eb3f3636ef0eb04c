"""`sayso learn`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from sayso.errors import SettingsError
from sayso.operation.settings import ModelSettings
from sayso_cli import fits
from sayso_cli.flags import AsJson
from sayso_cli.rows import Encoding, HeaderLine, Quoting, Sheet, TargetOptions, Text
from sayso_cli.target import with_target
from sayso_cli.terminal import Steps, echo


@with_target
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
    encoding: Encoding = None,
    sheet: Sheet = None,
    header_line: HeaderLine = None,
    quoting: Quoting = None,
    tenant: Annotated[str | None, typer.Option(help="For a decision log: whose decisions to use.")] = None,
    states: Annotated[
        Path | None, typer.Option(help="For a decision log without states: a file of them.", metavar="FILE")
    ] = None,
    *,
    target: TargetOptions,
) -> None:
    """Learn each of a suite's questions from the fit part's labels or from a teacher, and score it on the test part."""
    from sayso.data.jobs import PinnedDecider
    from sayso.data.suites.suite import open_suite
    from sayso.fitting import fit_file, pipeline, precision, teaching, tuning
    from sayso.fitting.from_suite import Learnable

    # A model is slow to load, so what can be refused without it is refused first.
    promise = pipeline.promise_of(max_error, risk, has_teacher=bool(teacher))
    earlier, store = fit_file.read_earlier(output), Path(f"{output}.features")
    if tune:
        tuning.check(target.settings, tune)
        if earlier:
            raise SettingsError(
                f"--tune makes another model, and {output} holds fits already. Name a new file with -o."
            )
    reading: dict[str, Any] = {"text": text, "rows": rows, "tenant": tenant, "states": states}
    reading |= {"encoding": encoding, "sheet": sheet, "header_line": header_line, "quoting": quoting}
    if teacher:
        teaching_target = _teacher(target, teacher, teacher_calibration, teacher_url_model)
        unlabelled = teaching.Unlabelled.of(suite, questions, **reading)
        # The teacher is closed before the small model loads, so that they need not fit in memory together.
        with teaching_target.open() as (decider, progress):
            found = teaching.ask(unlabelled, PinnedDecider.of(decider, target.concurrency, progress), store)
    else:
        reading |= {"teacher_calibration": teacher_calibration, "teacher_url_model": teacher_url_model}
        teaching.refuse_reading("there is no --teacher", questions=questions, **reading)
        found = Learnable.of(open_suite(suite))
    if target.settings and tune:
        with Steps() as steps:
            tuned = tuning.tune(found, target.settings, tune, promise, store, steps)
        echo(str(tuned.reason), err=True)
        target = dataclasses.replace(target, settings=tuned.settings)
    if target.settings:
        with Steps() as steps:
            steps("Choosing a precision")
            choice = precision.choose(target.settings, found, earlier, promise, store)
        if choice.reason:
            echo(choice.reason, err=True)
        target = dataclasses.replace(target, settings=choice.settings)
    with target.open() as (decider, progress):
        if earlier:
            names = {str(each.blank.question) for each in found.sets}
            fit_file.check_room(output, PinnedDecider.of(decider).identity.provenance, names)
        learned = pipeline.learn(
            found,
            decider,
            max_error=promise.max_error if promise else None,
            risk=risk,
            sample=sample,
            store=store,
            concurrency=target.concurrency,
            progress=progress,
        )
    fits.save_and_show(learned, output, force=force, as_json=as_json)


def _teacher(small: TargetOptions, teacher: str, calibration: str | None, url_model: str | None) -> TargetOptions:
    """The flags and variables of a model's settings are the small model's, so the teacher has the defaults."""
    if not (small.settings or small.url):
        raise SettingsError("--teacher needs --model, the small model that is to learn.")
    if not teacher.startswith(("http://", "https://")):
        if url_model:
            raise SettingsError("--teacher-url-model needs a URL as --teacher.")
        settings = ModelSettings.parse({"model": teacher, "calibration": calibration})
        return dataclasses.replace(small, url=None, settings=settings)
    if calibration:
        raise SettingsError("--teacher-calibration needs a model as --teacher; a server has its own settings.")
    return dataclasses.replace(small, url=teacher, settings=None, url_model=url_model or "jev-latest")
