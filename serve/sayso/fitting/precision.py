"""Chooses the precision that `sayso learn` runs a model in, and that its fits are then served in."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy

from sayso.data.jobs import FeatureMatrix, PinnedDecider, read_features
from sayso.errors import CheckpointError
from sayso.fitting import heads, roles
from sayso.fitting.from_suite import Learnable
from sayso.fitting.scores import Indices
from sayso.fitting.thresholds import Promise
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.file import Calibration
from sayso.runtime.checkpoint.source import TUNING_FILE
from sayso.runtime.decider import Decider
from sayso.runtime.engines.placement import Placement, place
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.replica.precision import for_file

# The accuracy that int8 may lose, and the rows without which such a loss could not be seen.
MOST_LOST = 0.005
FEWEST_ROWS = 400
_MOST_ROWS = 2000
# A later run may add a promise, and none takes more fit rows than this one.
_STRICT = Promise(0.0001, 0.1)


class Choice(NamedTuple):
    settings: ModelSettings
    # What the user should be told, if anything.
    reason: str | None = None


def choose(
    settings: ModelSettings,
    found: Learnable,
    earlier: Calibration | None,
    promise: Promise | None,
    store: Path | None = None,
) -> Choice:
    """A file that exists keeps its precision. A new one gets int8 if that is as accurate.

    `store` keeps the trial's features, so that learning does not read them again.
    """
    if settings.dtype != "auto" or settings.is_remote or settings.calibration:
        return Choice(settings)
    # This imports PyTorch, which calibrating and learning from a server do not need.
    from sayso.runtime.engines.transformers.preparation import gains_from_int8

    checkpoint = open_checkpoint(settings)
    if earlier:
        is_its_model = earlier.has_prompts(checkpoint.provenance(settings.engine).prompt_sha256)
        return Choice(for_file(settings, checkpoint.weights, earlier) if is_its_model else settings)
    # Another kind of model would go on to answer in int8 without fits, and nothing here measures those answers.
    is_only_learned = checkpoint.family.reads_state_alone or not checkpoint.max_options
    # A tuned encoder knows most of the trial's rows, and would get them right in any precision.
    may_use = is_only_learned and gains_from_int8(checkpoint.weights) and not checkpoint.source.has(TUNING_FILE)
    if not may_use or place(settings, checkpoint.weights) != Placement("transformers", "cpu"):
        return Choice(settings)
    try:
        return _by_accuracy(settings, found, promise, store)
    except CheckpointError as error:
        logging.getLogger("sayso").warning("int8 was not tried. %s", error)
        return Choice(settings)


def _by_accuracy(settings: ModelSettings, found: Learnable, promise: Promise | None, store: Path | None) -> Choice:
    # The promise must not rest on the trial, so its rows choose no question's threshold.
    choosing = numpy.concatenate([roles.assign(each, promise or _STRICT).choosing.positions for each in found.sets])
    tried = [heads.of_some_options(each.fit.take(~numpy.isin(each.fit.positions, choosing))) for each in found.sets]
    lines = numpy.unique(numpy.concatenate([rows.positions for rows in tried]))[:_MOST_ROWS]
    tried = [rows.take(numpy.isin(rows.positions, lines)) for rows in tried]
    if min(map(len, tried)) < FEWEST_ROWS:
        return Choice(settings)
    small = settings.model_copy(update={"dtype": "int8"})
    (_, in_int8), (usual, in_usual) = (_features(each, found, lines, store) for each in (small, settings))
    failures = in_usual.failures | in_int8.failures
    tried = [replace(rows, positions=lines.searchsorted(rows.positions), failures=failures).usable() for rows in tried]
    if min(map(len, tried)) < FEWEST_ROWS:
        return Choice(settings)
    pairs = [
        [heads.held_out_accuracy(replace(rows, inputs=read.matrix)) for read in (in_usual, in_int8)] for rows in tried
    ]
    theirs, ours = max(pairs, key=lambda pair: pair[0] - pair[1])
    which = " of the question that loses most" if len(pairs) > 1 else ""
    trial = f"In a trial on fit rows{which}, int8 matched {ours:.1%} of the labels, and {usual} {theirs:.1%}."
    if round(theirs - ours, 9) > MOST_LOST:
        return Choice(settings, f"{trial} So the model runs in {usual}.")
    return Choice(small, f"{trial} So the model runs in int8, which is faster. --dtype {usual} overrides that.")


def _features(
    settings: ModelSettings, found: Learnable, lines: Indices, store: Path | None
) -> tuple[str | None, FeatureMatrix]:
    """Returns the precision that was used, and the features of these lines of the suite."""
    wanted = set(lines)
    states = [state for at, state in enumerate(found.suite.states()) if at in wanted]
    with Decider(**settings.model_dump()) as decider:
        return decider.provenance.precision, read_features(
            PinnedDecider.of(decider), lambda: states, store, found.suite.mode
        )
