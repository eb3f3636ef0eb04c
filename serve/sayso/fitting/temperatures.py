"""The estimator that calibrates: p' = softmax(log p / temperature + bias), or for a set sigmoid of the log-odds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from sayso.fitting.rows import MAX_TEMPERATURE, MIN_TEMPERATURE, Rows, smoothing
from sayso.fitting.scores import Column, Mask
from sayso.runtime.calibration.file import Fit

_BIASES = (-1000.0, 1000.0)
# The precision of a normal prior with a standard deviation of 2, so that an option with few rows is not ruled out.
_OPTION_PRIOR = 1 / 2.0**2


class Solution(NamedTuple):
    # The mean over the rows.
    loss: float
    temperature: float
    biases: list[float]


def fit(blank: Fit, rows: Rows) -> tuple[Fit, dict[str, float]]:
    """Returns the temperature and biases of least log loss."""
    logprobs, is_noul = numpy.asarray(rows.inputs[rows.positions], float), blank.type == "noul"
    # This has a row for each bias, which marks its option. A noul's yes has one, as has each option of one question.
    marks = numpy.eye(width := logprobs.shape[1])[1 if is_noul else 0 if blank.question_sha256 else width :]
    if rows.sets is None:
        _, temperature, biases = _of_choices(logprobs, rows, marks, 0 if is_noul else _OPTION_PRIOR)
    else:
        _, temperature, biases = of_sets(logprobs, rows.sets, marks, _OPTION_PRIOR)
    found = {"bias": biases[0]} if is_noul else {"option_biases": biases}
    return blank.model_copy(update={"temperature": temperature, **found}), {}


def _of_choices(logprobs: Column, rows: Rows, marks: Column, prior: float) -> Solution:
    present, slack = numpy.isfinite(logprobs), smoothing(len(rows))
    wanted = slack * present / present.sum(axis=1, keepdims=True)
    wanted[numpy.arange(len(rows)), rows.labels] += 1 - slack

    def measure(logits: Column) -> tuple[float, Column]:
        scaled = log_softmax(logits, axis=1)
        return -(wanted[present] * scaled[present]).sum(), numpy.exp(scaled) - wanted

    return _solve(logprobs, measure, marks, prior)


def of_sets(odds: Column, sets: Mask, marks: Column, prior: float = 0) -> Solution:
    """`odds` are each option's log-odds, and `marks` has a row for each bias, which marks its options."""
    present = numpy.isfinite(odds)
    # A row's options share its slack, as those of a choice do.
    slack = smoothing(len(sets)) / present.sum(axis=1, keepdims=True)
    wanted = numpy.where(sets, 1 - slack, slack) * present

    def measure(logits: Column) -> tuple[float, Column]:
        return numpy.logaddexp(0, logits).sum() - (wanted[present] * logits[present]).sum(), expit(logits) - wanted

    return _solve(odds, measure, marks, prior)


def _solve(inputs: Column, measure: Callable[[Column], tuple[float, Column]], marks: Column, prior: float) -> Solution:
    """`measure` gives the log loss of logits, and its gradient. It is convex in the biases and 1 / temperature."""
    logs = numpy.where(present := numpy.isfinite(inputs), inputs, 0)

    def loss(parameters: Column) -> tuple[float, Column]:
        inverse, biases = parameters[0], parameters[1:]
        total, excess = measure(numpy.where(present, logs * inverse + biases @ marks, -numpy.inf))
        gradient = numpy.array([(excess * logs).sum(), *(marks @ excess.sum(axis=0) + prior * biases)])
        return float((prior * (biases @ biases) / 2 + total) / len(logs)), gradient / len(logs)

    start = [1.0] + [0.0] * len(marks)
    bounds = [(1 / MAX_TEMPERATURE, 1 / MIN_TEMPERATURE)] + [_BIASES] * len(marks)
    found = minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12)
    temperature, *biases = (float(f"{each:.6g}") for each in (1 / found.x[0], *found.x[1:]))
    return Solution(float(found.fun), temperature, biases)
