"""`sayso learn`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sayso.operation.settings import ModelSettings
from sayso_cli import fits
from sayso_cli.flags import AsJson, Model, Timeout, Url, local_model, with_flags
from sayso_cli.rows import Concurrency, TargetOptions, UrlModel


@with_flags(ModelSettings)
def learn(
    suite: Annotated[Path, typer.Argument(help="A folder from sayso suite build.")],
    output: fits.Output = Path("calibration.json"),
    url: Url = None,
    model: Model = None,
    max_error: fits.MaxError = None,
    risk: fits.Risk = None,
    sample: Annotated[int, typer.Option(help="The test rows to ask unlearned too, for comparison.", min=0)] = 50,
    as_json: AsJson = False,
    url_model: UrlModel = "jev-latest",
    concurrency: Concurrency = None,
    timeout: Timeout = 600,
    **flags: Any,
) -> None:
    """Learn each of a suite's questions from the fit part's labels, and score it on the test part."""
    options = TargetOptions(url, local_model(url, model, flags), url_model, timeout, concurrency)
    from sayso.data.jobs import PinnedDecider
    from sayso.data.suites.suite import open_suite
    from sayso.fitting import fit_file, pipeline
    from sayso.fitting.from_suite import Learnable

    # A model is slow to load, so what can be refused without it is refused first.
    pipeline.promise_of(max_error, risk)
    earlier, found = fit_file.read_earlier(output), Learnable.of(open_suite(suite))
    with options.open() as (decider, progress):
        if earlier:
            names = {each.question.name for each in found.questions}
            fit_file.check_room(output, PinnedDecider.of(decider).identity.provenance, names)
        learned = pipeline.learn(
            found,
            decider,
            max_error=max_error,
            risk=risk,
            sample=sample,
            store=f"{output}.features",
            concurrency=concurrency,
            progress=progress,
        )
    fits.save_and_show(learned, output, as_json=as_json)
