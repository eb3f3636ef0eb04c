"""How a fit is made, given its threshold and judged. `fit` has the steps, which are the same for both estimators."""

from dataclasses import dataclass, replace

import numpy
from scipy.stats import binom, sem

from sayso.fitting import gates, roles, scores
from sayso.fitting.estimate import Estimate
from sayso.fitting.roles import Roles
from sayso.fitting.rows import Rows, TrainingSet
from sayso.fitting.scores import Scores
from sayso.fitting.thresholds import Cut, Promise
from sayso.runtime.calibration.file import Fit, Threshold
from sayso.runtime.calibration.gate import Gate

# A fit beats the blind guess on the rarer labels if a guess would do as well no more often than this.
_LUCK = 0.05


@dataclass(frozen=True, slots=True)
class Fitted:
    """One fit, and how good it is. Every score is of `roles.scored`, which chose nothing."""

    fit: Fit
    settings: dict[str, float]
    roles: Roles
    cut: Cut | None
    options_without_rows: list[str]
    test: Scores
    # The scores of the rows that the model answered before, with the fit and without it. Both are None if it could not.
    sample: Scores | None
    sample_before: Scores | None
    # For a head: what the rows score if each gets the labels' shares among them. No blind guess does better.
    guess: Scores | None
    # Why the fit is not recommended, if it is not.
    objection: str | None


def fit(rows: TrainingSet, promise: Promise | None) -> Fitted:
    # 1. Set rows aside for the threshold, unless there are too few for any.
    given = roles.with_threshold(rows, promise) if promise else roles.without_threshold(rows)
    cut = promise.too_few(len(given.choosing.labels)) if promise else None
    given = roles.without_threshold(rows) if cut else given
    # 2. Fit the estimator and the gate. Cross-validation on their own rows chooses their settings.
    estimate, gate = _estimate(rows, given.learned), None
    # 3. Choose the threshold, once, for that very estimate behind that very gate.
    if promise and not cut:
        gate = gates.fit(given.learned) if estimate.head else None
        cut = _choose(promise, given, estimate, gate, rows)
    if not (threshold := cut.threshold if cut else None):
        # With no promise to keep, the rows that were set aside go back.
        estimate = _estimate(rows, rows.fit) if len(given.learned.labels) < len(rows.fit.labels) else estimate
        given, gate = roles.without_threshold(rows), None
    # 4. Score the fit on the rows that chose nothing, beside the model without it and beside a blind guess.
    before = rows.before and rows.before.where({*given.scored.states, *given.scored.failed}.__contains__)
    counts = numpy.bincount(given.learned.labels, minlength=len(rows.options))
    return Fitted(
        _stored(rows, given, estimate, threshold, gate),
        estimate.settings,
        given,
        cut,
        [option for option, count in zip(rows.options, counts, strict=True) if not count] if estimate.head else [],
        given.scored.score(estimate, threshold, gate),
        _sample(rows, before).score(estimate, threshold, gate) if before else None,
        before.score(Estimate()) if before else None,
        _blind_guess(given.scored, len(rows.options)).score(Estimate()) if estimate.head else None,
        _objection(rows, given.held_out, estimate),
    )


def _estimate(rows: TrainingSet, learned: Rows) -> Estimate:
    return rows.estimator(learned.inputs, learned.positions, learned.labels)


def _choose(promise: Promise, given: Roles, estimate: Estimate, gate: Gate | None, rows: TrainingSet) -> Cut:
    familiar = given.choosing.take(given.choosing.familiar(gate))
    graded = familiar.grade(estimate)
    # Where one label has nearly all rows, always to answer with it would keep the promise, and decide nothing.
    shares = numpy.bincount(rows.fit.labels, minlength=len(rows.options)) / len(rows.fit.labels)
    is_rare = familiar.labels != (commonest := int(shares.argmax()))
    count, found = int(is_rare.sum()), int(graded.right[is_rare].sum())
    if not found or binom.sf(found - 1, count, shares[familiar.labels[is_rare]].mean()) > _LUCK:
        reason = (
            f"The fit is right on {found:,} of the {count:,} held-out rows whose label is not "
            f"{rows.options[commonest]!r}, which is no better than a blind guess. Add rows with the other labels"
        )
        return Cut(len(familiar.labels), reason=reason)
    cut = promise.choose(graded.top, graded.right)
    return replace(cut, threshold=cut.threshold and cut.threshold.model_copy(update={"test_share": given.test_share}))


def _sample(rows: TrainingSet, before: Rows) -> Rows:
    return rows.test.where({*before.states, *before.failed}.__contains__)


def _blind_guess(rows: Rows, options: int) -> Rows:
    """Returns the rows, each with the logprobs of the labels' shares among them."""
    counts = numpy.bincount(rows.labels, minlength=options)
    return replace(rows, inputs=numpy.log([counts + scores.EPSILON]), positions=numpy.zeros_like(rows.labels))


def _objection(rows: TrainingSet, held_out: Rows, estimate: Estimate) -> str | None:
    if rows.before and _sample(rows, rows.before).score(estimate).is_worse_than(rows.before.score(Estimate())):
        return f"the fit is worse on the {'sample' if estimate.head else 'test part'} than the model was without it"
    if estimate.head:
        gains = _blind_guess(held_out, len(rows.options)).grade(Estimate()).log_loss - held_out.grade(estimate).log_loss
        if len(gains) > 1 and gains.mean() <= 2 * sem(gains):
            return "the held-out rows do not show the fit to be better than a guess that ignores the state"
    return None


def _stored(rows: TrainingSet, given: Roles, estimate: Estimate, threshold: Threshold | None, gate: Gate | None) -> Fit:
    mix, is_noul = None, rows.type == "noul"
    if rows.question is not None:
        counts = numpy.bincount((rows.fit + rows.test).answers(estimate), minlength=len(rows.options))
        mix = {option: int(count) for option, count in zip(rows.options, counts, strict=True) if count}
    return Fit(
        type=rows.type,
        question=rows.question,
        question_sha256=rows.question_sha256,
        temperature=estimate.temperature,
        bias=estimate.biases[1] if is_noul and estimate.biases else 0,
        option_biases=[] if is_noul else list(estimate.biases),
        rows=len(given.learned.labels),
        threshold=threshold,
        asked=rows.asked,
        head=estimate.head,
        mix=mix,
        gate=gate,
    )
