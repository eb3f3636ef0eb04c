"""Who is blamed for a bad reply: the cache, the input or the engine."""

import asyncio
import math

import pytest

from sayso import EngineError, metrics
from sayso.engines.base import Reply
from sayso.errors import UnanswerableError
from sayso.replica.pipeline import Pipeline
from sayso.settings import ModelSettings
from tests import samples
from tests.scripted import ScriptedEngine


def spoilt(reply, value=math.nan):
    return Reply(dict.fromkeys(reply.logprobs, value), 0)


@pytest.fixture
def engine():
    return ScriptedEngine()


@pytest.fixture
def faults():
    return []


@pytest.fixture
def pipeline(checkpoint, engine, faults):
    def record(metric, _, *labels):
        faults.extend(labels if metric is metrics.ENGINE_FAULTS else ())

    return Pipeline(checkpoint, engine, ModelSettings(model="unused"), record)


@pytest.fixture
def decide(pipeline, make_request):
    return lambda question, state="A box.": pipeline.decide(make_request(state, {"q": question}))


async def test_a_poisoned_cache_entry_is_left_behind(decide, pipeline, engine, faults):
    engine.fault = lambda reply: reply if engine.salts[-1] else spoilt(reply)
    await decide(samples.noul())
    await decide(samples.score())
    assert engine.salts[0] == "" != engine.salts[1] == engine.salts[2] and len(engine.salts) == 3
    assert faults == ["recovered"]
    await pipeline.check()


async def test_a_bad_input_fails_alone_however_often_it_comes(decide, pipeline, engine, faults):
    engine.fault = lambda reply: spoilt(reply) if len(reply.logprobs) == 3 else reply
    for _ in range(5):
        with pytest.raises(UnanswerableError, match="no logprob"):
            await decide(samples.choice(3))
    await pipeline.check()
    await decide(samples.noul())
    assert faults == ["input"] * 5


async def test_a_broken_engine_latches_with_the_first_reason(decide, pipeline, engine, faults):
    # The probe has been answered before, so a cache could hide the fault.
    await decide(samples.noul("Is it on?"), "The lamp is on.")
    engine.fault = lambda reply: spoilt(reply, 0.5 if len(engine.salts) == 2 else math.nan)
    with pytest.raises(EngineError, match=r"gave 0\.5"):
        await decide(samples.choice(3))
    assert len(set(engine.salts[-3:])) == 3 and faults == ["quarantined"]

    engine.fault, calls = None, len(engine.calls)
    for refused in (pipeline.check(), decide(samples.noul("Is it on?"), "The lamp is on.")):
        with pytest.raises(EngineError, match=r"quarantined.*gave 0\.5"):
            await refused
    assert len(engine.calls) == calls


async def test_requests_that_fail_together_share_a_probe(decide, engine):
    engine.fault = spoilt
    results = await asyncio.gather(*(decide(samples.choice(3), str(i)) for i in range(8)), return_exceptions=True)
    assert all(isinstance(result, EngineError) for result in results)
    assert [labels for _, _, labels in engine.calls].count(2) == 1


async def test_an_engine_that_is_away_for_a_while_is_unhealthy_for_that_long(decide, pipeline, engine, faults):
    def away(_):
        raise EngineError("unreachable")

    engine.fault = away
    with pytest.raises(EngineError, match="unreachable") as failure:
        await decide(samples.noul())
    assert not isinstance(failure.value, UnanswerableError)
    with pytest.raises(EngineError, match="unreachable"):
        await pipeline.check()
    engine.fault = None
    await pipeline.check()
    await decide(samples.noul())
    assert faults == []
