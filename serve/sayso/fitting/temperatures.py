"""The estimator that calibrates: p' = softmax(log p / temperature + bias)."""

import numpy
from scipy.optimize import minimize
from scipy.special import log_softmax

from sayso.fitting.rows import MAX_TEMPERATURE, MIN_TEMPERATURE, Rows, smoothing
from sayso.fitting.scores import Column
from sayso.runtime.calibration.file import Fit

_BIASES = (-1000.0, 1000.0)
# The standard deviation of a normal prior, so that an option with few rows or none is not ruled out.
_OPTION_BIAS_SPREAD = 2.0


def fit(blank: Fit, rows: Rows) -> tuple[Fit, dict[str, float]]:
    """Returns the temperature and biases of least log loss. The loss is convex in the biases and 1 / temperature."""
    logprobs, labels, is_noul = rows.inputs[rows.positions], rows.labels, blank.type == "noul"
    present, width, slack = numpy.isfinite(logprobs), logprobs.shape[1], smoothing(len(labels))
    logs, wanted = numpy.where(present, logprobs, 0), slack * present / present.sum(axis=1, keepdims=True)
    wanted[numpy.arange(len(labels)), labels] += 1 - slack
    # This has a row for each bias, which marks its option. A noul's yes has one, as has each option of one question.
    marks = numpy.eye(width)[1 if is_noul else 0 if blank.question_sha256 else width :]
    prior = 0 if is_noul else 1 / _OPTION_BIAS_SPREAD**2

    def loss(parameters: Column) -> tuple[float, Column]:
        inverse, biases = parameters[0], parameters[1:]
        scaled = log_softmax(numpy.where(present, logs * inverse + biases @ marks, -numpy.inf), axis=1)
        excess = numpy.exp(scaled) - wanted
        gradient = numpy.array([(excess * logs).sum(), *(marks @ excess.sum(axis=0) + prior * biases)])
        total = prior * (biases @ biases) / 2 - (wanted[present] * scaled[present]).sum()
        return float(total / len(logs)), gradient / len(logs)

    start = [1.0] + [0.0] * len(marks)
    bounds = [(1 / MAX_TEMPERATURE, 1 / MIN_TEMPERATURE)] + [_BIASES] * len(marks)
    inverse, *biases = minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12).x
    temperature, *biases = (float(f"{each:.6g}") for each in (1 / inverse, *biases))
    found = {"bias": biases[0]} if is_noul else {"option_biases": biases}
    return blank.model_copy(update={"temperature": temperature, **found}), {}
