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
    # Set when each option has a no/yes prompt of its own, which is read at this temperature.
    isolated: float | None = None
    # For a set: each option's score is its own log-odds, and the options do not compete.
    independent: bool = False

    def merge(self, readings: Sequence[Sequence[float]]) -> Sequence[float]:
        """Returns one logprob for each option, from those of the question's prompts."""
        if self.isolated:
            return [_log_sigmoid((yes - no) / self.isolated) for no, yes in readings]
        if len(readings) == 1:
            return readings[0]
        # These are rotations. A preference for a position adds to a logprob, so averaging cancels it exactly.
        return [math.fsum(column) / len(readings) for column in zip(*readings, strict=True)]

    def apply(self, readings: Sequence[Sequence[float]]) -> list[float]:
        logprobs = self.merge(readings)
        if self.bias:
            logprobs = [logprob + bias for logprob, bias in zip(logprobs, self.bias, strict=True)]
        if self.independent:
            return [math.exp(_log_sigmoid(log_odds / self.temperature)) for log_odds in logprobs]
        return calibrate(logprobs, self.temperature)

    def then(self, temperature: float, biases: Sequence[float]) -> "Scale":
        """Divides this scale's log-odds by `temperature`, and then adds `biases`: one for each option, or none."""
        bias, both = self.bias, self.temperature * temperature
        if biases:
            bias = tuple(own + more * both for own, more in zip(bias or [0.0] * len(biases), biases, strict=True))
        return Scale(both, bias, self.isolated, self.independent)


def calibrate(logprobs: Sequence[float], temperature: float) -> list[float]:
    """Returns softmax(logprobs / temperature), in double precision."""
    top = max(logprobs)
    weights = [math.exp((logprob - top) / temperature) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def log_softmax(scores: Sequence[float]) -> list[float]:
    top = max(scores)
    total = math.log(math.fsum(math.exp(score - top) for score in scores))
    return [score - top - total for score in scores]


def _log_sigmoid(x: float) -> float:
    return min(x, 0.0) - math.log1p(math.exp(-abs(x)))
