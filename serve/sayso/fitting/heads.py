"""The estimator that learns a head: logistic regression on standardised features, with a cross-validated penalty."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
from scipy.optimize import minimize_scalar
from threadpoolctl import threadpool_limits

from sayso.fitting import logistic, temperatures
from sayso.fitting.rows import FOLDS, MAX_TEMPERATURE, MIN_TEMPERATURE, Rows, smoothing
from sayso.fitting.scores import Indices
from sayso.runtime.calibration.file import Fit, Head, Matrix
from sayso.runtime.engines import hardware

# No further fold is held out once there are so many held-out rows. A temperature needs more of them than a penalty.
_ROWS_FOR_PENALTY, _ROWS_FOR_TEMPERATURE = 1000, 2000
# So many held-out logits are kept in memory at most.
_MOST_LOGITS, _MOST_SET_LOGITS = 2**25, 2**20
# The work grows with rows times options, so the penalty is chosen on the rows of so many options at most.
_MOST_SEARCHED_OPTIONS = 256
# These are tried in order until the held-out loss no longer falls. Each is 1 / C in scikit-learn's terms.
_PENALTIES = [10 ** (exponent / 2) for exponent in range(6, -5, -1)]
# With fewer rows for each option than there are folds, a held-out row's own option is the one that is short of rows.
# Every penalty then looks too strong, so only these are tried.
_PENALTIES_FOR_FEW = _PENALTIES[2:6]
_MIDDLING_PENALTY = 10
# A fall of the mean loss by less than this does not count.
_LEAST_GAIN = 0.0005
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


class _Axes(NamedTuple):
    """The features' principal axes. Each can have a penalty of its own, and the solver can scale it by itself."""

    centre: Matrix
    # It standardises and rotates the centred features.
    transform: Matrix
    # Each input's variance after that. The intercept's is last.
    variances: Matrix
    # Those that there are enough rows for.
    whitenings: Sequence[float]


@dataclass(frozen=True, slots=True)
class _Trial:
    """How one penalty did on the held-out folds."""

    penalty: float
    whitening: float
    # These were fitted without each fold in turn.
    weights: list[Matrix]
    accuracy: float
    loss: float
    temperature: float
    # For a set: what is added to every option's log-odds, after the temperature.
    shift: float = 0.0


class _Folds:
    """The rows of a cross-validation. The last group has those that are never held out."""

    def __init__(self, rows: Rows, options: int, axes: _Axes, threads: Executor) -> None:
        self._rows, self._options, self._axes, self._threads = rows, options, axes, threads
        self._folds, size = [fold for fold in rows.folds() if len(fold)], max(512, min(4096, _BLOCK_LOGITS // options))
        groups = (_pieces(group, size) for group in (*self._folds, numpy.flatnonzero(~rows.may_be_held_out)))
        self._groups = [[(self._block(some := rows.take(at)), some) for at in pieces] for pieces in groups]

    def _block(self, rows: Rows) -> logistic.Block:
        rotated = (rows.inputs[rows.positions] - self._axes.centre) @ self._axes.transform
        return logistic.Block(
            numpy.pad(rotated, [(0, 0), (0, 1)], constant_values=1), rows.targets(), rows.sets is not None
        )

    def solve(self, penalty: float, whitening: float, start: Matrix, without: int | None = None) -> Matrix:
        blocks = [block for at, group in enumerate(self._groups) if at != without for block, _ in group]
        penalties = _penalties(variances := self._axes.variances, penalty, whitening)
        return logistic.solve(blocks, variances, penalties, start, self._threads)

    def attempt(self, penalty: float, whitening: float, enough: int, starts: Sequence[Matrix]) -> _Trial:
        """Holds out folds until they have `enough` rows. No fold starts from another's weights, which saw its rows."""
        zeros = numpy.zeros((len(self._axes.variances), self._options), numpy.float32)
        folds = range(min(math.ceil(enough / len(self._folds[0])), len(self._folds)))
        found = [self.solve(penalty, whitening, starts[at] if at < len(starts) else zeros, at) for at in folds]
        held_out = [(block, rows, found[at]) for at in folds for block, rows in self._groups[at]]
        most = _MOST_LOGITS if self._rows.sets is None else _MOST_SET_LOGITS
        held_out = held_out[:: math.ceil(sum(len(rows) for _, rows, _ in held_out) * self._options / most)]
        if self._rows.sets is not None:
            odds = numpy.vstack([block.inputs @ weights for block, _, weights in held_out], dtype=float)
            wanted = numpy.vstack([block.targets.toarray() for block, _, _ in held_out]) > 0
            loss, temperature, [shift] = temperatures.of_sets(odds, wanted, numpy.ones((1, self._options)))
            right = ((odds / temperature + shift > 0) == wanted).all(axis=1)
            return _Trial(penalty, whitening, found, float(right.mean()), loss, temperature, shift)
        pieces = [(block.inputs @ weights, rows.labels) for block, rows, weights in held_out]
        accuracy = numpy.concatenate([logits.argmax(axis=1) == labels for logits, labels in pieces]).mean()
        return _Trial(penalty, whitening, found, float(accuracy), *_best_temperature(pieces))

    def best(self) -> _Trial:
        best = self._search(0.0, math.inf, ())
        for whitening in self._axes.whitenings:
            # Whitening weakens the penalty on most axes, so its search starts two steps higher.
            if (trial := self._search(whitening, 11 * best.penalty, best.weights)).loss > best.loss - _LEAST_GAIN:
                break
            best = trial
        return best

    def _search(self, whitening: float, most: float, starts: Sequence[Matrix]) -> _Trial:
        """Lowers the penalty from `most` until the held-out loss no longer falls."""
        penalties = _PENALTIES_FOR_FEW if _has_few(self._rows) else _PENALTIES
        first, *lower = (penalty for penalty in penalties if penalty <= most)
        best = self.attempt(first, whitening, _ROWS_FOR_PENALTY, starts)
        for penalty in lower:
            trial = self.attempt(penalty, whitening, _ROWS_FOR_PENALTY, best.weights)
            if trial.loss > best.loss - _LEAST_GAIN:
                return min(best, trial, key=lambda each: each.loss)
            best = trial
        return best


def fit(blank: Fit, rows: Rows) -> tuple[Fit, dict[str, float]]:
    options = len(blank.as_question().options)
    with _threads() as threads:
        every = _Folds(rows, options, axes := _principal_axes(rows), threads)
        if options <= _MOST_SEARCHED_OPTIONS or rows.sets is not None:
            best = every.best()
            best = every.attempt(best.penalty, best.whitening, _ROWS_FOR_TEMPERATURE, best.weights)
        else:
            best = _Folds(some := of_some_options(rows), some.width, axes, threads).best()
            best = every.attempt(best.penalty, best.whitening, _ROWS_FOR_PENALTY, ())
        final = every.solve(best.penalty, best.whitening, numpy.mean(best.weights, axis=0))
    head = Head.rounded((axes.transform @ final[:-1]).T, final[-1] + best.shift * best.temperature, axes.centre)
    made = blank.model_copy(update={"head": head, "temperature": best.temperature})
    return made, {"penalty": best.penalty, "whitening": best.whitening}


def held_out_accuracy(rows: Rows) -> float:
    """Cross-validates at a middling penalty, which is enough to compare two readings of the same rows."""
    with _threads() as threads:
        folds = _Folds(rows, rows.width, _principal_axes(rows), threads)
        return folds.attempt(_MIDDLING_PENALTY, 0.0, len(rows), ()).accuracy


def of_some_options(rows: Rows) -> Rows:
    """Returns the rows of as many options as a search can afford, with the labels numbered anew. A set keeps all."""
    if rows.sets is not None:
        return rows
    options = numpy.random.default_rng(0).permutation(numpy.unique(rows.labels[rows.may_be_held_out]))
    kept = rows.take(numpy.isin(rows.labels, options[:_MOST_SEARCHED_OPTIONS]))
    return replace(kept, labels=numpy.unique(kept.labels, return_inverse=True)[1], taught=None)


@contextmanager
def _threads() -> Iterator[Executor]:
    """NumPy and SciPy each have a pool of threads, which would fight over the cores. So rows are shared out here."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(len(hardware.cores())) as threads:
        yield threads


def _has_few(rows: Rows) -> bool:
    return len(rows) < FOLDS * len(set(rows.labels))


def _penalties(variances: Matrix, penalty: float, whitening: float) -> Matrix:
    """Returns each input's penalty. To divide an axis by a number is to multiply its penalty by the square."""
    floored = variances[:-1] + _LEAST_VARIANCE
    squares = floored**whitening * numpy.mean(floored ** (1 - whitening)) / floored.mean()
    return numpy.vstack([penalty * squares, [_INTERCEPT_PENALTY]], dtype=numpy.float32)


def _pieces(rows: Indices, size: int) -> list[Indices]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _principal_axes(rows: Rows) -> _Axes:
    positions = _pieces(rows.positions, 4096)
    centre = sum(rows.inputs[piece].sum(axis=0, dtype=float) for piece in positions) / len(rows)
    covariance = sum(piece.T @ piece for piece in (rows.inputs[at] - centre for at in positions)) / len(rows)
    spreads = numpy.sqrt(numpy.diag(covariance))
    if _has_few(rows):
        # A few rows cannot undo the weight that standardising gives to a faint feature, so all keep their proportions.
        spreads[:] = math.sqrt(numpy.mean(spreads**2))
    spreads = spreads.clip(min=max(_LEAST_SPREAD * spreads.mean(), 0.001))
    variances, axes = numpy.linalg.eigh(covariance / numpy.outer(spreads, spreads))
    found = centre, axes / spreads[:, None], numpy.append(variances.clip(min=0), 1)[:, None]
    centre, transform, variances = (numpy.array(each, numpy.float32) for each in found)
    return _Axes(centre, transform, variances, _WHITENINGS if len(rows) >= _ROWS_TO_WHITEN * len(spreads) else ())


def _best_temperature(pieces: Sequence[tuple[Matrix, Indices]]) -> tuple[float, float]:
    """Returns the least mean log loss of these logits and labels, and its temperature. It changes the logits."""
    slack, wanted = smoothing(rows := sum(len(labels) for _, labels in pieces)), 0.0
    for z, labels in pieces:
        z -= z.max(axis=1, keepdims=True)
        wanted += (1 - slack) * z[numpy.arange(len(z)), labels].sum(dtype=float) + slack * z.mean(1).sum(dtype=float)

    def loss(log_temperature: float) -> float:
        inverse = math.exp(-log_temperature)
        sums = (numpy.exp((z * inverse).clip(min=logistic.LEAST_LOGIT)).sum(axis=1) for z, _ in pieces)
        return float(sum(numpy.log(each).sum(dtype=float) for each in sums) - wanted * inverse) / rows

    found = minimize_scalar(loss, bounds=numpy.log([MIN_TEMPERATURE, MAX_TEMPERATURE]), options={"xatol": 0.005})
    return float(found.fun), float(f"{math.exp(found.x):.4g}")
