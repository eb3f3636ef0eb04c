"""How a fit is made, given its threshold and judged. `fit` has the steps, which are the same for both estimators."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy
from scipy.stats import binom, sem

from sayso.fitting import gates, roles, scores
from sayso.fitting.display import listed
from sayso.fitting.replacement import Candidate
from sayso.fitting.roles import Roles
from sayso.fitting.rows import UNFITTED, Rows, TrainingSet
from sayso.fitting.scores import OptionScores, Scores
from sayso.fitting.thresholds import Cut, Promise
from sayso.runtime.calibration.file import Fit, HeldOutScores
from sayso.runtime.calibration.seen import SeenStates

# A fit beats the blind guess on the rarer labels if a guess would do as well no more often than this.
_LUCK = 0.05


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Fitted(Candidate):
    """One fit, and how good it is. Every score is of `roles.scored`, which chose nothing."""

    settings: dict[str, float]
    roles: Roles
    options_without_rows: list[str]
    test: Scores
    # The scores of the rows that the model answered before, with the fit and without it. Both are None if it could not.
    sample: Scores | None
    sample_before: Scores | None
    # For a head: what the rows score if each gets the labels' shares among them. No blind guess does better.
    guess: Scores | None
    # For one set: each option's scores.
    options: list[OptionScores]


def fit(rows: TrainingSet, promise: Promise | None) -> Fitted:
    # 1. Set rows aside for the threshold, unless there are too few for any.
    given, plain = roles.assign(rows, promise), roles.assign(rows, None)
    cut = promise.too_few(len(given.choosing)) if promise else None
    given = plain if cut else given
    # 2. Fit the estimator and the gate. Cross-validation on their own rows chooses their settings.
    made, settings = rows.estimator(rows.blank, given.learned)
    if promise and not cut:
        gated = made.model_copy(update={"gate": gates.fit(given.learned) if made.head else None})
        # 3. Choose the threshold, once, for that very estimate behind that very gate.
        if threshold := (cut := _choose(promise, given.choosing, gated, rows)).threshold:
            made = gated.model_copy(update={"threshold": threshold.model_copy(update={"test_share": given.test_share})})
        else:
            # With no promise to keep, the rows that were set aside go back.
            if len(given.learned) < len(plain.learned):
                made, settings = rows.estimator(rows.blank, plain.learned)
            given = plain
    # 4. Score the fit on the rows that chose nothing, beside the model without it and beside a blind guess.
    test, held_out = given.scored.score(made), given.choosing + given.scored.usable()
    before = rows.before and rows.before.where(set(given.scored.states).__contains__)
    counts, is_one_set = given.learned.counts(len(rows.options)), made.type == "set" and made.question is not None
    return Fitted(
        _with_history(made, rows, given.learned, test),
        held_out,
        _objection(rows, held_out, made),
        cut.reason if cut else None,
        settings=settings,
        roles=given,
        options_without_rows=[rows.options[at] for at in numpy.flatnonzero(counts == 0)] if made.head else [],
        test=test,
        sample=_sample(rows, before).score(made) if before else None,
        sample_before=before.score(UNFITTED) if before else None,
        guess=_blind_guess(given.scored, len(rows.options)).score(UNFITTED) if made.head else None,
        options=given.scored.usable().by_option(made, rows.options) if is_one_set else [],
    )


def _choose(promise: Promise, choosing: Rows, made: Fit, rows: TrainingSet) -> Cut:
    familiar = choosing.take(choosing.familiar(made))
    graded = familiar.grade(made)
    # Where one label has nearly all rows, always to answer with it would keep the promise, and decide nothing.
    [(commonest, _)] = (counts := Counter(sorted(rows.fit.members()))).most_common(1)
    rare = {at: counts[label] / len(rows.fit) for at, label in enumerate(familiar.members()) if label != commonest}
    count, found = len(rare), int(graded.right[list(rare)].sum())
    if not found or binom.sf(found - 1, count, sum(rare.values()) / count) > _LUCK:
        label = listed(rows.options[at] for at in commonest) or "empty"
        return Cut(
            reason=f"The fit is right on {found:,} of the {count:,} held-out rows whose label is not "
            f"{label}, which is no better than a blind guess. Add rows with the other labels"
        )
    return promise.choose(graded.top, graded.right)


def _sample(rows: TrainingSet, before: Rows) -> Rows:
    return rows.test.where(set(before.states).__contains__)


def _blind_guess(rows: Rows, options: int) -> Rows:
    """Returns the rows, each with the logprobs of the labels' shares among them."""
    logprobs = numpy.log((counts := rows.usable().counts(options)) + scores.EPSILON)
    if rows.sets is not None:
        logprobs -= numpy.log(len(rows.usable()) - counts + scores.EPSILON)
    return replace(rows, inputs=numpy.broadcast_to(logprobs, (len(rows.inputs), options)))


def _objection(rows: TrainingSet, held_out: Rows, made: Fit) -> str | None:
    if rows.before and _sample(rows, rows.before).score(made).is_worse_than(rows.before.score(UNFITTED)):
        return f"the fit is worse on the {'sample' if made.head else 'test part'} than the model was without it"
    if made.head:
        gains = _blind_guess(held_out, len(rows.options)).grade(UNFITTED).log_loss - held_out.grade(made).log_loss
        if len(gains) > 1 and gains.mean() <= 2 * sem(gains):
            return "the held-out rows do not show the fit to be better than a guess that ignores the state"
    return None


def _with_history(made: Fit, rows: TrainingSet, learned: Rows, test: Scores) -> Fit:
    """Records in the fit what it was made from, when, and what it scored."""
    history: dict[str, object] = {"rows": len(learned), "date": datetime.now(UTC).date().isoformat()}
    if made.question is not None:
        counts = numpy.bincount((rows.fit + rows.test).usable().answers(made))
        history["mix"] = {rows.options[at]: int(counts[at]) for at in numpy.flatnonzero(counts)}
    if test.accuracy is not None:
        history["scores"] = HeldOutScores(**{name: getattr(test, name) for name in HeldOutScores.model_fields})
    if rows.has_states:
        history["seen"] = SeenStates.holding(learned.states)
    return made.model_copy(update=history)
