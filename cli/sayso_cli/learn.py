"""`sayso learn`."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sayso.errors import DataError
from sayso.operation.settings import ModelSettings
from sayso_cli import fits
from sayso_cli.flags import AsJson, Model, Timeout, Url, local_model, with_flags
from sayso_cli.rows import Concurrency, TargetOptions, UrlModel
from sayso_cli.terminal import Steps, echo, print_json, print_table

if TYPE_CHECKING:
    from sayso.data.features import Features
    from sayso.data.run import Progress
    from sayso.data.targets import Identity, Target
    from sayso.fitting.lessons import Outcome, TrainingSet
    from sayso.fitting.thresholds import Promise

_NAMES_SHOWN = 30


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
    from sayso.data import features
    from sayso.data.suites.suite import open_suite
    from sayso.fitting import fit_file, lessons

    promise, earlier = fits.promise(max_error, risk), fit_file.read_earlier(output)
    found, too_rare = lessons.find(opened := open_suite(suite))
    if too_rare:
        names = _listed(list(dict.fromkeys(lesson.question.name for lesson in too_rare)))
        echo(f"Wordings with too few fit rows are not learned. They were sent as {names}.", err=True)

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
    for lesson, outcome in zip(found, outcomes, strict=True):
        if not as_json:
            _show(lesson, outcome, promise)
        _warn(lesson, outcome)
    if rows.failures:
        [(reason, _)] = Counter(rows.failures.values()).most_common(1)
        echo(f"{len(rows.failures):,} rows could not be read. The commonest reason is this: {reason}", err=True)
    learned, doubted = [each.fit for each in outcomes], [each.fit for each in outcomes if each.objection]
    for note in fit_file.add(output, identity.model, identity.provenance or {}, learned, doubted, opened.mode):
        echo(note, err=True)
    if as_json:
        print_json([_as_json(each) for each in outcomes])
    else:
        fits.conclude(output, is_recommended=not doubted)


def _as_json(each: "Outcome") -> dict[str, object]:
    scored = {"test": each.test, "sample": each.sample, "sample_before": each.sample_before, "guess": each.guess}
    return {
        "fit": each.fit.summary(),
        "penalty": each.penalty,
        "whitening": each.whitening,
        **{name: scores and dataclasses.asdict(scores) for name, scores in scored.items()},
        "options_without_rows": each.options_without_rows,
        "recommended": not each.objection,
        **fits.threshold_fields(each.choice),
    }


def _show(lesson: "TrainingSet", each: "Outcome", promise: "Promise | None") -> None:
    from sayso.fitting import summary

    fit = each.fit
    chosen = f"penalty {each.penalty:.4g}, whitening {each.whitening:g} and temperature {fit.temperature:.3g}"
    echo(f"{fit.question}: learned from {fit.rows:,} rows, with {chosen}.")
    columns = {"test": each.test, "a blind guess": each.guess}
    if each.sample and each.sample_before:
        before = "with its served fit" if any(answer.fit for answer in lesson.sample) else "unlearned"
        columns |= {"a sample of the test": each.sample, f"that sample, {before}": each.sample_before}
    if each.test.rows:
        print_table(summary.table(columns))
    else:
        echo("The suite has no test rows, so the fit is not scored.")
    fits.show_threshold(each.choice, promise)


def _warn(lesson: "TrainingSet", each: "Outcome") -> None:
    name = lesson.question.name
    if each.options_without_rows:
        options = _listed(each.options_without_rows)
        echo(f"For {name}, these options have no fit rows, so they will hardly ever be chosen: {options}.", err=True)
    if lesson.sample_error and not each.sample:
        echo(f"For {name}, there is no unlearned score to compare with. {lesson.sample_error}", err=True)
    if lesson.copies:
        echo(f"For {name}, {lesson.copies:,} rows are left out, because an earlier row has the same state.", err=True)
    if each.objection:
        echo(f"For {name}, {each.objection}.", err=True)


def _listed(names: list[str]) -> str:
    more = f", and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
