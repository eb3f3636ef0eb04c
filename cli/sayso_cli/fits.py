"""`sayso fits`, what the commands that fit and score share, and how `sayso ask` compares a question with fits."""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sayso.core.decision import Question
from sayso.errors import UnsupportedRequestError
from sayso.fitting.display import Shown
from sayso_cli.terminal import echo, print_json, print_table

if TYPE_CHECKING:
    from sayso.fitting.method import Fitted
    from sayso.fitting.pipeline import Fits

SuiteFolder = Annotated[Path, typer.Argument(help="A folder from sayso suite build.")]
Output = Annotated[
    Path, typer.Option("--output", "-o", help="The file to write. Its other fits are kept.", metavar="FILE")
]
MaxError = Annotated[
    float | None,
    typer.Option(help="Choose a threshold above which at most this share of the answers is wrong, such as 0.05."),
]
Risk = Annotated[float | None, typer.Option(help="The chance that this promise fails.", show_default="0.1")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace the file's fits even with ones that are worse, or cannot be compared.")
]


def fits(
    file: Annotated[Path, typer.Argument(help="A file from sayso learn or sayso calibrate.")],
    retire: Annotated[
        list[str] | None, typer.Option(help="Take this fit out of the file; may be repeated.", metavar="ID")
    ] = None,
) -> None:
    """List a calibration file's fits, newest first, or retire some."""
    from sayso.runtime.calibration.file import Calibration

    if retire:
        from sayso.fitting import fit_file

        for note in fit_file.retire(file, retire):
            echo(note, err=True)
    found = Calibration.read(file)
    earlier = {fit.id for _, *rest in found.saved_questions().values() for fit in rest}
    rows = [["fit", "id", "options", "date", "rows", "accuracy", "acts on"]]
    for fit in found.fits:
        shares = (fit.scores.accuracy, fit.scores.acts_on) if fit.scores else (None, None)
        name, options = fit.name + (" (earlier)" if fit.id in earlier else ""), fit.asked and len(fit.asked.options)
        cells = [name, fit.id, f"{options or '-'}", fit.date or "-", f"{fit.rows:,}"]
        rows.append(cells + ["-" if share is None else f"{share:.1%}" for share in shares])
    print_table(rows)
    for fit in (fit for fit in found.fits if fit.teacher):
        echo(f"The rows of {fit.id} are model-labelled, so its accuracy is agreement with the teacher {fit.teacher}.")


def show(result: Shown, *, as_json: bool) -> None:
    """With `as_json`, it prints only the warnings, and the caller prints the rest."""
    for block in () if as_json else result.blocks():
        if isinstance(block, str):
            echo(block)
        else:
            print_table(block)
    for warning in result.warnings:
        echo(warning, err=True)


def save_and_show(fits: "Fits", output: Path, *, force: bool, as_json: bool) -> None:
    show(fits, as_json=as_json)
    for note in fits.save(output, force=force):
        echo(note, err=True)
    if as_json:
        print_json([_as_json(each) for each in fits.fitted])
    elif fits.recommended:
        # For a teacher's fits, a note has already said how to serve the cascade.
        how = "" if any(each.fit.teacher for each in fits.fitted) else f" Serve with --calibration {output}"
        echo(f"Wrote {output}.{how}")
    else:
        echo(f"Wrote {output}. It is not recommended, because of the warning above.")


def _as_json(each: "Fitted") -> dict[str, object]:
    fields: dict[str, object] = {"fit": each.fit.summary() | each.fit.model_dump(include={"mix"})}
    scored = {"before": each.sample_before, "after": each.test}
    if each.fit.head:
        fields |= {**each.settings, "options_without_rows": each.options_without_rows}
        scored = {"test": each.test, "sample": each.sample, "sample_before": each.sample_before, "guess": each.guess}
    if each.options:
        fields["options"] = list(map(dataclasses.asdict, each.options))
    return {
        **fields,
        **{name: scores and dataclasses.asdict(scores) for name, scores in scored.items()},
        "recommended": not each.objection,
        "no_threshold_because": each.why_no_threshold,
        "threshold_rows": len(each.roles.choosing),
    }


def show_differences(questions: Sequence[Question], path: Path) -> None:
    """Names each question's fit. For one without its own, it shows the lines that differ from the nearest."""
    from sayso.runtime.calibration.file import Calibration, joint_question_hash
    from sayso.runtime.calibration.fits import ServedFits, sorted_text

    fits = ServedFits(Calibration.read(path), file_sha256="")
    fitted = [fit.as_question(fit.question or "") for fit in fits.file.fits if fit.asked]
    # The file does not say whether its model answers jointly, but only then can a hash match in this way.
    context = fits.joint_context(questions)
    hashes = {fit.question_sha256 for fit in fits.file.fits}
    for question in questions:
        try:
            is_joint = joint_question_hash(question.name, question.sha256, context) in hashes
            match = fits.match(question, context if is_joint else None)
            echo(f"{question.name}: " + (f"its fit is {match.fit.name}." if match else "it has no fit."))
        except UnsupportedRequestError:
            match = None
            echo(f"{question.name}: it would be refused, because a fit has its name and another wording.")
        if match and match.fit.question_sha256:
            continue
        if not fitted:
            echo(
                "  The file holds no question's text to compare with. Version 1 files and fits for a type have none. "
                "Nor do fits on a model that answers jointly, which also need the same other questions."
            )
            continue
        nearest = max(fitted, key=partial(_likeness, question))
        old, new = (sorted_text(each, indent=1).splitlines() for each in (nearest, question))
        names = f"fitted as {nearest.name}", f"sent as {question.name}"
        for line in difflib.unified_diff(old, new, *names, n=1, lineterm=""):
            echo(f"  {line}")


def _likeness(question: Question, other: Question) -> tuple[bool, float]:
    """The same name counts for most, and then the share of the words that are the same."""
    words, other_words = (re.findall(r"\w+", repr((q.kind, q.instructions, q.options))) for q in (question, other))
    return question.name == other.name, difflib.SequenceMatcher(None, words, other_words).quick_ratio()
