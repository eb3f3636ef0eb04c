"""`sayso learn`."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sayso.errors import DataError
from sayso.settings import ModelSettings
from sayso_cli import fits
from sayso_cli.flags import AsJson, Model, Timeout, Url, local_model, with_flags
from sayso_cli.rows import Concurrency, TargetOptions, UrlModel
from sayso_cli.terminal import Steps, echo, print_json, print_table

if TYPE_CHECKING:
    from sayso.tools.evaluation.run import Progress
    from sayso.tools.evaluation.targets import Identity, Target
    from sayso.tools.evaluation.thresholds import Promise
    from sayso.tools.learning.features import Features
    from sayso.tools.learning.lessons import Lesson, Outcome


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
    from sayso.tools.evaluation import fit_file
    from sayso.tools.evaluation.suite import open_suite
    from sayso.tools.learning import features, lessons

    promise, earlier = fits.promise(max_error, risk), fit_file.read_earlier(output)
    found = lessons.find(opened := open_suite(suite))

    async def read(target: "Target", progress: "Progress") -> tuple["Identity", "Features"]:
        if not (provenance := (identity := await target.identify()).provenance):
            raise DataError("The server is not Sayso, and only Sayso gives features. Use --model.")
        others = {fit.question for fit in earlier.fits} - {each.question.name for each in found} if earlier else None
        if earlier and others and not fit_file.is_same_model(earlier, provenance):
            raise DataError(f"{output} has another model's fits, which would be lost. Name another file with -o.")
        rows = await features.read(opened, target, identity, output.with_name(f"{output.name}.features"), progress)
        askable = [each for each in found if len(each.question.options) <= provenance["max_options"]]
        await lessons.ask_sample(opened, askable, target, sample, progress)
        return identity, rows

    identity, rows = options.run(read)
    outcomes = []
    with Steps() as steps:
        for lesson in found:
            steps(f"Fitting {lesson.question.name}")
            outcomes.append(lessons.learn(lesson, rows, promise))
    kept = fit_file.add(output, identity.model, identity.provenance or {}, [each.fit for each in outcomes])
    if as_json:
        print_json([_as_json(each) for each in outcomes])
    for lesson, outcome in zip(found, outcomes, strict=True):
        if not as_json:
            _show(lesson, outcome, promise)
        _warn(lesson, outcome)
    if rows.failures:
        [(reason, _)] = Counter(rows.failures.values()).most_common(1)
        echo(f"{len(rows.failures):,} rows failed, and were not learned from. Most did so: {reason}", err=True)
    if not as_json:
        fits.conclude(output, kept, is_recommended=all(each.is_recommended for each in outcomes))


def _as_json(each: "Outcome") -> dict[str, object]:
    scored = {"test": each.test, "sample": each.sample, "sample_before": each.sample_before}
    return {
        "fit": each.fit.summary(),
        "penalty": each.penalty,
        **{name: scores and dataclasses.asdict(scores) for name, scores in scored.items()},
        "options_without_rows": each.options_without_rows,
        "recommended": each.is_recommended,
        **fits.threshold_fields(each.choice),
    }


def _show(lesson: "Lesson", each: "Outcome", promise: "Promise | None") -> None:
    from sayso.tools.evaluation import summary

    fit = each.fit
    chosen = f"penalty {each.penalty:.3g}, temperature {fit.temperature:.3g}"
    echo(f"{fit.question}: learned from {fit.rows:,} rows, with {chosen}.")
    columns = {"test": each.test}
    if each.sample and each.sample_before:
        before = "with its served fit" if any(answer.fit for answer in lesson.sample) else "unlearned"
        columns |= {"a sample of it": each.sample, f"that sample, {before}": each.sample_before}
    if each.test.rows:
        print_table(summary.table(columns))
    else:
        echo("The suite has no test rows, so the fit is not scored.")
    fits.show_threshold(each.choice, promise)


def _warn(lesson: "Lesson", each: "Outcome") -> None:
    name = lesson.question.name
    if each.options_without_rows:
        options = ", ".join(map(repr, each.options_without_rows))
        echo(f"For {name}, these options have no fit rows, so they will hardly ever be chosen: {options}.", err=True)
    if lesson.sample_error and not each.sample:
        echo(f"For {name}, there is no unlearned score to compare with. {lesson.sample_error}", err=True)
    if not each.is_recommended:
        echo(f"For {name}, the fit is worse on the sample than the model was without it.", err=True)
