"""Makes training sets for a temperature from a model's answers."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy

from sayso.core import documents
from sayso.core.decision import Kind, is_made_up
from sayso.data.run import AnswerRecord, RowRecord, Run
from sayso.data.tables.cells import members
from sayso.errors import DataError
from sayso.fitting import scores, temperatures
from sayso.fitting.fit_file import MODEL_FIELDS
from sayso.fitting.rows import Example, Members, Rows, TrainingSet, check_rows, without_copies
from sayso.fitting.scores import Column
from sayso.runtime.calibration.file import Fit, joint_context, joint_question_hash


class RunAnswer(NamedTuple):
    record: AnswerRecord
    row: RowRecord
    run: Run


def training_sets(
    runs: Sequence[Run], *, per_question: bool, has_promise: bool = False
) -> tuple[list[TrainingSet], list[str]]:
    """Returns a set for each question or type, and warnings."""
    _check_runs(runs)
    groups: dict[tuple[str | None, ...], list[RunAnswer]] = {}
    learned = {_identity(answer) for run in runs for answer in scores.answers_of(run.outcomes) if _is_learned(answer)}
    for run, outcome in ((each, outcome) for each in runs for outcome in each.outcomes):
        for answer in (a for a in _as_served(outcome, run) if a.label is not None and _identity(a) not in learned):
            key = (answer.type, answer.question, answer.question_sha256) if per_question else (answer.type, None, None)
            groups.setdefault(key, []).append(RunAnswer(answer, outcome, run))
    if not groups and learned:
        raise DataError("Learned fits gave these answers, and hide the model's own. Run sayso learn to fit them again.")
    if not groups:
        raise DataError("A calibration needs labels, and this suite has none.")
    sets, warnings = [], []
    for (kind, name, digest), answers in groups.items():
        examples = once(answers, by_answers=has_promise)
        fit = [each for each in examples if each.part == "fit"]
        if not (usable := [each.label for each in fit if answers[each.position].record.probabilities]) and fit:
            reason = answers[fit[0].position].row.error
            raise DataError(f"Every fit row for {name or kind} failed. The first did so: {reason}")
        warnings += check_rows(str(name or kind), usable, len(answers) - len(examples))
        sets.append(_training_set(name, digest, answers, examples))
    for name in sorted({name for name, _ in learned}):
        warnings.append(f"{name} is left out, because a learned fit answered it. Learn it again instead.")
    for run in (run for run in runs if has_promise and not run.outcomes[0].state_sha256):
        warnings.append(
            f"{_name(run)} is from an earlier release, so rows with the same answers count as copies of one state. "
            "The same sayso eval adds the hashes that tell them apart."
        )
    return sets, warnings


def once(answers: Sequence[RunAnswer], *, by_answers: bool) -> list[Example]:
    """Returns an example for each state and question. Its position is that of its answer."""
    examples = [
        Example(at, row.part, row.index, _state(row, run, by_answers=by_answers), a.label, a.question_sha256)
        for at, (a, row, run) in enumerate(answers)
        if a.label is not None
    ]
    return without_copies(examples)


def _training_set(name: str | None, digest: str | None, answers: list[RunAnswer], kept: list[Example]) -> TrainingSet:
    options = [list(answer.record.probabilities or ()) for answer in answers]
    first, _, run = next(answer for answer in answers if answer.record.probabilities)

    def label_of(each: Example) -> Members:
        """A label is placed among its own question's options. A row that failed has none."""
        return tuple(map(own.index, members(each.label))) if (own := options[each.position]) else (0,)

    fit, test = Rows.parts(kept, label_of, max(map(len, options)) if first.type == "set" else 0)
    suites = sorted({answer.run.header.suite_sha256 for answer in answers})
    blank = Fit(
        type=first.type,
        question=name,
        question_sha256=digest,
        asked=(run.header.questions or {}).get(digest or ""),
        suite_sha256=suites[0] if len(suites) == 1 else documents.digest(suites),
        temperature=1,
        rows=0,
    )
    # A run that does not say may have one.
    has_own_split = run.header.has_own_split is not False
    has_states = all(answer.row.state_sha256 for answer in answers)
    rows = TrainingSet(blank, next(filter(None, options)), temperatures.fit, fit, test, has_own_split, None, has_states)
    rows = rows.reading(_logprobs(answers), [at for at, own in enumerate(options) if not own])
    return replace(rows, before=rows.test)


def _state(row: RowRecord, run: Run, *, by_answers: bool) -> str:
    """Returns the hash of a row's state. In a run of version 1 or 2, which has none, another hash stands in for it.

    Then only `by_answers` can copies be found, and that also joins states that the model does not tell apart.
    """
    if row.state_sha256:
        return row.state_sha256
    if by_answers and not row.error:
        # The last digits depend on the batch that a row was in.
        return documents.digest([f"{p:.3e}" for answer in row.answers for p in (answer.probabilities or {}).values()])
    return documents.digest([run.header.suite_sha256, row.index])


def _name(run: Run) -> str:
    return str(run.folder or f"the report on {run.header.target.model}")


def _is_learned(answer: AnswerRecord) -> bool:
    return str(answer.fit).startswith("learned:")


def _identity(answer: AnswerRecord) -> tuple[str, str | None]:
    """A name that a dialect made up says nothing of which question was asked."""
    return answer.question, answer.question_sha256 if is_made_up(answer.question, answer.type) else None


def _as_served(outcome: RowRecord, run: Run) -> list[AnswerRecord]:
    """Returns the answers, each with the hash by which a server finds its question's fit."""
    if not (run.header.target.provenance or {}).get("answers_jointly"):
        return outcome.answers
    shown = [answer for answer in outcome.answers if not _is_learned(answer)]
    context = joint_context((answer.question, answer.question_sha256) for answer in shown)
    return [
        a.model_copy(update={"question_sha256": joint_question_hash(a.question, a.question_sha256, context)})
        for a in shown
    ]


def _logprobs(answers: Sequence[RunAnswer]) -> Column:
    logprobs = numpy.full((len(answers), max(len(each.record.probabilities or ()) for each in answers)), -numpy.inf)
    for at, (answer, _, run) in enumerate(answers):
        if answer.probabilities:
            logprobs[at, : len(answer.probabilities)] = _own_logprobs(answer, run)
    return logprobs


def logprobs_of(kind: Kind, probabilities: Sequence[float]) -> Column:
    """Returns what a temperature divides. For a set, that is each option's log-odds."""
    # A no is computed as 1 minus its yes, so it cannot resolve anything smaller than this.
    p, least_no = numpy.array(probabilities), scores.EPSILON / 2
    logprobs: Column = numpy.log(p.clip(min=least_no if kind == "noul" else sys.float_info.min))
    return logprobs - numpy.log((1 - p).clip(min=least_no)) if kind == "set" else logprobs


def _own_logprobs(answer: AnswerRecord, run: Run) -> Column:
    """Returns what the model would have answered without the fit that was served."""
    logprobs = logprobs_of(answer.type, list((answer.probabilities or {}).values()))
    if not answer.fit:
        return logprobs
    fits = (fit for fit in run.header.target.fits if fit["name"] == answer.fit)
    if not (served := next((fit for fit in fits if fit["question_sha256"] in (None, answer.question_sha256)), None)):
        raise DataError(
            f"In {_name(run)}, the server asked {answer.question!r} in its fit's order, and the suite has another. Run "
            "sayso eval without that fit, or with the fitted order."
        )
    logprobs -= [0, served["bias"]] if served["bias"] else served["option_biases"] or 0
    return logprobs * float(served["temperature"])


def _check_runs(runs: Sequence[Run]) -> None:
    if not runs:
        raise DataError("A calibration needs at least one run.")
    shared = runs[0].header.target.provenance or {}
    for run in runs:
        if not (provenance := (target := run.header.target).provenance):
            what = "is not a run of Sayso, or is of a split or a cascade"
            raise DataError(f"{_name(run)} {what}, so nothing ties a calibration to its model.")
        if target.has_fits and not target.fits:
            raise DataError(
                f"{run.folder} was run with a calibration file, by a release that did not record its fits. Run sayso "
                "eval again into another folder, and fit that."
            )
        # A run of the first release has no hash of the weights.
        if any(
            provenance.get(name, shared.get(name)) != shared.get(name, provenance.get(name)) for name in MODEL_FIELDS
        ):
            raise DataError(f"{_name(runs[0])} and {_name(run)} are runs of different models or prompts.")
    asked = [{answer.question_sha256 for answer in scores.answers_of(run.outcomes)} for run in runs]
    if len(set().union(*asked)) < sum(map(len, asked)):
        raise DataError("Two of the runs ask one question, so their rows may overlap. Put its rows in one suite.")
