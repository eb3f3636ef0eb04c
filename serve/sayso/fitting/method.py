"""How a fit is made, given its threshold and judged. `fit` has the steps, which are the same for both estimators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy
from scipy.stats import sem

from sayso.core.decision import Kind
from sayso.data.run import FEWEST_ROWS
from sayso.errors import DataError
from sayso.fitting import scores
from sayso.fitting.estimate import Estimate, Estimator, Inputs
from sayso.fitting.scores import Graded, Indices, Scores
from sayso.fitting.thresholds import Cut, Promise
from sayso.runtime.calibration.file import Asked, Fit, Threshold

_FOLDS = 5


@dataclass(frozen=True, slots=True)
class Rows:
    """Labelled rows. Several sets of them may share one matrix of inputs."""

    inputs: Inputs
    positions: Indices
    # Each row's label, as its position among the options.
    labels: Indices
    # So many more rows have no inputs, because the model refused them.
    failed: int = 0

    def grade(self, estimate: Estimate, threshold: Threshold | None = None) -> Graded:
        parts = []
        for piece, p in estimate.probabilities(self.inputs, self.positions):
            acts = p.max(axis=1) >= threshold.top if threshold else numpy.full(len(p), numpy.nan)
            widths = p.shape[1] if estimate.head else numpy.isfinite(self.inputs[self.positions[piece]]).sum(axis=1)
            parts.append(scores.grade(p, self.labels[piece], acts, widths == 2))
        return Graded.joined(parts)

    def score(self, estimate: Estimate, threshold: Threshold | None = None) -> Scores:
        return scores.of_graded(self.grade(estimate, threshold), len(self.labels) + self.failed, self.failed)


@dataclass(frozen=True, slots=True)
class TrainingSet:
    """The rows of one question. Without a name and a hash, they are those of every question of one type."""

    type: Kind
    question: str | None
    question_sha256: str | None
    asked: Asked | None
    options: Sequence[str]
    estimator: Estimator
    fit: Rows
    test: Rows
    # The test rows that the model has also answered without the new fit, and what those answers score.
    sample: Rows
    sample_before: Scores | None


@dataclass(frozen=True, slots=True)
class Fitted:
    """One fit, and how good it is."""

    fit: Fit
    settings: dict[str, float]
    cut: Cut | None
    options_without_rows: list[str]
    test: Scores
    # The sample's scores, with the fit and before it. Both are None if the model could not answer before.
    sample: Scores | None
    sample_before: Scores | None
    # For a head: what the test rows score if each gets the labels' shares among them. No blind guess does better.
    guess: Scores | None
    # Why the fit is not recommended, if it is not.
    objection: str | None


def check_rows(name: str, labels: Sequence[object]) -> None:
    if len(labels) < FEWEST_ROWS:
        raise DataError(f"The fit part has {len(labels)} usable rows for {name}, and needs {FEWEST_ROWS}.")
    if len(set(labels)) == 1:
        raise DataError(f"Every fit row for {name} has the same label. Add rows with others.")


def folds(labels: Indices) -> list[Indices]:
    """Sorting by label gives each fold its share of every option."""
    order = numpy.argsort(labels, kind="stable")
    return [order[fold::_FOLDS] for fold in range(_FOLDS)]


def fit(rows: TrainingSet, promise: Promise | None) -> Fitted:
    # 1. Fit the estimator on the fit part, where cross-validation chooses its settings.
    labels = rows.fit.labels
    estimate, held_out = rows.estimator(rows.fit.inputs[rows.fit.positions], labels, folds(labels))
    # 2. Choose the threshold from answers to rows that were not fitted on.
    tested = rows.test.grade(estimate)
    cut = promise.confirm(promise.choose(*held_out()), tested.top, tested.right) if promise else None
    threshold = cut.threshold if cut else None
    # 3. Score the fit on the test part, beside the model without it and beside a blind guess.
    sample = rows.sample.score(estimate, threshold) if rows.sample_before else None
    guess, objection = _blind_guess(rows) if estimate.head else None, None
    if sample and rows.sample_before and sample.is_worse_than(rows.sample_before):
        objection = f"the fit is worse on the {'sample' if guess else 'test part'} than the model was without it"
    elif guess and not _is_beyond_chance(guess.grade(Estimate()), tested):
        objection = "the test part does not show the fit to be better than a guess that ignores the state"
    counts = numpy.bincount(labels, minlength=len(rows.options))
    return Fitted(
        _stored(rows, estimate, threshold),
        estimate.settings,
        cut,
        [option for option, count in zip(rows.options, counts, strict=True) if not count] if estimate.head else [],
        rows.test.score(estimate, threshold),
        sample,
        rows.sample_before,
        guess.score(Estimate()) if guess else None,
        objection,
    )


def _blind_guess(rows: TrainingSet) -> Rows:
    """Returns the test rows, each with the logprobs of the labels' shares among them."""
    counts = numpy.bincount(rows.test.labels, minlength=len(rows.options))
    return replace(rows.test, inputs=numpy.log([counts + scores.EPSILON]), positions=numpy.zeros_like(rows.test.labels))


def _is_beyond_chance(worse: Graded, better: Graded) -> bool:
    """Says whether the log loss is lower by two standard errors, or there are too few rows to tell."""
    gains = worse.log_loss - better.log_loss
    return len(gains) < 2 or bool(gains.mean() > 2 * sem(gains))


def _stored(rows: TrainingSet, estimate: Estimate, threshold: Threshold | None) -> Fit:
    mix, is_noul = None, rows.type == "noul"
    if rows.question is not None:
        pieces = (p for part in (rows.fit, rows.test) for _, p in estimate.probabilities(part.inputs, part.positions))
        counts = sum(numpy.bincount(p.argmax(axis=1), minlength=len(rows.options)) for p in pieces)
        mix = {option: int(count) for option, count in zip(rows.options, numpy.array(counts), strict=True) if count}
    return Fit(
        type=rows.type,
        question=rows.question,
        question_sha256=rows.question_sha256,
        temperature=estimate.temperature,
        bias=estimate.biases[1] if is_noul and estimate.biases else 0,
        option_biases=[] if is_noul else list(estimate.biases),
        rows=len(rows.fit.labels),
        threshold=threshold,
        asked=rows.asked,
        head=estimate.head,
        mix=mix,
    )
