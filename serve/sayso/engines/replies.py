"""The checks that stand between an engine's reply and an answer."""

import math
from collections.abc import Iterable, Sequence

from sayso.engines.base import Reply
from sayso.errors import BadReplyError

# vLLM writes this in place of minus infinity.
CLAMP = -9999.0
MASS_TOLERANCE = 1e-4


def logprob(value: object, token: int) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise BadReplyError(f"The engine gave no number for the token {token}.")
    if not CLAMP < value <= 0:
        shown = f"{value:g}" if abs(value) < 1e300 else "no finite number"
        raise BadReplyError(f"The engine gave {shown} for the token {token}, which is no logprob.")
    return float(value)


def check_mass(logprobs: Iterable[float]) -> None:
    if (mass := math.fsum(map(math.exp, logprobs))) > 1 + MASS_TOLERANCE:
        raise BadReplyError(f"The engine's probabilities add up to {mass:.6g}, which is more than 1.")


def read_logprobs(reply: Reply, labels: Sequence[int]) -> list[float]:
    """The reply's logprobs in the order of `labels`, or an error: never a guess."""
    values = []
    for label in labels:
        if label not in reply.logprobs:
            raise BadReplyError(f"The engine's reply lacks the label {label}.")
        values.append(logprob(reply.logprobs[label], label))
    check_mass(values)
    return values
