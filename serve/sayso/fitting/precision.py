"""Chooses the precision that `sayso learn` runs a model in, and that its fits are then served in."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy

from sayso.core.answers import Features
from sayso.data.suites.suite import Suite
from sayso.errors import CheckpointError
from sayso.fitting import heads
from sayso.fitting.from_suite import Learnable
from sayso.fitting.rows import Rows
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.file import Calibration, Matrix
from sayso.runtime.decider import Decider
from sayso.runtime.engines.placement import Placement, place
from sayso.runtime.engines.transformers.preparation import gains_from_int8
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.replica.precision import for_file

# The accuracy that int8 may lose, and the rows without which such a loss could not be seen.
MOST_LOST = 0.005
FEWEST_ROWS = 400
_MOST_ROWS = 4500

# For each question, its rows' labels by their positions in the suite.
Labels = Sequence[Mapping[int, str]]


@dataclass(frozen=True, slots=True)
class Choice:
    settings: ModelSettings
    # What the user should be told, if anything.
    reason: str | None = None


def choose(settings: ModelSettings, found: Learnable, earlier: Calibration | None) -> Choice:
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
        return _by_accuracy(settings, found)
    except CheckpointError as error:
        logging.getLogger("sayso").warning("int8 was not tried. %s", error)
        return Choice(settings)


def _by_accuracy(settings: ModelSettings, found: Learnable) -> Choice:
    labels, small = [each.parts["fit"] for each in found.questions], settings.model_copy(update={"dtype": "int8"})
    if min(map(len, labels)) < FEWEST_ROWS:
        return Choice(settings)
    highest = sorted(set().union(*labels), key=found.states.__getitem__)[-_MOST_ROWS:]
    _, in_int8 = _features(small, found.suite, set(highest))
    rows = never_held_out(labels, in_int8.keys(), found.states)
    labels = [{row: label for row, label in each.items() if row in rows} for each in labels]
    if min(map(len, labels)) < FEWEST_ROWS:
        return Choice(settings)
    usual, in_usual = _features(settings, found.suite, rows)
    pairs = [(_accuracy(each, in_int8, found.states), _accuracy(each, in_usual, found.states)) for each in labels]
    ours, theirs = min(pairs, key=lambda pair: pair[0] - pair[1])
    which = " of the question that loses most" if len(pairs) > 1 else ""
    trial = f"In a trial on fit rows{which}, int8 was {ours:.1%} right, and {usual} {theirs:.1%}."
    if theirs - ours > MOST_LOST:
        return Choice(settings, f"{trial} So the model runs in {usual}.")
    return Choice(small, f"{trial} So the model runs in int8, which is faster. --dtype {usual} overrides that.")


def never_held_out(labels: Labels, readable: Collection[int], states: Sequence[str]) -> set[int]:
    """Returns fit rows that choose no question's threshold, so that the promise does not rest on the trial.

    `roles.with_threshold` takes at most a third of each label's readable rows, and those with the lowest hashes.
    """
    rows, in_order = set(readable), sorted(readable, key=states.__getitem__)
    for each in labels:
        by_label = defaultdict(list)
        for row in filter(each.__contains__, in_order):
            by_label[each[row]].append(row)
        for own in by_label.values():
            rows.difference_update(own[: (len(own) + 2) // 3])
    return rows


def _features(settings: ModelSettings, suite: Suite, rows: set[int]) -> tuple[str | None, dict[int, Matrix]]:
    """Returns the precision that was used, and the features of those rows that the model can read."""
    cases = itertools.compress(suite.cases(), map(rows.__contains__, itertools.count()))
    with Decider(**settings.model_dump()) as decider:
        read = zip(sorted(rows), decider.features(case.without_questions() for case in cases), strict=True)
        found = {row: numpy.array(each.values, numpy.float32) for row, each in read if isinstance(each, Features)}
        return decider.provenance.precision, found


def _accuracy(labels: Mapping[int, str], features: Mapping[int, Matrix], states: Sequence[str]) -> float:
    """Each half of the rows is answered by a head that was learned from the other half."""
    ordered = sorted(labels, key=lambda row: (labels[row], states[row]))
    options, wanted = numpy.unique([labels[row] for row in ordered], return_inverse=True)
    inputs = numpy.array([features[row] for row in ordered])
    rows = Rows.of(inputs, dict(enumerate(wanted)), [states[row] for row in ordered])
    halves, right = [rows.take(rows.positions % 2 == half) for half in (0, 1)], 0
    for learned, asked in (halves, halves[::-1]):
        estimate = heads.fit(inputs, learned.positions, learned.labels, options=len(options))
        right += int((asked.answers(estimate) == asked.labels).sum())
    return right / len(ordered)
