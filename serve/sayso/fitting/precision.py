"""Chooses the precision that `sayso learn` runs a model in, and that its fits are then served in."""

import logging
from dataclasses import dataclass, replace

import numpy

from sayso.data.jobs import FeatureMatrix, PinnedDecider, read_features
from sayso.errors import CheckpointError
from sayso.fitting import roles
from sayso.fitting.from_suite import Learnable
from sayso.fitting.rows import Rows, TrainingSet
from sayso.fitting.scores import Indices
from sayso.fitting.thresholds import Promise
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.file import Calibration
from sayso.runtime.decider import Decider
from sayso.runtime.engines.placement import Placement, place
from sayso.runtime.engines.transformers.preparation import gains_from_int8
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.replica.precision import for_file

# The accuracy that int8 may lose, and the rows without which such a loss could not be seen.
MOST_LOST = 0.005
FEWEST_ROWS = 400
_MOST_ROWS = 3000
# A later run may add a promise, and none takes more fit rows than this one.
_STRICT = Promise(0.0001, 0.1)


@dataclass(frozen=True, slots=True)
class Choice:
    settings: ModelSettings
    # What the user should be told, if anything.
    reason: str | None = None


def choose(settings: ModelSettings, found: Learnable, earlier: Calibration | None, promise: Promise | None) -> Choice:
    """A file that exists keeps its precision. A new one gets int8 if that is as accurate."""
    if settings.dtype != "auto" or settings.is_remote or settings.calibration:
        return Choice(settings)
    checkpoint = open_checkpoint(settings)
    if earlier:
        is_its_model = earlier.has_prompts(checkpoint.provenance(settings.engine).prompt_sha256)
        return Choice(for_file(settings, checkpoint.weights, earlier) if is_its_model else settings)
    # A model that also answers without fits would do that in int8 too, and nothing here measures those answers.
    may_use = not checkpoint.max_options and gains_from_int8(checkpoint.weights)
    if not may_use or place(settings, checkpoint.weights) != Placement("transformers", "cpu"):
        return Choice(settings)
    try:
        return _by_accuracy(settings, found, promise)
    except CheckpointError as error:
        logging.getLogger("sayso").warning("int8 was not tried. %s", error)
        return Choice(settings)


def _by_accuracy(settings: ModelSettings, found: Learnable, promise: Promise | None) -> Choice:
    # The promise must not rest on the trial, so its rows choose no question's threshold.
    choosing = [roles.assign(each, promise or _STRICT).choosing.positions for each in found.sets]
    lines = numpy.setdiff1d(numpy.concatenate([each.fit.positions for each in found.sets]), numpy.concatenate(choosing))
    lines, small = lines[:_MOST_ROWS], settings.model_copy(update={"dtype": "int8"})
    tried = [each.fit.take(numpy.isin(each.fit.positions, lines)) for each in found.sets]
    if min(map(len, tried)) < FEWEST_ROWS:
        return Choice(settings)
    (_, in_int8), (usual, in_usual) = (_features(each, found, lines) for each in (small, settings))
    pairs = [
        [
            _accuracy(each, replace(rows, positions=lines.searchsorted(rows.positions)), read)
            for read in (in_int8, in_usual)
        ]
        for each, rows in zip(found.sets, tried, strict=True)
    ]
    ours, theirs = min(pairs, key=lambda pair: pair[0] - pair[1])
    which = " of the question that loses most" if len(pairs) > 1 else ""
    trial = f"In a trial on fit rows{which}, int8 was {ours:.1%} right, and {usual} {theirs:.1%}."
    if theirs - ours > MOST_LOST:
        return Choice(settings, f"{trial} So the model runs in {usual}.")
    return Choice(small, f"{trial} So the model runs in int8, which is faster. --dtype {usual} overrides that.")


def _features(settings: ModelSettings, found: Learnable, lines: Indices) -> tuple[str | None, FeatureMatrix]:
    """Returns the precision that was used, and the features of these lines of the suite."""
    wanted = set(lines)
    states = [state for at, state in enumerate(found.suite.states()) if at in wanted]
    with Decider(**settings.model_dump()) as decider:
        return decider.provenance.precision, read_features(PinnedDecider.of(decider), lambda: states)


def _accuracy(question: TrainingSet, rows: Rows, features: FeatureMatrix) -> float:
    """Each half of the rows is answered by a head that was learned from the other half."""
    rows = replace(rows, inputs=features.matrix, failures=features.failures).usable()
    order, right = numpy.argsort(rows.labels, kind="stable"), 0
    halves = rows.take(order[::2]), rows.take(order[1::2])
    for learned, asked in (halves, halves[::-1]):
        right += int((asked.answers(question.estimator(question.blank, learned)[0]) == asked.labels).sum())
    return right / len(rows)
