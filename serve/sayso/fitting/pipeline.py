"""`learn` and `calibrate`. They differ in their rows and their estimator, and `method.fit` does the rest."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from sayso.client.base import BaseDecider
from sayso.core.arguments import argument
from sayso.data.identity import Identity
from sayso.data.jobs import PinnedDecider, Progress
from sayso.data.run import Run, open_run
from sayso.data.suites.suite import as_suite
from sayso.data.tables.cells import QuestionSource
from sayso.errors import DataError, SettingsError
from sayso.fitting import cascade, fit_file, from_runs, method, precision, teaching, tuning
from sayso.fitting.display import Block, Shown, listed
from sayso.fitting.evaluation import Report
from sayso.fitting.from_suite import Learnable
from sayso.fitting.method import Fitted
from sayso.fitting.rows import MAX_TEMPERATURE, TrainingSet
from sayso.fitting.summary import about_sets, rounded_up, table
from sayso.fitting.thresholds import DEFAULT_RISK, Promise
from sayso.operation.settings import ModelSettings
from sayso.runtime.decider import Decider

_Answers = Report | Run | str | PathLike[str]
# A model that is given by its name or its settings is loaded only while it is needed.
_Model = BaseDecider | ModelSettings | str
_AS_AGREEMENT = {"accuracy": "agreement", "wrong among those": "differs among those"}


@dataclass(frozen=True, repr=False)
class Fits(Shown):
    """New fits with their scores. Print it, or let a notebook show it, and then `save` it."""

    fitted: list[Fitted]
    """Each has its `fit`, its scores on the `test` part, and an `objection` if it is not recommended."""
    warnings: list[str]
    promise: Promise | None
    target: Identity
    mode: int
    """The permissions of the rows that were fitted."""
    models: tuple[cascade.Entry | None, cascade.Entry | None] | None = None
    """With a teacher: the catalog's entries for the small model and for the teacher."""

    @property
    def recommended(self) -> bool:
        return not any(each.objection for each in self.fitted)

    def save(self, path: str | PathLike[str], *, force: bool = False) -> list[str]:
        """Adds the fits to the calibration file at `path`, and returns notes on what became of its earlier fits.

        A fit replaces that of the same wording, and the earlier file is kept beside the new one. Without `force`, it
        raises `DataError` and leaves the file unchanged if a fit is worse than the one that it would replace, cannot
        be compared with it, or is not recommended. For a teacher's fits, it also writes the cascade's catalog.
        """
        model, provenance = self.target.model, self.target.provenance or {}
        notes = fit_file.add(Path(path), model, provenance, self.fitted, self.mode, force=force)
        if self.models and any(each.fit.threshold for each in self.fitted):
            notes.append(cascade.write(Path(path), *self.models, self.mode))
        return notes

    def blocks(self) -> Iterator[Block]:
        for each in self.fitted:
            yield from _scores(each)
            if self.promise:
                yield from _threshold(each, self.promise)


def learn(
    suite: Any,
    decider: _Model,
    *,
    output: str | PathLike[str] | None = None,
    teacher: _Model | None = None,
    questions: QuestionSource | None = None,
    tune: str | PathLike[str] | None = None,
    max_error: float | None = None,
    risk: float | None = None,
    sample: int = 50,
    store: str | PathLike[str] | None = None,
    concurrency: int | None = None,
    progress: Progress | None = None,
    **reading: Any,
) -> Fits:
    """Learns each of a suite's questions from the fit part's labels, and scores it on the test part.

        fits = sayso.learn(suite, decider, max_error=0.05)
        fits.save("fits.json")

    `decider` is a `Decider`, or a `Client` of a server that gives features. With `max_error`, each fit gets a threshold
    from which at most that share of the answers is wrong. `risk` is the chance that this fails, 0.1 by default.
    `sample` test rows are also asked unlearned, for comparison. `store` names a file that keeps the features, so that
    a later call reads only new states. `concurrency` limits the requests in flight.
    `progress(step, done, total)` is called as the work goes on.

    `decider` may also be a model's name. It is then loaded in int8 if that is as accurate. Give `output` the file that
    you will `save` to: its precision is then kept, and what it cannot take is refused before the work.

        fits = sayso.learn(frame, decider, teacher=large, questions=questions)

    With a `teacher`, which is given as `decider` is, no labels are needed, and `decider` learns the teacher's
    probabilities. The rows may then also be a frame, a file or a decision log's folder, which are read with `questions`
    and any other arguments of `build_suite`. `max_error` is then the share of the answers that may differ from the
    teacher's, 0.02 by default. The teacher's answers are kept beside `store`.

    With `tune`, which names a new folder, the encoder of `decider` is trained too. If that makes it better, it is
    saved there and the fits are for it. The first of the fits' `warnings` says which encoder they are for.
    """
    # A model is slow to load, so what can be refused without it is refused first.
    promise = _promise(teaching.DEFAULT_MAX_ERROR if teacher and max_error is None else max_error, risk)
    kept = Path(store) if store else None
    earlier, progress = fit_file.read_earlier(Path(output)) if output else None, progress or (lambda *_: None)
    model = given = _parsed(decider)
    own = given.settings if isinstance(given, Decider) else given
    tunable = tuning.check(own, Path(tune), Path(output) if output else None, kept) if tune else None
    if tune and earlier:
        raise SettingsError(
            f"{argument('tune')} makes another model, and {output} holds fits already. Name a new file."
        )
    if teacher:
        rows = teaching.Unlabelled.of(suite, questions, **reading)
        with _pinned(_parsed(teacher), concurrency, progress) as pinned:
            found = teaching.ask(rows, pinned, kept)
    else:
        teaching.refuse_reading(f"there is no {argument('teacher')}", questions=questions, **reading)
        found = Learnable.of(as_suite(suite))
    if tune and (name := next((each.blank.question for each in found.sets if each.blank.type == "set"), None)):
        raise SettingsError(f"{argument('tune')} cannot train on a set such as {name!r}, so learn without it.")
    tuning_note = precision_note = None
    if tune and tunable:
        model, tuning_note = tuning.tune(found, tunable, Path(tune), promise, kept, progress)
    if isinstance(given, ModelSettings) and isinstance(model, ModelSettings):
        progress("Choosing a precision", 0, 0)
        model, precision_note = precision.choose(model, found, earlier, promise, kept)
    with _pinned(model, concurrency, progress) as pinned:
        provenance = pinned.identity.provenance or {}
        if output and earlier and provenance:
            fit_file.check_room(Path(output), earlier, provenance, {str(each.blank.question) for each in found.sets})
        if provenance.get("tuned"):
            found = tuning.for_tuned(found, pinned.decider)
        sets, warnings = found.training_sets(pinned, kept, sample)
    warnings = [*filter(None, (tuning_note, precision_note)), *warnings]
    fits = _fit_all(sets, warnings, promise, pinned.identity, found.suite.mode, progress)
    return replace(fits, models=(cascade.entry(pinned), found.teaching.entry)) if found.teaching else fits


def _parsed(model: _Model) -> BaseDecider | ModelSettings:
    return ModelSettings.parse({"model": model}) if isinstance(model, str) else model


@contextmanager
def _pinned(model: BaseDecider | ModelSettings, concurrency: int | None, progress: Progress) -> Iterator[PinnedDecider]:
    if not isinstance(model, ModelSettings):
        yield PinnedDecider.of(model, concurrency, progress)
        return
    progress(f"Loading {model.model}", 0, 0)
    with Decider(**model.model_dump()) as decider:
        yield PinnedDecider.of(decider, concurrency, progress)


def calibrate(
    runs: _Answers | Sequence[_Answers],
    *,
    per: Literal["type", "question"] | None = None,
    max_error: float | None = None,
    risk: float | None = None,
    progress: Progress | None = None,
) -> Fits:
    """Fits temperatures to a model's answers on the fit part, and scores them on the test part.

        sayso.calibrate(sayso.evaluate(suite, decider), per="question").save("fits.json")

    `runs` is a `Report` or a run's folder, or a list of them. A fit is for every question of one type, or with
    `per="question"` for one question, and then has a bias for each option. `max_error` implies that.
    It, `risk` and `progress` are as in `learn`.
    """
    if per not in (None, "type", "question"):
        raise SettingsError(f"per is {per!r}, and should be 'type' or 'question'.")
    if (promise := _promise(max_error, risk)) and per == "type":
        raise SettingsError(
            f"{argument('max_error')} is a promise about one question, so it cannot go with {argument('per', 'type')}."
        )
    given = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    opened = [r.run if isinstance(r, Report) else r if isinstance(r, Run) else open_run(Path(r)) for r in given]
    if any((run.header.target.provenance or {}).get("tuned") for run in opened):
        raise DataError("A tuned encoder knows its own rows, and a run does not say which they are. Learn on it.")
    sets, warnings = from_runs.training_sets(
        opened, per_question=per == "question" or bool(promise), has_promise=bool(promise)
    )
    mode = functools.reduce(operator.and_, (run.mode for run in opened))
    return _fit_all(sets, warnings, promise, opened[0].header.target, mode, progress)


def _promise(max_error: float | None, risk: float | None) -> Promise | None:
    if max_error is None and risk is not None:
        raise SettingsError(f"{argument('risk')} needs {argument('max_error')}.")
    return None if max_error is None else Promise(max_error, DEFAULT_RISK if risk is None else risk)


def _fit_all(
    sets: Sequence[TrainingSet],
    warnings: list[str],
    promise: Promise | None,
    target: Identity,
    mode: int,
    progress: Progress | None,
) -> Fits:
    fitted, progress = list[Fitted](), progress or (lambda *_: None)
    progress("Fitting", 0, len(sets))
    for rows in sets:
        fitted.append(method.fit(rows, promise))
        progress("Fitting", len(fitted), len(sets))
    warnings = warnings + [f"For {_name(each)}, {doubt}." for each in fitted for doubt in _doubts(each)]
    return Fits(fitted, warnings, promise, target, mode)


def _name(each: Fitted) -> str:
    return each.fit.question or f"every {each.fit.type}"


def _doubts(each: Fitted) -> Iterator[str]:
    if each.options_without_rows:
        options = listed(each.options_without_rows)
        yield f"these options have no labelled rows, so they may hardly ever be chosen: {options}"
    if each.fit.temperature == MAX_TEMPERATURE and not each.fit.head:
        yield "the model's probabilities say little about the labels"
    if each.objection:
        yield each.objection


def _scores(each: Fitted) -> Iterator[Block]:
    fit, settings = each.fit, {**each.settings, "temperature": each.fit.temperature}
    chosen = [f"{name} {value:.4g}" for name, value in (settings | ({"bias": fit.bias} if fit.bias else {})).items()]
    chosen += ["a bias for each option"] if fit.option_biases else []
    yield f"{_name(each)}: {'learned from' if fit.head else 'fitted on'} {fit.rows:,} rows, with {', '.join(chosen)}."
    if fit.teacher:
        yield f"The rows are model-labelled by {fit.teacher}, so these scores measure agreement with it, and not truth."
    columns = {"test, before": each.sample_before, "after": each.test}
    if fit.head:
        columns = {"test": each.test, "a blind guess": each.guess}
        columns |= {"a sample of the test": each.sample, "that sample, before": each.sample_before}
    if each.test.rows:
        cells = table({heading: column for heading, column in columns.items() if column})
        yield [[_AS_AGREEMENT.get(name, name), *rest] for name, *rest in cells] if fit.teacher else cells
        if each.options and each.test.micro_f1 is not None:
            yield about_sets(each.test, each.options)
    elif each.roles.test_share:
        yield "Every test row was needed to choose the threshold, so none is left to score the fit."
    else:
        yield "The suite has no test rows, so the fit is not scored."


def _threshold(each: Fitted, promise: Promise) -> Iterator[str]:
    promised = promise.about(each.fit.teacher)
    if not each.fit.threshold:
        yield f"Answers will have no x_act, because the rows cannot promise {promised}. {each.why_no_threshold}."
        return
    familiar = ", for a state that is like the fit's rows" if each.fit.gate else ""
    whole = " for the whole set" if each.fit.type == "set" else ""
    yield f"x_act is true from a top probability of {rounded_up(each.fit.threshold.top)}{whole}{familiar}: {promised}."
    yield f"{len(each.roles.choosing):,} rows chose that threshold, and were neither fitted on nor scored."
    if each.fit.teacher:
        judged, which = (each.roles.scored, "test rows") if each.roles.scored else (each.roles.choosing, "rows")
        share = judged.score(each.fit).acts_on or 0
        yield f"The small model takes {share:.1%} of the {which}, and leaves the rest to the teacher."
