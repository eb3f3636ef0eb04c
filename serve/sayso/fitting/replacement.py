"""Decides whether a new fit may replace an old one of the same question."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy
from scipy.stats import norm, sem

from sayso.core.arguments import argument
from sayso.fitting.rows import Rows
from sayso.fitting.scores import Column
from sayso.runtime.calibration.file import Fit

FEWEST_COMPARED = 30
# A measure may fall by what chance explains, within these bounds. Without the lower one, a fit that is a shade less
# sure of every row would count as worse. Without the upper one, few rows would excuse a large fall.
_LEAST_ALLOWANCE, _MOST_ALLOWANCE = 0.005, 0.05
# The chance of refusing an equally good fit for one measure. All the fits that are saved together share it.
_FALSE_ALARMS = 0.05
_FEWER_ROWS = 0.8
# Rows that score so far below the old fit's own test rows may have wrong labels.
_SUSPECT_FALL = 0.1


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A fit that is to be saved."""

    fit: Fit
    # The labelled rows that it did not learn from.
    held_out: Rows | None = None
    # Why it is not recommended, if it is not.
    objection: str | None = None
    # Why it has no threshold, if one was asked for.
    why_no_threshold: str | None = None


class Finding(NamedTuple):
    may_replace: bool
    # It is a sentence about the new fit, which it calls "it".
    evidence: str


def judge(new: Candidate, old: Fit, *, is_same_model: bool, among: int = 1) -> Finding:
    """`among` is the number of fits that are judged together."""
    if loss := _loss_of_promise(new, old):
        return Finding(False, loss)
    rows = new.held_out
    # A head reads one model's features, and a temperature its answers to one prompt.
    has_same_inputs = bool(new.fit.head and old.head) or (
        not (new.fit.head or old.head) and new.fit.question_sha256 == old.question_sha256
    )
    if rows is None or not (is_same_model and has_same_inputs):
        return _by_recorded_scores(new.fit, old)
    if old.seen and new.fit.seen:
        rows = rows.take(old.seen.lacks(rows.states))
        which = "that neither learned from"
    else:
        # If the new fit holds its own against a flattered one, it is no worse.
        which = "that the old one may have learned from, which would flatter it"
    if (count := len(rows)) >= FEWEST_COMPARED:
        return _by_rows(rows, new.fit, old, f"On {count:,} rows {which}", among)
    if _is_same_suite(new.fit, old):
        return Finding(True, "Both are made from one suite, which has too few other rows to compare them on.")
    return Finding(False, f"There are {count} rows {which}, and a comparison needs {FEWEST_COMPARED}.")


def harm_by_name(new: Candidate, old: Fit) -> str | None:
    """A new wording replaces nothing, but takes the clients that ask by name. This says what they would lose."""
    if loss := _loss_of_promise(new, old):
        return loss
    # One stray row with several labels makes a column a set.
    if new.fit.type != old.type and "set" in (new.fit.type, old.type):
        return f"It is a {new.fit.type} and the old one is a {old.type}, so its answers have other fields."
    if not (old.asked and new.fit.asked and new.fit.type == old.type):
        return None
    if lost := [option for option in old.asked.options if option not in new.fit.asked.options]:
        return f"It lacks {len(lost):,} of the old one's options, such as {lost[0][:80]!r}."
    if not (new.held_out and new.fit.head and old.head and old.seen):
        return None
    is_old_option = numpy.array([option in old.asked.options for option in new.fit.asked.options])
    is_old_label = numpy.array([is_old_option[list(label)].all() for label in new.held_out.members()])
    rows = new.held_out.take(is_old_label & old.seen.lacks(new.held_out.states))
    if len(rows) < FEWEST_COMPARED:
        return None
    ours, theirs = rows.grade(new.fit).right, _in_order_of(old, new.fit, rows).grade(old).right
    # A new option takes a few rows from those that are near it, so only a large fall counts.
    if (theirs - ours).mean() <= _MOST_ALLOWANCE + sem(theirs - ours):
        return None
    return (
        f"On {len(ours):,} rows of the old options that neither learned from, its accuracy is {ours.mean():.1%} "
        f"against the old one's {theirs.mean():.1%}."
    )


def _loss_of_promise(new: Candidate, old: Fit) -> str | None:
    if new.fit.teacher and new.fit.teacher != old.teacher:
        theirs = f"by {old.teacher}" if old.teacher else "not"
        return f"Its rows are model-labelled by {new.fit.teacher}. The old one's are {theirs}, so its promise differs."
    if not old.threshold or new.fit.threshold:
        return None
    cause = f"That was made with {argument('max_error', old.threshold.max_error)}"
    if new.why_no_threshold:
        cause = f"The new one has no threshold. {new.why_no_threshold}"
    return f"Answers would lose x_act, which only the old one gives. {cause}."


def _is_same_suite(new: Fit, old: Fit) -> bool:
    return new.suite_sha256 is not None and new.suite_sha256 == old.suite_sha256


def _by_recorded_scores(new: Fit, old: Fit) -> Finding:
    """Without the old fit's answers, only its scores on the same suite's test part can be compared."""
    ours, theirs = new.scores, old.scores
    if not (_is_same_suite(new, old) and ours and theirs and min(ours.rows, theirs.rows) >= FEWEST_COMPARED):
        return Finding(
            False,
            "The old one is of another model, precision, kind or order of options, so the two can be compared only if "
            f"both were scored on {FEWEST_COMPARED} or more test rows of one suite.",
        )
    return Finding(
        ours.accuracy >= theirs.accuracy,
        f"On their suite's test part, its accuracy is {ours.accuracy:.1%} against the old one's {theirs.accuracy:.1%}.",
    )


def _by_rows(rows: Rows, new: Fit, old: Fit, where: str, among: int) -> Finding:
    ours, theirs = rows.grade(new), _in_order_of(old, new, rows).grade(old)
    # A fit from a clearly smaller suite is likely worse, so chance excuses none of its fall.
    errors = 0 if _suite_rows(new) < _FEWER_ROWS * _suite_rows(old) else norm.isf(_FALSE_ALARMS / among)
    is_worse = _is_fall(theirs.right - ours.right, errors) or _is_fall(ours.brier - theirs.brier, errors)
    found = [
        f"its accuracy is {ours.right.mean():.1%} against the old one's {theirs.right.mean():.1%}",
        f"its Brier score is {ours.brier.mean():.3f} against {theirs.brier.mean():.3f}",
    ]
    if new.threshold and old.threshold:
        found.append(f"it acts on {ours.acts.mean():.0%} against {theirs.acts.mean():.0%}")
        if new.threshold.max_error != old.threshold.max_error:
            found.append(f"it may be wrong on {new.threshold.max_error:.1%} against {old.threshold.max_error:.1%}")
        # A stricter promise is meant to act on less.
        is_stricter = new.threshold.max_error < old.threshold.max_error or new.threshold.risk < old.threshold.risk
        is_worse |= not is_stricter and bool(ours.acts.mean() < theirs.acts.mean() / 2)
    evidence = f"{where}, {', '.join(found[:-1])}, and {found[-1]}."
    # Wrong labels lower both fits' scores, and so hide the harm. If the rows are only harder, the new fit gains there.
    suspect_from = ours.right.mean() + max(_SUSPECT_FALL, 3 * sem(ours.right))
    if old.scores and old.scores.accuracy > suspect_from and ours.right.sum() <= theirs.right.sum():
        doubt = f"The old one scored {old.scores.accuracy:.1%} on its own suite, so many new labels may be wrong."
        return Finding(False, f"{evidence} {doubt}")
    if old.scores and old.scores.accuracy > theirs.right.mean() + _SUSPECT_FALL:
        # Rows from feedback are often only harder, so it takes a far larger fall to refuse them.
        evidence += f" The old one scored {old.scores.accuracy:.1%} on its own suite, so these rows are harder, or the"
        evidence += " labels may have changed their meaning."
        is_worse |= bool(theirs.right.mean() < old.scores.accuracy / 2)
    return Finding(not is_worse, evidence)


def _suite_rows(fit: Fit) -> int:
    """A fit's own `rows` leave out those that chose its threshold."""
    return sum(fit.mix.values()) if fit.mix else fit.rows


def _is_fall(losses: Column, standard_errors: float) -> bool:
    return bool(losses.mean() > numpy.clip(standard_errors * sem(losses), _LEAST_ALLOWANCE, _MOST_ALLOWANCE))


def _in_order_of(old: Fit, new: Fit, rows: Rows) -> Rows:
    """Two heads may have their options in different orders. The rows' labels must be among the old one's."""
    if not (old.asked and new.asked):
        return rows
    if rows.sets is not None:
        columns = {option: at for at, option in enumerate(new.asked.options)}
        return dataclasses.replace(rows, sets=rows.sets[:, [columns[option] for option in old.asked.options]])
    positions = {option: at for at, option in enumerate(old.asked.options)}
    return dataclasses.replace(rows, labels=numpy.array([positions.get(o, -1) for o in new.asked.options])[rows.labels])
