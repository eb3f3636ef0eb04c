"""From a question's merged logprobs to its probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scale:
    """How a checkpoint's scores for one question become probabilities."""

    temperature: float
    # One for each label, or none.
    bias: tuple[float, ...] = ()
    # Each option has a no/yes prompt of its own, and takes its share of all the yeses.
    isolated: bool = False

    def apply(self, readings: Sequence[Sequence[float]]) -> list[float]:
        """`readings` has the logprobs of each of the question's prompts."""
        if self.isolated:
            return calibrate([_log_sigmoid((yes - no) / self.temperature) for no, yes in readings], 1.0)
        [logprobs] = readings
        if self.bias:
            logprobs = [logprob + bias for logprob, bias in zip(logprobs, self.bias, strict=True)]
        return calibrate(logprobs, self.temperature)


def calibrate(logprobs: Sequence[float], temperature: float) -> list[float]:
    """softmax(logprobs / temperature), in double precision."""
    top = max(logprobs)
    weights = [math.exp((logprob - top) / temperature) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _log_sigmoid(x: float) -> float:
    return min(x, 0.0) - math.log1p(math.exp(-abs(x)))
