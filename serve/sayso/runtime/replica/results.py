"""Turns the engine's outputs for one state into its result."""

from collections.abc import Callable, Mapping, Sequence

from sayso.core.decision import Readout, Request, Result, Usage, Work
from sayso.runtime.engines.base import Output
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.planner import distinct_prompts
from sayso.runtime.prompts import Cost, Prompt
from sayso.runtime.scheduler.scheduler import Computed

# It is `Result`, with the fields filled in that say which replica, model and fits these are.
Labelled = Callable[..., Result]


def result_of(
    labelled: Labelled,
    request: Request,
    plans: list[Plan],
    outputs: Mapping[Prompt, Output],
    done: Computed,
    seconds: tuple[float, float, float],
    embedded: int,
) -> Result:
    """`outputs` include the repeats. `done` and the stages' `seconds` may be those of several states.

    `embedded` counts the tokens of the options that were embedded for this state.
    """
    prompts = distinct_prompts(plans)
    fresh = [prompt for prompt in prompts if prompt in done.outputs]
    # States that ran together share nothing, so each has computed its own prompts whole.
    computed = done.computed_tokens if len(fresh) == len(done.outputs) else sum(map(len, fresh))
    cached = max(0, sum(map(len, prompts)) - computed)
    usage = Usage(Cost.of(prompts).tokens(), len(plans), computed + embedded, cached)
    chunks = sum([outputs[prompt].chunks for prompt in fresh])
    work = Work(*seconds, chunks, done.prefix_requests, len(prompts) - len(fresh))
    if request.operation == "features":
        return labelled((), usage, work, features=outputs[prompts[0]].features)
    found = [plan.answer([outputs[prompt] for prompt in plan.prompts]) for plan in plans]
    probabilities, verdicts = zip(*found, strict=True)
    has_readouts = request.with_readouts or any(outputs[prompt].estimated for prompt in fresh)
    readouts = tuple(_readout(plan, outputs) for plan in plans) if has_readouts else ()
    return labelled(probabilities, usage, work, readouts=readouts, verdicts=verdicts)


def _readout(plan: Plan, outputs: Mapping[Prompt, Output]) -> Readout:
    scale, own = plan.scale, [outputs[prompt] for prompt in plan.prompts]
    tokens = tuple(prompt.labels[at] for prompt in plan.prompts for at in outputs[prompt].estimated)
    estimated: Sequence[int]
    if scale.isolated or plan.parts:
        estimated = [at for at, output in enumerate(own) if output.estimated]
    else:
        estimated = sorted({at for output in own for at in output.estimated})
    logprobs = list(scale.merge(plan.readings(own)))
    return Readout(logprobs, list(scale.bias) or [0.0] * len(logprobs), scale.temperature, tuple(estimated), tokens)
