"""A replica with a real checkpoint's prompts and a scripted engine."""

import asyncio

import pytest

from sayso import EngineError, TooLongError
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.base import Output
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from tests import samples
from tests.scripted import ScriptedEngine

STATE = samples.words(500, 0)


@pytest.fixture
def engine():
    return ScriptedEngine(snapshot_unit=16)


@pytest.fixture
def repeat_cache_mib():
    return 0


@pytest.fixture
def decide(checkpoint, engine, repeat_cache_mib, make_request):
    replica = Replica(checkpoint, engine, ModelSettings(model="unused", repeat_cache_mib=repeat_cache_mib), Limits())

    async def decide(request):
        [outcome] = await replica.decide([request])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return lambda questions, state=STATE: asyncio.ensure_future(decide(make_request(state, questions)))


async def test_a_request_with_one_question_too_long_reaches_no_engine(decide, engine):
    with pytest.raises(TooLongError):
        await decide({"fits": samples.noul(), "too long": samples.noul(samples.words(8000, 0))})
    assert not engine.calls


@pytest.mark.parametrize("repeat_cache_mib", [1])
class TestRepeats:
    async def test_an_exact_repeat_reaches_no_engine(self, decide, engine):
        first = await decide({"wide": samples.choice(255), "narrow": samples.noul()})
        engine.calls.clear()
        engine.turnover += 1
        again = await decide({"renamed": samples.noul(), "wide": samples.choice(255)})
        assert not engine.calls
        assert again.probabilities == first.probabilities[::-1]
        assert (again.usage.computed_tokens, again.usage.input_tokens) == (0, first.usage.input_tokens)

    async def test_repeated_and_new_questions_keep_their_places(self, decide, engine):
        await decide({"b": samples.choice(3), "d": samples.choice(5)})
        engine.calls.clear()
        result = await decide({name: samples.choice(width) for width, name in enumerate("abcde", 2)})
        assert [len(p) for p in result.probabilities] == [2, 3, 4, 5, 6]
        assert [labels for _, _, labels in engine.calls] == [2, 4, 6]

    async def test_another_state_or_wording_is_no_repeat(self, decide):
        await decide({"q": samples.noul()})
        for question, state in [(samples.noul(), STATE + " more"), (samples.noul("Is this praise?"), STATE)]:
            assert (await decide({"q": question}, state)).usage.computed_tokens > 0

    async def test_a_refused_reply_is_not_kept(self, decide, engine):
        engine.fault = lambda reply: Output([]) if len(reply.logprobs) == 3 else reply
        with pytest.raises(EngineError):
            await decide({"q": samples.choice(3)}, "Wet.")
        engine.fault = None
        assert (await decide({"q": samples.choice(3)}, "Wet.")).usage.computed_tokens > 0


@pytest.mark.parametrize(("repeat_cache_mib", "free"), [(0, [False, False]), (0.004, [True, False])])
async def test_the_repeat_cache_keeps_only_the_latest_answers_that_fit(decide, free):
    for index in range(20):
        await decide({"q": samples.noul()}, f"ticket {index}")
    again = [await decide({"q": samples.noul()}, f"ticket {index}") for index in (19, 0)]
    assert [result.usage.computed_tokens == 0 for result in again] == free
