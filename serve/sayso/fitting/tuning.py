"""`learn` with `tune`: which rows an encoder is trained on, and whether the result is kept."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy
from pydantic import field_serializer

from sayso.client.base import BaseDecider
from sayso.core import documents
from sayso.core.arguments import argument
from sayso.core.decision import as_text
from sayso.data.jobs import FeatureMatrix, PinnedDecider, Progress, read_features
from sayso.data.run import FEWEST_ROWS
from sayso.errors import DataError, SettingsError
from sayso.fitting import heads, roles
from sayso.fitting.from_suite import Learnable
from sayso.fitting.precision import Choice
from sayso.fitting.rows import Rows, TrainingSet
from sayso.fitting.thresholds import Promise
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.file import Matrix
from sayso.runtime.checkpoint.source import TUNING_FILE, Source, resolve
from sayso.runtime.decider import Decider

FEWEST_TUNING_ROWS = 100
# A tenth of the fit rows compare the two encoders, up to so many.
_MOST_COMPARING_ROWS = 1000
_HASH_DIGITS = 16


class Tuning(documents.Document):
    """It lies in a tuned encoder's folder, so that no later fit is judged on a state that the encoder has learned."""

    FORMAT: ClassVar[str] = "sayso-tuning"

    # The start of each such state's hash.
    states: frozenset[str] = frozenset()

    @field_serializer("states")
    def _in_order(self, states: frozenset[str]) -> list[str]:
        return sorted(states)

    @classmethod
    def of_model(cls, source: Source) -> "Tuning":
        return cls.read(source.folder / TUNING_FILE) if source.has(TUNING_FILE) else cls()

    def adding(self, states: Sequence[str]) -> "Tuning":
        return Tuning(states=self.states.union(state[:_HASH_DIGITS] for state in states))

    def has(self, state: str) -> bool:
        return state[:_HASH_DIGITS] in self.states

    def applied(self, rows: TrainingSet) -> TrainingSet:
        """Returns the set with those states among the fit rows, where they are learned from and never held out."""
        fit = rows.fit + rows.test.where(self.has)
        is_new = fit.may_be_held_out & ~numpy.fromiter(map(self.has, fit.states), bool)
        if is_new.sum() < FEWEST_ROWS:
            raise DataError(
                f"The encoder was tuned on all but {is_new.sum()} of the fit rows for {rows.blank.question}, and "
                f"a fit needs {FEWEST_ROWS} that it has not seen. Add rows, or tune the original encoder again."
            )
        return replace(rows, fit=replace(fit, may_be_held_out=is_new), test=rows.test.where(lambda s: not self.has(s)))


def for_tuned(found: Learnable, decider: BaseDecider) -> Learnable:
    """Returns the rows as a fit on this tuned encoder may use them."""
    if not isinstance(decider, Decider):
        raise SettingsError("Learning on a tuned encoder needs the model's own files and not a server.")
    tuning = Tuning.of_model(resolve(decider.settings.model, decider.settings.revision))
    return replace(found, sets=list(map(tuning.applied, found.sets)))


def check(settings: ModelSettings | BaseDecider, folder: Path, *written: Path | None) -> ModelSettings:
    """Refuses what can be refused before any row is read. `written` are the job's other files."""
    from sayso.runtime.formats import open_checkpoint

    if not isinstance(settings, ModelSettings) or not open_checkpoint(settings).family.reads_state_alone:
        raise SettingsError(f"{argument('tune')} needs a sentence encoder or a plain encoder, as a local model.")
    if settings.calibration:
        raise SettingsError(f"{argument('tune')} makes another model, so it cannot go with {argument('calibration')}.")
    # The encoder's folder takes the place of this one after the training, and could not if a file were in it by then.
    if inside := next((path for path in written if path and path.resolve().is_relative_to(folder.resolve())), None):
        raise SettingsError(f"{folder} is for the tuned encoder alone, so put {inside} somewhere else.")
    with documents.named(folder):
        if folder.exists() and any(folder.iterdir()):
            raise DataError(f"{folder} is not empty. Name a new folder for the tuned encoder.")
    return settings


def tune(
    found: Learnable,
    settings: ModelSettings,
    folder: Path,
    promise: Promise | None,
    store: Path | None,
    progress: Progress,
) -> Choice:
    """Trains the encoder, and moves it to `folder` if it is the better one. Returns the model to learn on."""
    from sayso.fitting import training
    from sayso.runtime.engines.placement import place
    from sayso.runtime.formats import open_checkpoint
    from sayso.runtime.formats.encoders import Pooled

    checkpoint, folder = open_checkpoint(settings), folder.absolute()
    assert isinstance(checkpoint.family, Pooled)
    earlier = Tuning.of_model(checkpoint.source)
    trained = _to_train_on(sets := list(map(earlier.applied, found.sets)), promise)
    tuning = earlier.adding([state for rows in trained for state in rows.states])
    comparing = [_to_compare_on(each, tuning.applied(each), promise) for each in sets]
    original = _features(found, settings, store, progress)
    trained = [replace(rows, inputs=original.matrix, failures=original.failures).usable() for rows in trained]
    if not len(lines := numpy.unique(numpy.concatenate([rows.positions for rows in trained]))):
        raise DataError(f"Every row to tune on failed. One did so: {next(iter(original.failures.values()))}")
    labels = numpy.full((len(lines), len(trained)), training.UNLABELLED)
    for column, rows in enumerate(trained):
        labels[lines.searchsorted(rows.positions), column] = rows.labels
    texts = [as_text(each["state"]) for each in found.suite.states()]
    prompts = checkpoint.family.alone([texts[line] for line in lines])
    device = place(settings, checkpoint.weights).device
    means = [_means(rows, len(each.options)) for rows, each in zip(trained, found.sets, strict=True)]

    with documents.named(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent)
    with temporary as name, documents.named(folder):
        # The weights can give away the rows, so only those who may read the suite may enter.
        (draft := Path(name, folder.name)).mkdir(found.suite.mode | (found.suite.mode & 0o444) >> 2)
        model = training.train(checkpoint.weights, device, prompts, labels, means, partial(progress, "Tuning"))
        training.save(model, checkpoint.source.folder, draft)
        del model
        documents.write(draft / TUNING_FILE, [tuning.text()], found.suite.mode)
        for file in draft.glob("*.safetensors"):
            shutil.copymode(draft / TUNING_FILE, file)
        drafted = settings.model_copy(update={"model": str(draft), "revision": None})
        before, after = (_accuracy(comparing, each) for each in (original, _features(found, drafted, store, progress)))
        count = sum(int(rows.may_be_held_out.sum()) for rows in comparing)
        score = f"agreed with the teacher on {after:.1%}" if found.teaching else f"was {after:.1%} right"
        trial = f"On {count:,} held-out rows, the tuned encoder {score}, and the original {before:.1%}."
        if after <= before:
            return Choice(settings, f"{trial} So it is not kept, and the fits are for {settings.model}.")
        draft.rename(folder)
    return Choice(drafted.model_copy(update={"model": str(folder)}), f"{trial} So the fits are for the model {folder}.")


def _to_train_on(sets: Sequence[TrainingSet], promise: Promise | None) -> list[Rows]:
    """Returns each question's fit rows, without the states that any question holds out."""
    held_out = set[str]()
    for each in sets:
        if len(each.fit) < FEWEST_TUNING_ROWS:
            raise DataError(
                f"Tuning needs {FEWEST_TUNING_ROWS} fit rows, and {each.blank.question} has {len(each.fit)}."
            )
        choosing = len(each.fit) - len(roles.assign(each, promise).learned)
        # A threshold takes at most two thirds of the rows that may be held out.
        comparing = max(FEWEST_ROWS, min(len(each.fit) // 10, _MOST_COMPARING_ROWS), choosing // 2)
        count = min(choosing + comparing, int(each.fit.may_be_held_out.sum()))
        held_out.update(each.fit.states[roles.stratified(each.fit, count)], each.test.states)
    return [each.fit.where(lambda state: state not in held_out) for each in sets]


def _to_compare_on(before: TrainingSet, after: TrainingSet, promise: Promise | None) -> Rows:
    """The promise must not rest on the comparison, so its rows choose the threshold of neither encoder's fit."""
    choosing = roles.assign(before, promise).choosing.positions
    learned = roles.assign(after, promise).learned
    return heads.of_some_options(learned.take(~numpy.isin(learned.positions, choosing)))


def _features(found: Learnable, settings: ModelSettings, store: Path | None, progress: Progress) -> FeatureMatrix:
    with Decider(**settings.model_dump()) as decider:
        return read_features(PinnedDecider.of(decider, None, progress), found.states, store, found.suite.mode)


def _means(rows: Rows, options: int) -> Matrix:
    """Returns the direction of each option's rows. An option without any gets that of all the rows."""
    features = rows.inputs[rows.positions]
    sums = numpy.zeros((options, features.shape[1]), numpy.float32)
    numpy.add.at(sums, rows.labels, features)
    sums[~sums.any(axis=1)] = sums.sum(axis=0)
    sums /= numpy.linalg.norm(sums, axis=1, keepdims=True)
    return sums


def _accuracy(comparing: Sequence[Rows], features: FeatureMatrix) -> float:
    """Returns the mean of the questions' accuracies, each by cross-validation on the rows that no tuning saw."""
    read = (replace(rows, inputs=features.matrix, failures=features.failures).usable() for rows in comparing)
    return float(numpy.mean(list(map(heads.held_out_accuracy, read))))
