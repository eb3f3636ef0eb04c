"""Turns the engine's outputs for one state into its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sayso.core.decision import Origin, Provenance, Readout, Request, Result, Usage, Work
from sayso.runtime.engines.base import Output
from sayso.runtime.formats.planner import Plan
from sayso.runtime.prompts import Cost, Prompt


@dataclass(slots=True)
class Planned:
    """One state's request, the plan of each of its questions, and the distinct prompts of those."""

    request: Request
    plans: list[Plan]
    prompts: list[Prompt]


@dataclass(slots=True)
class Ran:
    """What the engine and the repeat cache gave for the prompts of one or more states, and what that took."""

    outputs: Mapping[Prompt, Output]
    repeated: Mapping[Prompt, Output]
    preparation_seconds: float
    waiting_seconds: float
    engine_seconds: float
    prefix_requests: int
    # It is None if several states ran together. Those share nothing, so each has computed its own prompts whole.
    computed_tokens: int | None


class Results:
    """Makes the results of one replica, with one file of fits."""

    def __init__(self, replica: str, model: str, provenance: Provenance) -> None:
        self._labels = replica, model, provenance.format, provenance.shares_prefixes
        self._origin = Origin(model, provenance.model_sha256, provenance.calibration_sha256)
        self._fits_sha256 = provenance.calibration_file_sha256

    def of(self, state: Planned, ran: Ran) -> Result:
        request, prompts, outputs = state.request, state.prompts, ran.outputs
        whole = fresh = chunks = repeats = estimated = 0
        for prompt in prompts:
            length, output = len(prompt), outputs[prompt]
            whole, chunks, estimated = whole + length, chunks + output.chunks, estimated + len(output.estimated)
            if prompt in ran.repeated:
                repeats += 1
            else:
                fresh += length
        computed = fresh if ran.computed_tokens is None else ran.computed_tokens
        usage = Usage(Cost.of(prompts).tokens(), len(state.plans), computed, max(0, whole - computed))
        seconds = ran.preparation_seconds, ran.waiting_seconds, ran.engine_seconds
        work = Work(*seconds, chunks, ran.prefix_requests, repeats)
        if request.operation == "features":
            return self.plain((), usage, work, features=outputs[prompts[0]].features)
        found = [plan.answer([outputs[prompt] for prompt in plan.prompts]) for plan in state.plans]
        probabilities, verdicts = zip(*found, strict=True)
        readouts = tuple(_readout(plan, outputs) for plan in state.plans) if request.with_readouts or estimated else ()
        return self.plain(probabilities, usage, work, readouts=readouts, verdicts=verdicts)

    def plain(self, probabilities: tuple[list[float], ...], usage: Usage, work: Work, **more: Any) -> Result:
        return Result(
            probabilities, usage, work, *self._labels, fits_sha256=self._fits_sha256, origin=self._origin, **more
        )


def _readout(plan: Plan, outputs: Mapping[Prompt, Output]) -> Readout:
    scale, own = plan.scale, [outputs[prompt] for prompt in plan.prompts]
    tokens = tuple(prompt.labels[at] for prompt in plan.prompts for at in outputs[prompt].estimated)
    estimated: Sequence[int]
    if scale.isolated:
        estimated = [at for at, output in enumerate(own) if output.estimated]
    else:
        estimated = sorted({at for output in own for at in output.estimated})
    logprobs = list(scale.merge(plan.readings(own)))
    return Readout(logprobs, list(scale.bias) or [0.0] * len(logprobs), scale.temperature, tuple(estimated), tokens)
