"""A sentence encoder's states run in groups, and each still gets what it would get alone."""

import dataclasses

import numpy

from sayso.core.decision import Request
from sayso.errors import EngineError, TooLongError, UnanswerableError
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.base import Engine, JobResult, Output
from sayso.runtime.formats import with_fits
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from tests import samples
from tests.fitting.parts import file_for, fit_for


class FailsOnOneWord(Engine):
    """Its features are a function of the tokens."""

    name = "scripted"

    def __init__(self, token):
        self.token, self.sizes = token, []

    async def run(self, job):
        self.sizes.append(len(job.prompts))
        if any(self.token in prompt.tokens for prompt in job.prompts):
            raise EngineError("The model failed.")
        vectors = [numpy.random.default_rng(prompt.tokens).normal(size=384).tolist() for prompt in job.prompts]
        return JobResult([Output((), values=each) for each in vectors], sum(map(len, job.prompts)), is_cached=False)


async def test_long_states_go_in_smaller_groups(minilm, open_checkpoint):
    replica = Replica(open_checkpoint(minilm), FailsOnOneWord(-1), ModelSettings(model="unused"), Limits())
    await replica.decide([Request(f"{n}{' ' * 6000}box", (), operation="features") for n in range(7)])
    assert sorted(replica.engine.sizes) == [1, 3, 3]


async def test_a_state_has_its_own_answer_usage_and_error(minilm, open_checkpoint, make_request):
    checkpoint, questions = open_checkpoint(minilm), {"q": samples.choice(5)}
    settings = ModelSettings(model="unused", calibration=file_for(checkpoint, fit_for("q", questions["q"], 384)))
    checkpoint, [[token]] = with_fits(checkpoint, settings), checkpoint.family.tokenizer.encode_user_text(["poison"])
    grouped, single = (Replica(checkpoint, FailsOnOneWord(token), settings, Limits()) for _ in range(2))
    states = [f"{n} {samples.words(n % 7, n)}" for n in range(70)]
    states[3], states[40] = "box " * 600, "poison"
    requests = [make_request(state, questions) for state in states]

    def comparable(outcome):
        return type(outcome) if isinstance(outcome, Exception) else dataclasses.replace(outcome, work=None)

    # The second time, every answer is a repeat.
    for _ in range(2):
        together = list(map(comparable, await grouped.decide(requests)))
        assert together == [comparable(*await single.decide([request])) for request in requests]
        assert (together[3], together[40]) == (TooLongError, UnanswerableError)
    assert together[0].usage.computed_tokens == 0 and grouped.engine.sizes[0] > 1
