"""The checks that stand between an engine's reply and an answer."""

import math
from collections.abc import Iterable, Sequence

from sayso.errors import BadReplyError
from sayso.runtime.engines.base import Job, Output

# vLLM writes this in place of minus infinity.
CLAMP = -9999.0
MASS_TOLERANCE = 1e-4
# Each chunk is computed in another step. In 16 bits, rounding can move several percent between two likely labels.
CHUNKED_MASS_TOLERANCE = 0.1


def logprob(value: object, token: int) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise BadReplyError(f"The engine gave no number for the token {token}.")
    if not CLAMP < value <= 0:
        shown = f"{value:g}" if abs(value) < 1e300 else "no finite number"
        raise BadReplyError(f"The engine gave {shown} for the token {token}, which is no logprob.")
    return float(value)


def check_mass(logprobs: Iterable[float], tolerance: float = MASS_TOLERANCE) -> None:
    if (mass := math.fsum(map(math.exp, logprobs))) > 1 + tolerance:
        raise BadReplyError(f"The engine's probabilities add up to {mass:.6g}, which is more than 1.")


def check_outputs(job: Job, outputs: Sequence[Output]) -> None:
    """Each label must have a logprob, and a prompt's probabilities over all of its chunks must not exceed 1."""
    prompts = [] if job.warm_only else job.prompts
    if [len(output.logprobs) for output in outputs] != [len(prompt.labels) for prompt in prompts]:
        raise BadReplyError("The engine did not give one logprob for each label.")
    for prompt, output in zip(prompts, outputs, strict=True):
        tolerance = CHUNKED_MASS_TOLERANCE if output.chunks > 1 else MASS_TOLERANCE
        check_mass(map(logprob, output.logprobs, prompt.labels), tolerance)
        if not (prompt.labels or output.values) or not math.isfinite(sum(output.values)):
            raise BadReplyError("The engine gave no scores, or one that is not finite.")
