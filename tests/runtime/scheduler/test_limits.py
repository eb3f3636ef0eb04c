"""Each of the `Limits` has a scenario that holds with it, and that fails when the limit is taken away."""

import asyncio
import dataclasses
from statistics import median

import pytest

from benchmarks.instant import PACED_TOKENS_A_SECOND, PacedEngine
from sayso import EngineError
from sayso.core.decision import MAX_TOKENS, Image
from sayso.core.images import MAX_REQUEST_PIXELS
from sayso.runtime.scheduler.limits import Limits
from tests.clock import simulated
from tests.runtime.scheduler.rig import DEADLINE, SERVER, Rig
from tests.scripted import ScriptedEngine

SCENARIOS = {}


def shows(limit, *, removed=10**9, limits=SERVER):
    def register(scenario):
        SCENARIOS[limit] = scenario, limits, dataclasses.replace(limits, **{limit: removed})
        return scenario

    return register


async def frozen(limits, **options):
    """A rig whose engine has shown itself to be fast, and now answers nothing."""
    rig = Rig(ScriptedEngine(**options), limits)
    await rig.ask(4000)
    rig.engine.gate.clear()
    return rig


async def held(limits, count, *args, **fields):
    """Returns how many of one tenant's requests are not refused at once. Another tenant's must still get in."""
    rig = await frozen(limits)
    tasks = [rig.ask(*args, **fields) for _ in range(count)]
    other = rig.ask(*args, tenant="other", **fields)
    await asyncio.sleep(0.1)
    assert not other.done()
    return sum(not task.done() for task in tasks)


@shows("running_seconds")
async def all_that_an_overloaded_engine_computes_meets_its_deadline(limits):
    asked = await Rig(PacedEngine(), limits).offer(3, 20)
    assert max(each.seconds for each in asked) < DEADLINE
    assert sum(each.tokens for each in asked) > 0.95 * PACED_TOKENS_A_SECOND * 20


@shows("waiting_seconds")
async def what_cannot_start_in_time_is_refused_and_mostly_at_once(limits):
    refusals = [each.seconds for each in await Rig(PacedEngine(), limits).offer(10, 5) if not each.outcome]
    assert refusals and median(refusals) == 0 and max(refusals) < DEADLINE / 4 + 0.01


@shows("max_requests")
async def a_tenant_holds_at_most_768_requests(limits):
    assert await held(limits, 800, 1, 1) == 768


@shows("max_tokens")
async def a_tenant_holds_at_most_four_of_the_largest_requests(limits):
    assert await held(limits, 5, MAX_TOKENS - 40, 1) == 4


@shows("max_pixels", removed=10**12)
async def a_tenant_holds_the_pixels_of_at_most_two_of_the_largest_requests(limits):
    assert await held(limits, 3, images=(Image("", None, b"", b"", MAX_REQUEST_PIXELS),)) == 2


@shows("request_prompts")
async def the_next_caller_is_behind_64_questions_of_a_large_request(limits):
    rig = await frozen(limits)
    large, _ = rig.ask(100, 1000, each=5), rig.ask(questions=1)
    await asyncio.sleep(0.1)
    assert rig.engine.running == 64 + 1
    large.cancel()
    await asyncio.sleep(0.1)
    assert rig.engine.running == 1


@shows("request_tokens")
async def or_behind_8192_tokens_of_long_questions(limits):
    rig = await frozen(limits)
    rig.ask(100, 10, each=2048)
    await asyncio.sleep(0.1)
    assert rig.engine.running == 4


@shows("cache_share")
async def a_burst_enters_only_as_fast_as_the_cache_has_room(limits):
    rig = await frozen(limits, snapshot_unit=16)
    # Each request takes a little over a fifth, so three fit in three quarters.
    rig.engine.cache_tokens, rig.engine.calls = 2700, []
    tasks = [rig.ask(500) for _ in range(10)]
    await asyncio.sleep(0.1)
    assert rig.engine.running == 3
    for leaving in (tasks.pop(3), tasks.pop(0)):
        leaving.cancel()
    await asyncio.sleep(0.1)
    assert len(rig.engine.calls) == 4
    rig.engine.gate.set()
    assert all(each.outcome for each in await asyncio.gather(*tasks))


@shows("trusted_cache_share")
async def a_state_is_trusted_until_other_states_have_used_half_of_the_cache(limits):
    rig = Rig(ScriptedEngine(snapshot_unit=16), limits)
    rig.engine.cache_tokens = 3900
    sent = [(await rig.ask(500, state=state)).outcome.prefix_requests for state in (0, 1, 2, 3, 0, 1, 2, 3, 4, 1, 0)]
    assert sent == [1, 1, 1, 1, 0, 0, 0, 0, 1, 0, 1]


@shows("slice_seconds")
async def a_live_request_waits_for_one_slice_of_large_low_priority_ones(limits):
    rig = Rig(PacedEngine(), limits)
    await rig.ask()
    backfill = [rig.ask(questions=500, low_priority=True) for _ in range(3)]
    await asyncio.sleep(0.5)
    assert (await rig.ask()).seconds < 750 / PACED_TOKENS_A_SECOND + 0.11
    assert (await backfill[0]).tokens > 3 * PACED_TOKENS_A_SECOND


@shows("pause_seconds")
async def low_priority_work_goes_on_beside_live_requests_that_never_pause(limits):
    rig = Rig(ScriptedEngine(), limits)
    rig.engine.seconds = 0.3
    live = asyncio.ensure_future(rig.keep_asking(1, 30))
    await asyncio.sleep(0.15)
    live, _, low = await asyncio.gather(live, rig.keep_asking(1, 30), rig.keep_asking(1, 25, low_priority=True))
    assert all(each.outcome for each in live) and sum(bool(each.outcome) for each in low) >= 8


@shows("late_seconds")
async def an_engine_that_is_silent_for_a_quarter_of_the_deadline_is_suspect_however_large_its_work(limits):
    rig = Rig(PacedEngine(), limits)
    await rig.ask()
    rig.ask(30_000)
    await asyncio.sleep(DEADLINE / 4 + 0.1)
    assert rig.health == "suspect"


@shows("stall_seconds", limits=Limits())
async def without_a_deadline_a_frozen_engine_fails_its_caller_in_the_end(limits):
    waiting = (await frozen(limits)).ask(20, 1)
    await asyncio.sleep(400)
    assert waiting.done() and isinstance(waiting.exception(), EngineError)


@shows("stall_seconds_per_token", removed=0, limits=Limits())
async def without_a_deadline_a_long_state_on_a_slow_engine_is_no_stall(limits):
    rig = Rig(ScriptedEngine(), limits)
    rig.engine.seconds = 3600
    [asked] = await asyncio.gather(rig.ask(30_000), return_exceptions=True)
    assert not isinstance(asked, EngineError)


@pytest.mark.parametrize("limit", [field.name for field in dataclasses.fields(Limits)])
def test_each_limit_is_what_makes_its_scenario_hold(limit):
    scenario, with_it, without_it = SCENARIOS[limit]
    simulated(scenario)(with_it)
    with pytest.raises(AssertionError):
        simulated(scenario)(without_it)
