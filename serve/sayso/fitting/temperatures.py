"""The estimator that calibrates: p' = softmax(log p / temperature + bias)."""

from typing import Literal

import numpy
from scipy.optimize import minimize
from scipy.special import log_softmax

from sayso.fitting.estimate import MAX_TEMPERATURE, MIN_TEMPERATURE, Estimate, Inputs, smoothing
from sayso.fitting.scores import Column, Indices

# Which options have a bias: none, a noul's yes, or each.
Biased = Literal["none", "yes", "each"]
_BIASES = (-1000.0, 1000.0)
# The standard deviation of a normal prior, so that an option with few rows or none is not ruled out.
_OPTION_BIAS_SPREAD = 2.0


def fit(inputs: Inputs, positions: Indices, labels: Indices, *, biased: Biased) -> Estimate:
    """Returns the temperature and biases of least log loss. The loss is convex in the biases and 1 / temperature."""
    logprobs = inputs[positions]
    present, width, slack = numpy.isfinite(logprobs), logprobs.shape[1], smoothing(len(labels))
    logs, wanted = numpy.where(present, logprobs, 0), slack * present / present.sum(axis=1, keepdims=True)
    wanted[numpy.arange(len(labels)), labels] += 1 - slack
    # This has a row for each bias, which marks its option.
    marks = numpy.eye(width)[{"each": 0, "yes": 1, "none": width}[biased] :]
    prior = 1 / _OPTION_BIAS_SPREAD**2 if biased == "each" else 0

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
    return Estimate(float(f"{1 / inverse:.6g}"), [float(f"{bias:.6g}") for bias in biases @ marks] if biases else ())
