"""From a question's merged logprobs to its probabilities."""

import math
from collections.abc import Sequence


def calibrate(logprobs: Sequence[float], temperature: float) -> list[float]:
    """softmax(logprobs / temperature), in double precision."""
    top = max(logprobs)
    weights = [math.exp((logprob - top) / temperature) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
