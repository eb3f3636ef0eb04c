"""Solves one penalised logistic regression, by L-BFGS in float32.

SciPy's solver works in float64, where its own arithmetic on a wide head takes longer than the loss does.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy
from scipy.sparse import coo_array
from scipy.special import expit

from sayso.runtime.calibration.file import Matrix
from sayso.runtime.engines import hardware

# Smaller probabilities change nothing, and processors are slow to multiply numbers that are nearly 0.
LEAST_LOGIT = -30.0
# The solver stops where a further step promises to lower the loss by less than this share.
_TOLERANCE = 5e-4
# With this many weights, and so many for each row, the last steps take seconds and do nothing for new rows.
_ROUGH_TOLERANCE, _MANY_WEIGHTS, _WEIGHTS_FOR_A_ROW = 1e-2, 2**18, 20
_MOST_STEPS = 200
_STEPS_REMEMBERED = 6
# The loss bends more along a step than it does at its start, and to guess too little costs a wasted step.
_CAUTION = 3
# Fewer multiplications than this do not repay the waking of a thread.
_WORK_FOR_A_THREAD = 2**25


@dataclass(frozen=True, slots=True)
class Block:
    # Each row has its features on their principal axes, and then a 1 for the intercept.
    inputs: Matrix
    # Each row's wanted probabilities.
    targets: coo_array
    # Each option of a set is a regression of its own, and all of them are solved at once.
    is_set: bool = False


def solve(blocks: Sequence[Block], variances: Matrix, penalties: Matrix, start: Matrix, threads: Executor) -> Matrix:
    """Returns the weights with the least sum of log losses and penalty. They have a column for each option.

    `variances` and `penalties` have a row for each input.
    """
    rows = sum(len(block.inputs) for block in blocks)
    tolerance = _ROUGH_TOLERANCE if start.size > max(_MANY_WEIGHTS, _WEIGHTS_FOR_A_ROW * rows) else _TOLERANCE
    cores = min(len(blocks), len(hardware.cores()), 1 + rows * start.size // _WORK_FOR_A_THREAD)
    own, *shares = (blocks[at::cores] for at in range(cores))

    def measure(weights: Matrix) -> tuple[float, Matrix, Matrix]:
        """Returns the loss, its gradient, and a guess at its curvature, which changes only the solver's speed."""
        others, pull = threads.map(partial(_log_loss, weights), shares), penalties * weights
        totals, gradients, doubts = zip(_log_loss(weights, own), *others, strict=True)
        loss = sum(totals) + float(numpy.vdot(pull, weights)) / 2
        return loss, sum(gradients, pull), penalties + _CAUTION * variances * sum(doubts)

    weights, history = start, deque[tuple[Matrix, Matrix, float]](maxlen=_STEPS_REMEMBERED)
    loss, gradient, curvature = measure(weights)
    for _ in range(_MOST_STEPS):
        step = _step(gradient, curvature, history)
        if (promised := float(numpy.vdot(step, gradient))) <= tolerance * loss:
            break
        while (found := measure(weights - step))[0] > loss - 1e-4 * promised and promised > tolerance * loss:
            step /= 4
            promised /= 4
        if (bend := float(numpy.vdot(step, change := gradient - found[1]))) > 0:
            history.append((step, change, bend))
        weights, (loss, gradient, curvature) = weights - step, found
    return weights


def _step(gradient: Matrix, curvature: Matrix, history: Sequence[tuple[Matrix, Matrix, float]]) -> Matrix:
    """This is the two-loop recursion. `history` has earlier steps, the gradient's change in each, and their product."""
    found, parts = gradient.copy(), []
    for step, change, bend in reversed(history):
        parts.append(numpy.vdot(step, found) / bend)
        found -= parts[-1] * change
    found /= curvature
    if history:
        _, change, bend = history[-1]
        found *= bend / numpy.vdot(change, change / curvature)
    for step, change, bend in history:
        found += (parts.pop() - numpy.vdot(change, found) / bend) * step
    return found


def _log_loss(weights: Matrix, blocks: Sequence[Block]) -> tuple[float, Matrix, Matrix]:
    """Returns the sum of the rows' log losses, its gradient, and for each option the sum of p(1 - p)."""
    total, gradient, doubt = 0.0, numpy.zeros_like(weights), numpy.zeros_like(weights[0])
    for block in blocks:
        logits, places, wanted = block.inputs @ weights, block.targets.coords, block.targets.data
        if block.is_set:
            total += float(numpy.logaddexp(0, logits).sum(dtype=float) - logits[places] @ wanted)
            p = expit(logits.clip(min=LEAST_LOGIT, out=logits), out=logits)
        else:
            logits -= logits.max(axis=1, keepdims=True)
            total -= float(logits[places] @ wanted)
            p = numpy.exp(logits.clip(min=LEAST_LOGIT, out=logits), out=logits)
            total += float(numpy.log(sums := p.sum(axis=1, keepdims=True)).sum())
            p /= sums
        doubt += (p.sum(axis=0) - numpy.einsum("ij,ij->j", p, p)).clip(min=0)
        p[places] -= wanted
        gradient += block.inputs.T @ p
    return total, gradient, doubt
