"""The flags and messages of the commands that fit, and how `sayso ask` compares a question with the fitted ones."""

import difflib
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sayso.core.decision import Question
from sayso.errors import SettingsError, UnsupportedRequestError
from sayso_cli.terminal import echo

if TYPE_CHECKING:
    from sayso.fitting.thresholds import Choice, Promise

Output = Annotated[
    Path, typer.Option("--output", "-o", help="The file to write. Its other fits are kept.", metavar="FILE")
]
MaxError = Annotated[
    float | None,
    typer.Option(help="Choose a threshold above which at most this share of the answers is wrong, such as 0.05."),
]
Risk = Annotated[float | None, typer.Option(help="The chance that this promise fails.", show_default="0.1")]


def promise(max_error: float | None, risk: float | None) -> "Promise | None":
    from sayso.fitting.summary import DEFAULT_RISK
    from sayso.fitting.thresholds import Promise

    if max_error is None and risk is not None:
        raise SettingsError("--risk needs --max-error.")
    return None if max_error is None else Promise(max_error, DEFAULT_RISK if risk is None else risk)


def show_threshold(choice: "Choice | None", promised: "Promise | None") -> None:
    from sayso.fitting.summary import rounded_up

    if not choice:
        return
    if choice.refuted_by:
        echo(
            f"The threshold from cross-validation was wrong on {choice.refuted_by:.1%} of the test rows that it "
            "accepted, so those rows choose another. The fit rows may be more like each other than new rows are."
        )
    if not choice.threshold:
        part = "test" if choice.refuted_by else "fit"
        echo(f"Answers will have no x_act, because the {part} part cannot promise {promised}. {choice.reason}.")
        return
    echo(f"x_act is true from a top probability of {rounded_up(choice.threshold.top)}: {promised}.")
    if choice.refuted_by:
        echo(f"That promise is exact, because it rests on {choice.rows:,} test rows that were not fitted on.")
    else:
        echo(f"That promise is approximate, because it rests on {choice.rows:,} cross-validated rows of the fit part.")


def threshold_fields(choice: "Choice | None") -> dict[str, object]:
    """Returns what `show_threshold` says, for JSON."""
    return {
        "no_threshold_because": choice.reason if choice else None,
        "cross_validation_refuted_by": choice.refuted_by if choice else None,
    }


def conclude(output: Path, *, is_recommended: bool) -> None:
    if is_recommended:
        echo(f"Wrote {output}. Serve with --calibration {output}")
    else:
        echo(f"Wrote {output}. It is not recommended, because of the warning above.")


def show_differences(questions: Sequence[Question], path: Path) -> None:
    """Names each question's fit. For one without its own, it shows the lines that differ from the nearest."""
    from sayso.runtime.calibration.file import Calibration, joint_question_hash, question_hash
    from sayso.runtime.calibration.fits import ServedFits, sorted_text

    fits = ServedFits(Calibration.read(path), file_sha256="")
    fitted = [fit.asked.question(fit.question or "", fit.type) for fit in fits.file.fits if fit.asked]
    # The file does not say whether its model answers jointly, but only then can a hash match in this way.
    context = fits.joint_context(questions)
    hashes = {fit.question_sha256 for fit in fits.file.fits}
    for question in questions:
        try:
            is_joint = joint_question_hash(question.name, question_hash(question), context) in hashes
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
