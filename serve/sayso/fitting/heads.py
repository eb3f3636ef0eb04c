"""The estimator that learns a head: logistic regression on standardised features, with a cross-validated penalty."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy
from scipy.optimize import minimize, minimize_scalar
from threadpoolctl import threadpool_limits

from sayso.fitting.rows import FOLDS, MAX_TEMPERATURE, MIN_TEMPERATURE, Rows, smoothing
from sayso.fitting.scores import Column, Indices
from sayso.runtime.calibration.file import Fit, Head, Matrix
from sayso.runtime.engines import hardware

# No further fold is held out once there are so many held-out rows, which are enough to choose from.
_ENOUGH_HELD_OUT = 10_000
# So many held-out logits are kept in memory at most.
_MOST_LOGITS = 2**25
# The penalty is chosen on the rows of so many options at most.
_MOST_SEARCHED_OPTIONS = 256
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


@dataclass(frozen=True, slots=True)
class _Folds:
    """The rows of a cross-validation."""

    blocks: list[list[_Block]]
    options: int
    variances: Column
    threads: Executor

    def attempt(self, penalty: float, whitening: float, starts: Sequence[Matrix]) -> _Trial:
        """Holds out as many folds as there are `starts`."""
        held_out, penalties = self.blocks[: len(starts)], _penalties(self.variances, penalty, whitening)
        found = [self.solve(penalties, start, fold) for fold, start in zip(held_out, starts, strict=True)]
        pairs = [(block, own) for fold, own in zip(held_out, found, strict=True) for block in fold]
        pairs = pairs[:: math.ceil(sum(len(block.labels) for block, _ in pairs) * self.options / _MOST_LOGITS)]
        temperature, loss = _best_temperature([(block.inputs @ own, block.labels) for block, own in pairs])
        return _Trial(penalty, whitening, found, loss, temperature)

    def solve(self, penalties: Column, start: Matrix, without: list[_Block] | None = None) -> Matrix:
        blocks = [block for fold in self.blocks if fold is not without for block in fold]
        return _solve(blocks, self.variances, penalties, start, self.threads)

    def zeros(self) -> Matrix:
        return numpy.zeros((len(self.variances), self.options), numpy.float32)

    def best(self, whitenings: Sequence[float]) -> _Trial:
        rows = sum(len(block.labels) for fold in self.blocks for block in fold)
        count = min(math.ceil(_ENOUGH_HELD_OUT * FOLDS / rows), FOLDS)
        best = self._search(0.0, math.inf, [self.zeros()] * count)
        for whitening in whitenings:
            # Whitening weakens the penalty on most axes, so its search starts two steps higher.
            if (trial := self._search(whitening, 11 * best.penalty, best.weights)).loss >= best.loss:
                break
            best = trial
        return best

    def _search(self, whitening: float, most: float, starts: Sequence[Matrix]) -> _Trial:
        """Lowers the penalty from `most` until the held-out loss rises."""
        first, *lower = (penalty for penalty in _PENALTIES if penalty <= most)
        best = self.attempt(first, whitening, starts)
        for penalty in lower:
            if (trial := self.attempt(penalty, whitening, best.weights)).loss >= best.loss:
                break
            best = trial
        return best


def fit(blank: Fit, rows: Rows) -> tuple[Fit, dict[str, float]]:
    # NumPy and SciPy each have a pool of threads, which would fight over the cores. So the rows are shared out here.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(len(hardware.cores())) as threads:
        head, best = _fit(rows, len(blank.as_question().options), threads)
    made = blank.model_copy(update={"head": head, "temperature": best.temperature})
    return made, {"penalty": best.penalty, "whitening": best.whitening}


def _fit(rows: Rows, options: int, threads: Executor) -> tuple[Head, _Trial]:
    centre, transform, variances = _principal_axes(rows.inputs, rows.positions)

    def in_folds(rows: Rows, width: int) -> _Folds:
        def block(at: Indices) -> _Block:
            rotated = (rows.inputs[rows.positions[at]] - centre) @ transform
            return _Block(numpy.pad(rotated, [(0, 0), (0, 1)], constant_values=1), rows.labels[at])

        size, groups = (
            max(256, min(4096, _BLOCK_LOGITS // width)),
            [*rows.folds(), numpy.flatnonzero(~rows.may_be_held_out)],
        )
        return _Folds([list(map(block, _pieces(group, size))) for group in groups], width, variances, threads)

    every = in_folds(rows, options)
    whitenings = _WHITENINGS if len(rows) >= _ROWS_TO_WHITEN * len(centre) else ()
    if options <= _MOST_SEARCHED_OPTIONS:
        best = every.best(whitenings)
    else:
        # The work grows with rows times options, so some of the options choose the penalty. One fold of them all then
        # gives the temperature.
        some = numpy.random.default_rng(0).permutation(numpy.unique(rows.labels))[:_MOST_SEARCHED_OPTIONS]
        kept = rows.take(numpy.isin(rows.labels, some))
        best = in_folds(replace(kept, labels=numpy.unique(kept.labels, return_inverse=True)[1]), len(some)).best(
            whitenings
        )
        best = every.attempt(best.penalty, best.whitening, [every.zeros()])
    final = every.solve(_penalties(variances, best.penalty, best.whitening), numpy.mean(best.weights, axis=0))
    return Head.rounded((transform @ final[:-1]).T, final[-1], centre), best


def _penalties(variances: Column, penalty: float, whitening: float) -> Column:
    """Returns each input's penalty. To divide an axis by a number is to multiply its penalty by the square."""
    floored = variances[:-1] + _LEAST_VARIANCE
    squares = floored**whitening * numpy.mean(floored ** (1 - whitening)) / floored.mean()
    return numpy.append(penalty * squares, _INTERCEPT_PENALTY)[:, None]


def _pieces(rows: Indices, size: int) -> list[Indices]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _principal_axes(features: Matrix | Column, positions: Indices) -> tuple[Matrix, Matrix, Column]:
    """Returns the features' centre, a matrix that standardises and rotates them, and each input's variance after it.

    The rotation lets each axis have a penalty of its own, and lets the solver scale it by itself.
    """
    centre = sum(features[rows].sum(axis=0, dtype=float) for rows in _pieces(positions, 4096)) / len(positions)
    pieces = (features[rows] - centre for rows in _pieces(positions, 4096))
    covariance = sum(piece.T @ piece for piece in pieces) / len(positions)
    spreads = numpy.sqrt(numpy.diag(covariance))
    spreads = spreads.clip(min=max(_LEAST_SPREAD * spreads.mean(), 0.001))
    variances, axes = numpy.linalg.eigh(covariance / numpy.outer(spreads, spreads))
    transform = (axes / spreads[:, None]).astype(numpy.float32)
    return numpy.array(centre, numpy.float32), transform, numpy.append(variances.clip(min=0), 1)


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


def _best_temperature(pieces: Sequence[tuple[Matrix, Indices]]) -> tuple[float, float]:
    """Returns the temperature of least log loss for these logits and labels, and that loss. It changes the logits."""
    slack, wanted = smoothing(sum(len(labels) for _, labels in pieces)), 0.0
    for z, labels in pieces:
        z -= z.max(axis=1, keepdims=True)
        wanted += (1 - slack) * z[numpy.arange(len(z)), labels].sum(dtype=float) + slack * z.mean(1).sum(dtype=float)

    def loss(log_temperature: float) -> float:
        inverse = math.exp(-log_temperature)
        sums = (numpy.exp((z * inverse).clip(min=_LEAST_LOGIT)).sum(axis=1) for z, _ in pieces)
        return float(sum(numpy.log(each).sum(dtype=float) for each in sums) - wanted * inverse)

    found = minimize_scalar(loss, bounds=numpy.log([MIN_TEMPERATURE, MAX_TEMPERATURE]), options={"xatol": 0.005})
    return float(f"{math.exp(found.x):.4g}"), float(found.fun)
