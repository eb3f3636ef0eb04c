"""Fits what a server applies after the merge: p' = softmax(log p / temperature + bias)."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from scipy.optimize import minimize
from scipy.special import log_softmax

from sayso.core.decision import is_made_up
from sayso.data.run import FEWEST_ROWS, Answer, Outcome, Run
from sayso.errors import DataError
from sayso.fitting import scores
from sayso.fitting.fit_file import MODEL_FIELDS
from sayso.fitting.scores import Column, Graded, Scores
from sayso.fitting.thresholds import Choice, Promise
from sayso.runtime.calibration.file import Fit, joint_context, joint_question_hash
from sayso.runtime.calibration.scale import Scale

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 100.0
FOLDS = 5
_BIASES = (-1000.0, 1000.0)
# The standard deviation of a normal prior, so that an option with few rows or none is not ruled out.
_OPTION_BIAS_SPREAD = 2.0


@dataclass(frozen=True, slots=True)
class Fitted:
    fit: Fit
    # Both are measured on the test part.
    before: Scores
    after: Scores
    choice: Choice | None

    @property
    def is_recommended(self) -> bool:
        return not self.after.is_worse_than(self.before)


def calibrate(
    runs: Sequence[Run], per_question: bool, precision: float, promise: Promise | None = None
) -> tuple[list[Fitted], list[str]]:
    """Returns the fits, and the names of the questions that were left out because a learned fit answered them."""
    _check_runs(runs)
    groups: dict[tuple[str | None, ...], dict[str, list[Answer]]] = {}
    answers = (answer for run in runs for answer in scores.answers_of(run.outcomes))
    learned = {_identity(answer) for answer in answers if str(answer.fit).startswith("learned:")}
    for run, outcome in ((each, outcome) for each in runs for outcome in each.outcomes):
        for answer in (a for a in _as_served(outcome, run) if a.label is not None and _identity(a) not in learned):
            key = (answer.type, answer.question, answer.question_sha256) if per_question else (answer.type, None, None)
            groups.setdefault(key, {"fit": [], "test": []})[outcome.part].append(_unfitted(answer, run))
    if not groups and learned:
        raise DataError("Learned fits gave these answers, and hide the model's own. Run sayso learn to fit them again.")
    if not groups:
        raise DataError("A calibration needs labels, and this suite has none.")
    texts = {digest: asked for run in runs for digest, asked in (run.header.questions or {}).items()}
    fitted = []
    for (kind, name, digest), parts in groups.items():
        rows = [answer for answer in parts["fit"] if answer.probabilities]
        check_rows(name or kind, [answer.label for answer in rows])
        found, choice = _fit_of(rows, name, digest).model_copy(update={"asked": texts.get(digest or "")}), None
        if promise:
            tested = Graded.of(rescaled(answer, found) for answer in parts["test"])
            choice = promise.confirm(_choose_threshold(rows, name, digest, promise), tested.top, tested.right)
            found = found.model_copy(update={"threshold": choice.threshold})
        after = [rescaled(answer, found) for answer in parts["test"]]
        if digest:
            found = found.model_copy(update={"mix": _mix([*(rescaled(row, found) for row in rows), *after])})
        fitted.append(Fitted(found, scores.score(parts["test"], precision), scores.score(after, precision), choice))
    return fitted, sorted({name for name, _ in learned})


def _identity(answer: Answer) -> tuple[str, str | None]:
    """A name that a dialect made up says nothing of which question was asked."""
    return answer.question, answer.question_sha256 if is_made_up(answer.question, answer.type) else None


def _mix(answers: Sequence[Answer]) -> dict[str, int]:
    return dict(Counter(max(p, key=p.__getitem__) for answer in answers if (p := answer.probabilities)))


def _as_served(outcome: Outcome, run: Run) -> list[Answer]:
    """Returns the answers, each with the hash by which a server finds its question's fit."""
    if not (run.header.target.provenance or {}).get("answers_jointly"):
        return outcome.answers
    shown = [answer for answer in outcome.answers if not str(answer.fit).startswith("learned:")]
    context = joint_context((answer.question, answer.question_sha256) for answer in shown)
    return [
        a.model_copy(update={"question_sha256": joint_question_hash(a.question, a.question_sha256, context)})
        for a in shown
    ]


def check_rows(name: str | None, labels: Sequence[object]) -> None:
    if len(labels) < FEWEST_ROWS:
        raise DataError(f"The fit part has {len(labels)} usable rows for {name}, and needs {FEWEST_ROWS}.")
    if len(set(labels)) == 1:
        raise DataError(f"Every fit row for {name} has the same label. Add rows with others.")


def _fit_of(rows: Sequence[Answer], name: str | None, digest: str | None) -> Fit:
    temperature, biases = fit(rows, per_option=digest is not None)
    bias, biases = (biases[0], []) if rows[0].type == "noul" else (0, biases)
    return Fit(
        type=rows[0].type,
        question=name,
        question_sha256=digest,
        temperature=temperature,
        bias=bias,
        option_biases=biases,
        rows=len(rows),
    )


def _choose_threshold(rows: Sequence[Answer], name: str | None, digest: str | None, promise: Promise) -> Choice:
    """Each row is scored by a fit that was made without it."""
    held_out: list[Answer] = []
    for fold in range(FOLDS):
        found = _fit_of([row for at, row in enumerate(rows) if at % FOLDS != fold], name, digest)
        held_out += (rescaled(row, found) for row in rows[fold::FOLDS])
    graded = Graded.of(held_out)
    return promise.choose(graded.top, graded.right)


def _check_runs(runs: Sequence[Run]) -> None:
    shared = runs[0].header.target.provenance or {}
    for run in runs:
        if not (provenance := (target := run.header.target).provenance):
            raise DataError(f"{run.folder} is not a run of Sayso, so nothing ties a calibration to its model.")
        if target.has_fits and not target.fits:
            raise DataError(
                f"{run.folder} was run with a calibration file, by a release that did not record its fits. Run sayso "
                "eval again into another folder, and fit that."
            )
        # A run of the first release has no hash of the weights.
        if any(
            provenance.get(name, shared.get(name)) != shared.get(name, provenance.get(name)) for name in MODEL_FIELDS
        ):
            raise DataError(f"{runs[0].folder} and {run.folder} are runs of different models or prompts.")
    asked = [{answer.question_sha256 for answer in scores.answers_of(run.outcomes)} for run in runs]
    if len(set().union(*asked)) < sum(map(len, asked)):
        raise DataError("Two of the runs ask one question, so their rows may overlap. Put its rows in one suite.")


def _unfitted(answer: Answer, run: Run) -> Answer:
    """Returns the answer that the model would have given without the fit that was served."""
    if not answer.fit:
        return answer
    fits = (fit for fit in run.header.target.fits if fit["name"] == answer.fit)
    if not (served := next((fit for fit in fits if fit["question_sha256"] in (None, answer.question_sha256)), None)):
        raise DataError(
            f"{run.folder}: the server asked {answer.question!r} in its fit's order, and the suite has another. Run "
            "sayso eval without that fit, or with the fitted order."
        )
    biases = [0, served["bias"]] if served["bias"] else served["option_biases"]
    inverse = Scale(1 / served["temperature"], tuple(-bias for bias in biases))
    return _scaled(answer, inverse).model_copy(update={"fit": None, "act": None})


def _logs(answer: Answer) -> list[float]:
    # A noul's no is computed as 1 minus its yes, so it cannot resolve anything smaller than this.
    least = scores.EPSILON / 2 if answer.type == "noul" else sys.float_info.min
    return [math.log(max(p, least)) for p in (answer.probabilities or {}).values()]


def _scaled(answer: Answer, scale: Scale) -> Answer:
    p = scale.apply([_logs(answer)])
    return answer.model_copy(update={"probabilities": dict(zip(answer.probabilities or (), p, strict=True))})


def rescaled(answer: Answer, found: Fit) -> Answer:
    if not answer.probabilities:
        return answer
    answer = _scaled(answer, Scale(1.0).then(found.temperature, found.biases))
    top = max((answer.probabilities or {}).values())
    return answer.model_copy(update={"act": top >= found.threshold.top}) if found.threshold else answer


def fit(answers: Sequence[Answer], *, per_option: bool = False) -> tuple[float, list[float]]:
    """Returns the temperature and biases of least log loss. The loss is convex in the biases and 1 / temperature.

    A noul has one bias, for yes. With `per_option`, the answers are to one question, and each option has its own.
    """
    widths = numpy.array([len(answer.probabilities or ()) for answer in answers])
    present = numpy.arange(widths.max()) < widths[:, None]
    logs, wanted = numpy.zeros(present.shape), numpy.zeros(present.shape)
    logs[present] = numpy.concatenate([_logs(answer) for answer in answers])
    wanted[present] = [option == answer.label for answer in answers for option in answer.probabilities or ()]
    # Platt's smoothing: without it, rows that are all right would drive the temperature to 0.
    slack = 1 / (len(answers) + 2)
    wanted = (1 - slack) * wanted + slack * present / widths[:, None]
    is_noul = answers[0].type == "noul"
    unbiased_options = 0 if per_option else widths.max()
    biased = numpy.eye(widths.max())[1 if is_noul else unbiased_options :]
    prior = 0 if is_noul else 1 / _OPTION_BIAS_SPREAD**2

    def loss(parameters: Column) -> tuple[float, Column]:
        inverse, biases = parameters[0], parameters[1:]
        scaled = log_softmax(numpy.where(present, logs * inverse + biases @ biased, -numpy.inf), axis=1)
        excess = numpy.exp(scaled) - wanted
        gradient = numpy.array([(excess * logs).sum(), *(biased @ excess.sum(axis=0) + prior * biases)])
        total = prior * (biases @ biases) / 2 - (wanted[present] * scaled[present]).sum()
        return float(total / len(logs)), gradient / len(logs)

    start = [1.0] + [0.0] * len(biased)
    bounds = [(1 / MAX_TEMPERATURE, 1 / MIN_TEMPERATURE)] + [_BIASES] * len(biased)
    inverse, *biases = minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12).x
    return float(f"{1 / inverse:.6g}"), [float(f"{bias:.6g}") for bias in biases]
