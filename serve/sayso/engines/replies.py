"""The checks that stand between an engine's reply and an answer."""

import math
from collections.abc import Sequence

from sayso.engines.protocol import Reply
from sayso.errors import EngineError

# vLLM writes this in place of minus infinity.
CLAMP = -9999.0
MASS_TOLERANCE = 1e-4


def read_logprobs(reply: Reply, labels: Sequence[int]) -> list[float]:
    """The reply's logprobs in the order of `labels`, or an error: never a guess."""
    values = []
    for label in labels:
        value = reply.logprobs.get(label)
        if value is None:
            raise EngineError(f"The engine's reply lacks the label {label}.")
        if type(value) not in (float, int) or not CLAMP < value <= 0:
            raise EngineError(f"The engine gave {value!r} for the label {label}, which is no logprob.")
        values.append(value)
    if (mass := math.fsum(map(math.exp, values))) > 1 + MASS_TOLERANCE:
        raise EngineError(f"The engine's probabilities add up to {mass:.6g}, which is more than 1.")
    return values
