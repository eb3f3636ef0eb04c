"""Makes training sets for a temperature from a model's answers."""

import sys
from collections.abc import Sequence
from functools import partial

import numpy

from sayso.core.decision import is_made_up
from sayso.data.run import AnswerRecord, RowRecord, Run
from sayso.errors import DataError
from sayso.fitting import scores, temperatures
from sayso.fitting.estimate import Estimate
from sayso.fitting.fit_file import MODEL_FIELDS
from sayso.fitting.method import Rows, TrainingSet, check_rows
from sayso.fitting.scores import Column
from sayso.runtime.calibration.file import joint_context, joint_question_hash


def training_sets(runs: Sequence[Run], *, per_question: bool) -> tuple[list[TrainingSet], list[str]]:
    """Returns a set for each question or type, and warnings."""
    _check_runs(runs)
    groups: dict[tuple[str | None, ...], dict[str, list[tuple[AnswerRecord, Run]]]] = {}
    learned = {_identity(answer) for run in runs for answer in scores.answers_of(run.outcomes) if _is_learned(answer)}
    for run, outcome in ((each, outcome) for each in runs for outcome in each.outcomes):
        for answer in (a for a in _as_served(outcome, run) if a.label is not None and _identity(a) not in learned):
            key = (answer.type, answer.question, answer.question_sha256) if per_question else (answer.type, None, None)
            groups.setdefault(key, {"fit": [], "test": []})[outcome.part].append((answer, run))
    if not groups and learned:
        raise DataError("Learned fits gave these answers, and hide the model's own. Run sayso learn to fit them again.")
    if not groups:
        raise DataError("A calibration needs labels, and this suite has none.")
    texts = {digest: asked for run in runs for digest, asked in (run.header.questions or {}).items()}
    sets = []
    for (kind, name, digest), parts in groups.items():
        usable = [answer for answer, _ in parts["fit"] if answer.probabilities]
        check_rows(str(name or kind), [answer.label for answer in usable])
        width = max(len(answer.probabilities or ()) for part in parts.values() for answer, _ in part)
        fit, test = (_rows(part, width) for part in parts.values())
        estimator = partial(temperatures.fit, biased="yes" if kind == "noul" else "each" if digest else "none")
        question = usable[0].type, name, digest, texts.get(digest or ""), list(usable[0].probabilities or ())
        sets.append(TrainingSet(*question, estimator, fit, test, test, test.score(Estimate())))
    names = sorted({name for name, _ in learned})
    return sets, [f"{name} is left out, because a learned fit answered it. Learn it again instead." for name in names]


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


def _rows(answers: Sequence[tuple[AnswerRecord, Run]], width: int) -> Rows:
    answered = [(answer, run) for answer, run in answers if answer.probabilities]
    logprobs, labels = numpy.full((len(answered), width), -numpy.inf), numpy.zeros(len(answered), numpy.intp)
    for at, (answer, run) in enumerate(answered):
        options = list(answer.probabilities or ())
        logprobs[at, : len(options)], labels[at] = _own_logprobs(answer, run), options.index(answer.label or "")
    return Rows(logprobs, numpy.arange(len(answered)), labels, len(answers) - len(answered))


def _own_logprobs(answer: AnswerRecord, run: Run) -> Column:
    """Returns what the model would have answered without the fit that was served."""
    # A noul's no is computed as 1 minus its yes, so it cannot resolve anything smaller than this.
    least = scores.EPSILON / 2 if answer.type == "noul" else sys.float_info.min
    logprobs: Column = numpy.log(numpy.maximum(list((answer.probabilities or {}).values()), least))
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
