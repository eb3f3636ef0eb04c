"""A replica's health, and who is blamed for a failure: the cache, the input or the engine."""

import asyncio
import math

import pytest

from sayso import EngineError
from sayso.errors import EngineCrashError, UnanswerableError
from sayso.runtime.engines.base import Output
from tests.clock import simulated
from tests.runtime.scheduler.rig import PROBE_LABELS, Rig
from tests.scripted import ScriptedEngine


def spoilt(reply, value=math.nan):
    return Output([value] * len(reply.logprobs))


def failing(times, kind=EngineError):
    errors = [kind(f"fault {number}") for number in range(times)]

    def fault(reply):
        if errors:
            raise errors.pop(0)
        return reply

    return fault


@pytest.fixture
def rig():
    return Rig(ScriptedEngine())


@pytest.mark.parametrize("value", [None, math.nan, -math.inf, math.inf, 0.5, -9999.0, True, "-1", 0.0])
@simulated
async def test_a_reply_that_is_no_set_of_logprobs_is_an_error(rig, value):
    rig.engine.fault = lambda reply: spoilt(reply, value)
    with pytest.raises(EngineError):
        await rig.ask()


@simulated
async def test_chunks_that_are_each_sound_are_refused_if_their_joined_mass_is_not(rig):
    rig.engine.fault = lambda reply: spoilt(reply, math.log(0.6 / len(reply.logprobs)))
    assert (await rig.ask(labels=128)).outcome
    with pytest.raises(EngineError, match=r"add up to 1\.2"):
        await rig.ask(labels=255)


@simulated
async def test_a_poisoned_cache_entry_is_left_behind(rig):
    rig.engine.fault = lambda reply: reply if rig.engine.salts[-1] else spoilt(reply)
    for _ in range(2):
        await rig.ask(questions=1, state=0)
    poisoned, retried, later = rig.engine.salts
    assert poisoned == "" != retried == later and rig.faults == ["recovered"] and rig.health == "ready"


@simulated
async def test_two_brief_faults_in_a_row_are_not_blamed_on_the_input(rig):
    rig.engine.fault = failing(2)
    assert (await rig.ask(questions=1)).outcome and rig.faults == ["recovered"]


@simulated
async def test_a_bad_input_fails_alone_however_often_it_comes(rig):
    rig.engine.fault = lambda reply: spoilt(reply) if len(reply.logprobs) == 3 else reply
    for _ in range(5):
        with pytest.raises(UnanswerableError, match="no logprob"):
            await rig.ask(labels=3)
    assert (await rig.ask()).outcome and rig.faults == ["input"] * 5 and rig.health == "ready"


@simulated
async def test_an_engine_that_answers_the_probe_wrongly_is_out_for_good(rig):
    rig.engine.fault = lambda reply: spoilt(reply, 0.5)
    results = await asyncio.gather(rig.ask(), rig.ask(), return_exceptions=True)
    assert all(isinstance(result, EngineError) for result in results) and rig.faults == ["quarantined"]
    assert [labels for _, _, labels in rig.engine.calls].count(PROBE_LABELS) == 1

    rig.engine.fault, rig.engine.calls = None, []
    for refused in (rig.watchdog.check(), rig.ask()):
        with pytest.raises(EngineError, match=r"quarantined.*gave 0\.5"):
            await refused
    assert rig.health == "out" and not rig.engine.calls


@simulated
async def test_an_engine_that_is_away_is_suspect_until_it_answers_and_its_crash_is_passed_on(rig):
    rig.engine.fault = failing(4, EngineCrashError)
    with pytest.raises(EngineCrashError, match="fault 0"):
        await rig.ask(questions=1)
    assert rig.health == "suspect"
    with pytest.raises(EngineError, match="fault 3"):
        await rig.watchdog.check()
    await rig.watchdog.check()
    assert rig.health == "ready" and rig.faults == []


@simulated
async def test_an_engine_that_works_through_a_long_job_is_not_suspect():
    rig = Rig(ScriptedEngine())
    # Each of its ten chunks takes a second.
    rig.engine.seconds, rig.engine.max_labels = 1, 2
    asked = rig.ask(questions=1, labels=20)
    while not asked.done():
        assert rig.health == "ready"
        await asyncio.sleep(0.1)


@pytest.mark.parametrize("caller_leaves", [False, True])
@simulated
async def test_an_engine_with_work_and_no_answer_is_suspect_and_then_out_until_it_answers(rig, caller_leaves):
    await rig.ask()
    await asyncio.sleep(600)
    assert rig.health == "ready"

    rig.engine.gate.clear()
    waiting = rig.ask()
    await asyncio.sleep(3)
    await rig.watchdog.check()
    assert rig.health == "suspect"
    if caller_leaves:
        waiting.cancel()
    await asyncio.sleep(1)
    assert rig.health == "suspect"
    await asyncio.sleep(13)
    for refused in (rig.watchdog.check(), rig.ask(), *([] if caller_leaves else [waiting])):
        with pytest.raises(EngineError, match="work and no answer"):
            await refused
    assert rig.health == "out" and rig.faults == ["stalled"]

    rig.engine.gate.set()
    await asyncio.sleep(2)
    assert rig.health == "ready" and (await rig.ask()).outcome
