"""Fits what a server applies after the merge: p' = softmax(log p / temperature + bias)."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from scipy.optimize import minimize
from scipy.special import log_softmax

from sayso.calibration.file import Calibration, Fit
from sayso.calibration.scale import Scale
from sayso.errors import DataError
from sayso.tools.evaluation import scores
from sayso.tools.evaluation.run import Answer, Run
from sayso.tools.evaluation.scores import Column, Scores

FEWEST_ROWS = 20
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 100.0
_BIASES = (-1000.0, 1000.0)
# The standard deviation of a normal prior, so that an option with few rows or none is not ruled out.
_OPTION_BIAS_SPREAD = 2.0
_MODEL_FIELDS = ("model_id", "prompt_sha256", "rotations")


@dataclass(frozen=True, slots=True)
class Fitted:
    fit: Fit
    # Both are measured on the test part.
    before: Scores
    after: Scores


def calibrate(runs: Sequence[Run], *, per_question: bool, precision: float) -> tuple[Calibration, list[Fitted]]:
    provenance = _shared_provenance(runs)
    groups: dict[tuple[str | None, ...], dict[str, list[Answer]]] = {}
    for outcome in (outcome for run in runs for outcome in run.outcomes):
        for answer in (answer for answer in outcome.answers if answer.label is not None):
            key = (answer.type, answer.question, answer.question_sha256) if per_question else (answer.type, None, None)
            groups.setdefault(key, {"fit": [], "test": []})[outcome.part].append(answer)
    if not groups:
        raise DataError("A calibration needs labels, and this suite has none.")
    fitted = []
    for (kind, name, digest), parts in groups.items():
        rows = [answer for answer in parts["fit"] if answer.probabilities]
        if len(rows) < FEWEST_ROWS:
            raise DataError(f"The fit part has {len(rows)} answered rows for {name or kind}, and needs {FEWEST_ROWS}.")
        if len({answer.label for answer in rows}) == 1:
            raise DataError(f"Every fit row for {name or kind} has the same label. Add rows with others.")
        temperature, biases = fit(rows, per_option=per_question)
        bias, biases = (biases[0], []) if kind == "noul" else (0, biases)
        found = Fit(
            type=rows[0].type,
            question=name,
            question_sha256=digest,
            temperature=temperature,
            bias=bias,
            option_biases=biases,
            rows=len(rows),
        )
        after = [rescaled(answer, found) for answer in parts["test"]]
        fitted.append(Fitted(found, scores.score(parts["test"], precision), scores.score(after, precision)))
    fields = {name: provenance.get(name) for name in _MODEL_FIELDS}
    fields |= {"model": runs[0].header.target.model, "fits": [each.fit for each in fitted]}
    return Calibration.of(fields, runs[0].folder), fitted


def _shared_provenance(runs: Sequence[Run]) -> dict[str, object]:
    shared = runs[0].header.target.provenance or {}
    for run in runs:
        target = run.header.target
        if not target.provenance:
            raise DataError(f"{run.folder} is not a run of Sayso, so nothing ties a calibration to its model.")
        if target.provenance.get("calibration_sha256"):
            raise DataError(f"{run.folder} was run with a calibration file. Run sayso eval without one, and fit that.")
        if any(target.provenance.get(name) != shared.get(name) for name in _MODEL_FIELDS):
            raise DataError(f"{runs[0].folder} and {run.folder} are runs of different models or prompts.")
    asked = [{answer.question_sha256 for answer in scores.answers_of(run.outcomes)} for run in runs]
    if len(set().union(*asked)) < sum(map(len, asked)):
        raise DataError("Two of the runs ask one question, so their rows may overlap. Put its rows in one suite.")
    return shared


def _logs(answer: Answer) -> list[float]:
    # A noul's no is computed as 1 minus its yes, so it cannot resolve anything smaller than this.
    least = scores.EPSILON / 2 if answer.type == "noul" else sys.float_info.min
    return [math.log(max(p, least)) for p in (answer.probabilities or {}).values()]


def rescaled(answer: Answer, found: Fit) -> Answer:
    if not answer.probabilities:
        return answer
    p = Scale(1.0).then(found.temperature, found.biases).apply([_logs(answer)])
    return answer.model_copy(update={"probabilities": dict(zip(answer.probabilities, p, strict=True))})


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
