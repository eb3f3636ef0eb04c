"""`sayso learn`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from sayso_cli import fits
from sayso_cli.flags import AsJson
from sayso_cli.rows import TargetOptions
from sayso_cli.target import with_target
from sayso_cli.terminal import Steps, echo


@with_target
def learn(
    suite: fits.SuiteFolder,
    output: fits.Output = Path("calibration.json"),
    max_error: fits.MaxError = None,
    risk: fits.Risk = None,
    sample: Annotated[int, typer.Option(help="The test rows to ask unlearned too, for comparison.", min=0)] = 50,
    force: fits.Force = False,
    as_json: AsJson = False,
    *,
    target: TargetOptions,
) -> None:
    """Learn each of a suite's questions from the fit part's labels, and score it on the test part."""
    from sayso.data.jobs import PinnedDecider
    from sayso.data.suites.suite import open_suite
    from sayso.fitting import fit_file, pipeline, precision
    from sayso.fitting.from_suite import Learnable

    # A model is slow to load, so what can be refused without it is refused first.
    promise = pipeline.promise_of(max_error, risk)
    earlier, found = fit_file.read_earlier(output), Learnable.of(open_suite(suite))
    store = Path(f"{output}.features")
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
            max_error=max_error,
            risk=risk,
            sample=sample,
            store=store,
            concurrency=target.concurrency,
            progress=progress,
        )
    fits.save_and_show(learned, output, force=force, as_json=as_json)
