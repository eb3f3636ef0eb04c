"""Prefix requests and chunks, on a scripted engine whose cache behaves like a hybrid model's."""

import asyncio

import pytest

from sayso import EngineError
from tests.clock import simulated
from tests.runtime.scheduler.rig import Rig
from tests.scripted import ScriptedEngine


@pytest.fixture
def rig():
    return Rig(ScriptedEngine(snapshot_unit=16))


def prefix_requests(rig):
    return sum(labels == 1 for _, _, labels in rig.engine.calls)


def computed(calls):
    return sum(total - cached for total, cached, _ in calls)


@simulated
async def test_concurrent_requests_wait_for_one_prefix_request(rig):
    await rig.ask(10)
    rig.engine.calls.clear()
    asked = await asyncio.gather(*(rig.ask(500, 1, state=0) for _ in range(8)))
    assert [cached for _, cached, _ in rig.engine.calls] == [0] + [496] * 8
    assert sum(each.tokens for each in asked) == computed(rig.engine.calls)


@simulated
async def test_the_first_callers_leaving_does_not_cancel_the_prefix_request(rig):
    rig.engine.seconds = 1
    first, second = rig.ask(state=0), rig.ask(state=0)
    await asyncio.sleep(0.5)
    first.cancel()
    assert (await second).tokens == computed(rig.engine.calls) and prefix_requests(rig) == 1


@simulated
async def test_the_last_callers_leaving_drops_the_prefix_request(rig):
    rig.engine.seconds = 1
    only = rig.ask(state=0)
    await asyncio.sleep(0.2)
    only.cancel()
    await asyncio.sleep(0.1)
    assert not rig.engine.running
    await rig.ask(state=0)
    assert prefix_requests(rig) == 2


@simulated
async def test_a_cached_state_needs_no_prefix_request_until_the_engine_reports_a_miss(rig):
    await rig.ask(state=0)
    await rig.ask(state=0)
    rig.engine.snapshots.clear()
    await rig.ask(state=0)
    assert prefix_requests(rig) == 1
    await rig.ask(state=0)
    assert prefix_requests(rig) == 2


@simulated
async def test_a_state_that_is_evicted_in_the_middle_of_a_request_is_put_back(rig):
    await rig.ask(questions=1, state=0)
    rig.engine.snapshots.clear()
    asked = await rig.ask(questions=256, state=0)
    assert prefix_requests(rig) == 2
    assert sum(not cached for _, cached, labels in rig.engine.calls if labels > 1) == 64
    assert asked.tokens == computed(rig.engine.calls[2:])


@simulated
async def test_a_state_that_may_have_been_evicted_is_computed_once_and_not_for_each_question(rig):
    await rig.ask(state=0)
    rig.engine.snapshots.clear()
    rig.engine.turnover += 1
    assert (await rig.ask(670, 8, state=0)).tokens < 1.15 * (670 + 8 * 40)


@simulated
async def test_a_short_state_gets_a_prefix_request_only_when_many_questions_share_it(rig):
    await rig.ask(40, 1, state=0)
    assert not prefix_requests(rig)
    await rig.ask(40, 8, state=0)
    assert prefix_requests(rig) == 1


@simulated
async def test_an_attention_only_model_gets_no_prefix_request(rig):
    rig.engine.snapshot_unit = None
    await rig.ask(questions=8)
    assert len(rig.engine.calls) == 8


@simulated
async def test_a_failed_prefix_request_is_sent_again_for_the_next_caller(rig):
    def fail(_):
        raise EngineError("gone")

    rig.engine.fault = fail
    with pytest.raises(EngineError, match="gone"):
        await rig.ask(state=0)
    rig.engine.fault = None
    assert (await rig.ask(state=0)).outcome.prefix_requests == 1


@pytest.mark.parametrize(("width", "sizes"), [(2, [2]), (128, [128]), (129, [128, 1]), (255, [128, 127])])
@simulated
async def test_options_go_in_chunks_and_later_ones_ride_the_cache(rig, width, sizes):
    [output] = (await rig.ask(10, 1, labels=width)).outcome.outputs.values()
    assert [labels for _, _, labels in rig.engine.calls] == sizes
    assert all(total - cached <= 16 for total, cached, _ in rig.engine.calls[1:])
    assert output.logprobs == [-8.0 - label % 7 for label in range(width)]
