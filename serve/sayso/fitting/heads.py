"""The estimator that learns a head: logistic regression on standardised features, with a cross-validated penalty."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy
from scipy.optimize import minimize, minimize_scalar
from scipy.special import logsumexp
from threadpoolctl import threadpool_limits

from sayso.fitting.estimate import MAX_TEMPERATURE, MIN_TEMPERATURE, Estimate, HeldOut, Inputs, smoothing
from sayso.fitting.scores import Column, Indices
from sayso.runtime.calibration.file import Head, Matrix
from sayso.runtime.engines import hardware

# No further fold is held out once there are so many held-out rows, which are enough to choose from.
_ENOUGH_HELD_OUT = 10_000
# These are tried in order until the held-out loss rises. Each is 1 / C in scikit-learn's terms.
_PENALTIES = [10 ** (exponent / 2) for exponent in range(6, -5, -1)]
# A model's logprobs vary mostly along a few axes, which say little about the state. Whitening evens the axes out, as
# if each were divided by this power of its spread. It needs this many rows for each feature, to measure the spreads.
_WHITENINGS = (0.5, 1.0)
_ROWS_TO_WHITEN = 4
_LEAST_VARIANCE = 1e-4
# A weak prior, so that an option without rows is unlikely and not impossible.
_INTERCEPT_PENALTY = 0.1
# A feature that hardly varies is not blown up: its spread counts as this share of the mean spread, and as 0.001.
_LEAST_SPREAD = 0.01
# Rows are read in blocks of about this many logits, which fit a processor's cache.
_BLOCK_LOGITS = 2**18
# Smaller probabilities change nothing, and processors are slow to multiply numbers that are nearly 0.
_LEAST_LOGIT = -30.0


@dataclass(frozen=True, slots=True)
class _Block:
    # Each row has its features on their principal axes, and then a 1 for the intercept.
    inputs: Matrix
    labels: Indices


@dataclass(frozen=True, slots=True)
class _Trial:
    """How one penalty did on the held-out folds."""

    penalty: float
    whitening: float
    # These were fitted without each fold in turn.
    weights: list[Matrix]
    loss: float
    temperature: float
    top: Column
    right: Column


def fit(features: Inputs, labels: Indices, folds: Sequence[Indices], *, options: int) -> tuple[Estimate, HeldOut]:
    # NumPy and SciPy each have a pool of threads, which would fight over the cores. So the rows are shared out here.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(len(hardware.cores())) as threads:
        return _fit(features, labels, folds, options, threads)


def _fit(
    features: Inputs, labels: Indices, split: Sequence[Indices], options: int, threads: Executor
) -> tuple[Estimate, HeldOut]:
    centre, transform, variances = _principal_axes(features)
    size = max(256, min(4096, _BLOCK_LOGITS // options))
    folds = [
        [
            _Block(numpy.pad((features[rows] - centre) @ transform, [(0, 0), (0, 1)], constant_values=1), labels[rows])
            for rows in _pieces(fold, size)
        ]
        for fold in split
    ]
    held_out = folds[: math.ceil(_ENOUGH_HELD_OUT * len(folds) / len(labels))]
    scored = list(itertools.chain(*held_out))

    def attempt(penalty: float, whitening: float, starts: list[Matrix]) -> _Trial:
        others = ([block for other in folds if other is not fold for block in other] for fold in held_out)
        penalties = _penalties(variances, penalty, whitening)
        found = [_solve(rows, variances, penalties, start, threads) for rows, start in zip(others, starts, strict=True)]
        logits = [block.inputs @ own for fold, own in zip(held_out, found, strict=True) for block in fold]
        temperature, loss = _best_temperature(logits, scored)
        top = numpy.concatenate([numpy.exp(z.max(1) / temperature - logsumexp(z / temperature, 1)) for z in logits])
        right = numpy.concatenate([z.argmax(1) == block.labels for z, block in zip(logits, scored, strict=True)])
        return _Trial(penalty, whitening, found, loss, temperature, top.astype(float).clip(max=1), right.astype(float))

    def search(whitening: float, most: float, starts: list[Matrix]) -> _Trial:
        """Lowers the penalty from `most` until the held-out loss rises."""
        first, *lower = (penalty for penalty in _PENALTIES if penalty <= most)
        best = attempt(first, whitening, starts)
        for penalty in lower:
            if (trial := attempt(penalty, whitening, best.weights)).loss >= best.loss:
                break
            best = trial
        return best

    best = search(0.0, math.inf, [numpy.zeros((len(variances), options), numpy.float32)] * len(held_out))
    for whitening in _WHITENINGS if len(labels) >= _ROWS_TO_WHITEN * features.shape[1] else ():
        # Whitening weakens the penalty on most axes, so its search starts two steps higher.
        if (trial := search(whitening, 11 * best.penalty, best.weights)).loss >= best.loss:
            break
        best = trial
    penalties, start = _penalties(variances, best.penalty, best.whitening), numpy.mean(best.weights, axis=0)
    final = _solve(list(itertools.chain(*folds)), variances, penalties, start, threads)
    head = Head.rounded((transform @ final[:-1]).T, final[-1], centre)
    settings = {"penalty": best.penalty, "whitening": best.whitening}
    return Estimate(best.temperature, head=head, settings=settings), lambda: (best.top, best.right)


def _penalties(variances: Column, penalty: float, whitening: float) -> Column:
    """Returns each input's penalty. To divide an axis by a number is to multiply its penalty by the square."""
    floored = variances[:-1] + _LEAST_VARIANCE
    squares = floored**whitening * numpy.mean(floored ** (1 - whitening)) / floored.mean()
    return numpy.append(penalty * squares, _INTERCEPT_PENALTY)[:, None]


def _pieces(rows: Indices, size: int) -> list[Indices]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _principal_axes(features: Inputs) -> tuple[Matrix, Matrix, Column]:
    """Returns the features' centre, a matrix that standardises and rotates them, and each input's variance after it.

    The rotation lets each axis have a penalty of its own, and lets the solver scale it by itself.
    """
    centre = features.mean(axis=0, dtype=float)
    pieces = (features[rows] - centre for rows in _pieces(numpy.arange(len(features)), 4096))
    covariance = sum(piece.T @ piece for piece in pieces) / len(features)
    spreads = numpy.sqrt(numpy.diag(covariance))
    spreads = spreads.clip(min=max(_LEAST_SPREAD * spreads.mean(), 0.001))
    variances, axes = numpy.linalg.eigh(covariance / numpy.outer(spreads, spreads))
    transform = (axes / spreads[:, None]).astype(numpy.float32)
    return centre.astype(numpy.float32), transform, numpy.append(variances.clip(min=0), 1)


def _solve(blocks: Sequence[_Block], variances: Column, penalties: Column, start: Matrix, threads: Executor) -> Matrix:
    """Returns the weights with the least sum of log losses and penalty. They have a column for each option."""
    # This is a guess at the loss's curvature along each axis. It changes the solver's speed, and not its result.
    rows_for_each_option = sum(len(block.labels) for block in blocks) / start.shape[1]
    steps = (penalties + 0.1 * rows_for_each_option * variances[:, None]) ** -0.5

    count = min(len(blocks), len(hardware.cores()))
    shares = [blocks[at::count] for at in range(count)]

    def loss(scaled: Column) -> tuple[float, Column]:
        weights = scaled.reshape(start.shape) * steps
        totals, gradients = zip(*threads.map(partial(_log_loss, weights.astype(numpy.float32)), shares), strict=True)
        pull = penalties * weights
        return sum(totals) + float(numpy.vdot(pull, weights)) / 2, ((pull + sum(gradients)) * steps).ravel()

    found = minimize(loss, (start / steps).ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-4, "maxiter": 200})
    solved: Matrix = (found.x.reshape(start.shape) * steps).astype(numpy.float32)
    return solved


def _log_loss(weights: Matrix, blocks: Sequence[_Block]) -> tuple[float, Matrix]:
    """Returns the sum of the rows' log losses, and its gradient."""
    total, gradient = 0.0, numpy.zeros_like(weights)
    for block in blocks:
        logits, chosen = block.inputs @ weights, (numpy.arange(len(block.labels)), block.labels)
        logits -= logits.max(axis=1, keepdims=True)
        total -= float(logits[chosen].sum())
        excess = numpy.exp(logits.clip(min=_LEAST_LOGIT, out=logits), out=logits)
        sums = excess.sum(axis=1, keepdims=True)
        total += float(numpy.log(sums).sum())
        excess /= sums
        excess[chosen] -= 1
        gradient += block.inputs.T @ excess
    return total, gradient


def _best_temperature(logits: Sequence[Matrix], blocks: Sequence[_Block]) -> tuple[float, float]:
    """Returns the temperature of least log loss, and that loss."""
    slack = smoothing(sum(map(len, logits)))
    wanted = sum(
        (1 - slack) * z[numpy.arange(len(z)), block.labels].sum(dtype=float) + slack * z.mean(1).sum(dtype=float)
        for z, block in zip(logits, blocks, strict=True)
    )

    def loss(log_temperature: float) -> float:
        inverse = math.exp(-log_temperature)
        return float(sum(logsumexp(z * inverse, axis=1).sum(dtype=float) for z in logits) - wanted * inverse)

    found = minimize_scalar(loss, bounds=numpy.log([MIN_TEMPERATURE, MAX_TEMPERATURE]), options={"xatol": 0.005})
    return float(f"{math.exp(found.x):.4g}"), float(found.fun)
