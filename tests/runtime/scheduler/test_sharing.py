"""How tenants, priorities and requests of all sizes share an engine, in simulated time."""

import asyncio
from statistics import median

import pytest

from benchmarks.instant import PACED_TOKENS_A_SECOND, PacedEngine
from sayso.runtime.scheduler.limits import Limits
from sayso_cluster import scaling
from tests.clock import simulated
from tests.runtime.scheduler.rig import DEADLINE, SERVER, Rig
from tests.scripted import ScriptedEngine


@pytest.mark.parametrize("load", [3, 10])
@simulated
async def test_another_tenants_flood_fails_no_small_request_and_only_started_work_goes_ahead_of_one(load):
    rig, small = Rig(PacedEngine()), []
    flood = asyncio.ensure_future(rig.offer(load, 30, tenant="flood"))
    await asyncio.sleep(5)
    for _ in range(20):
        small.append(rig.ask(60, 1, tenant="quiet"))
        await asyncio.sleep(1.1)
    small = await asyncio.gather(*small)
    assert all(each.outcome and each.outcome.waited_seconds == 0 for each in small)
    assert max(each.seconds for each in small) < 1.2 * SERVER.running_seconds
    assert sum(each.tokens for each in await flood) > 0.9 * PACED_TOKENS_A_SECOND * 30


@simulated
async def test_a_flood_of_long_states_fails_no_small_request_of_its_own_tenant_or_another():
    rig = Rig(PacedEngine())
    await rig.ask()
    flood, *small = await asyncio.gather(
        rig.keep_asking(6, 30, 15_000), rig.keep_asking(2, 30, 60), rig.keep_asking(2, 30, 60, tenant="other")
    )
    assert all(each.outcome for asked in small for each in asked) and not all(each.outcome for each in flood)


@simulated
async def test_the_large_requests_of_several_tenants_together_leave_room_for_small_ones():
    rig = Rig(PacedEngine())
    await rig.ask()
    *floods, small = await asyncio.gather(
        *(rig.keep_asking(2, 40, 670, 400, tenant=tenant) for tenant in "abc"), rig.keep_asking(1, 40, 60, tenant="d")
    )
    assert all(each.outcome for each in small) and all(any(each.outcome for each in flood) for flood in floods)


@simulated
async def test_many_requests_about_one_long_cached_state_are_not_refused():
    rig = Rig(ScriptedEngine())
    await rig.ask(30_000, state=0)
    assert all(each.outcome for each in await asyncio.gather(*(rig.ask(30_000, 1, state=0) for _ in range(150))))


@simulated
async def test_a_large_low_priority_request_meets_its_deadline_beside_unbroken_live_requests():
    rig = Rig(ScriptedEngine())
    rig.engine.seconds = 0.3
    live = [asyncio.ensure_future(rig.keep_asking(1, 30))]
    await asyncio.sleep(1.05)
    live.append(asyncio.ensure_future(rig.keep_asking(1, 30)))
    asked = await rig.ask(questions=100, low_priority=True)
    assert asked.outcome and asked.seconds < DEADLINE


@simulated
async def test_tenants_that_both_flood_get_equal_shares_however_hard_each_floods():
    rig = Rig(PacedEngine())
    floods = await asyncio.gather(rig.offer(1, 40, tenant="a"), rig.offer(8, 40, tenant="b"))
    a, b = (sum(each.tokens for each in asked) for asked in floods)
    assert a == pytest.approx(b, rel=0.15)


@simulated
async def test_after_an_overload_nothing_is_refused_and_the_engine_is_not_suspect():
    rig = Rig(PacedEngine())
    await rig.offer(10, 10)
    assert all(each.outcome for each in await rig.offer(0.6, 20)) and rig.health == "ready"


@simulated
async def test_too_many_large_requests_do_not_slow_each_other_past_the_deadline():
    rig = Rig(PacedEngine())
    await rig.ask()
    answered = [each for each in await rig.keep_asking(8, 40, 670, 400) if each.outcome]
    assert max(each.seconds for each in answered) < DEADLINE
    assert sum(each.tokens for each in answered) > 0.9 * PACED_TOKENS_A_SECOND * 40


@simulated
async def test_large_requests_do_not_keep_the_cache_from_the_next_caller_until_they_end():
    rig = Rig(ScriptedEngine(snapshot_unit=16))
    rig.engine.cache_tokens, rig.engine.seconds = 2700, 0.1
    large = [rig.ask(questions=1000) for _ in range(2)]
    await asyncio.sleep(0.5)
    assert (await rig.ask(10, 1)).outcome and not any(task.done() for task in large)


@simulated
async def test_a_request_that_another_replica_has_refused_starts_at_once_or_not_at_all():
    rig = Rig(PacedEngine())
    assert (await rig.ask(is_overflow=True)).outcome
    for _ in range(12):
        rig.ask()
    late, fresh = await asyncio.gather(rig.ask(is_overflow=True), rig.ask())
    assert (late.outcome, late.seconds) == (None, 0) and fresh.outcome


@simulated
async def test_the_librarys_scheduler_waits_for_room_and_never_refuses():
    rig = Rig(PacedEngine(), Limits())
    asked = await asyncio.gather(*(rig.ask(6000) for _ in range(1000)))
    assert all(each.outcome for each in asked) and asked[-1].outcome.waited_seconds > 900


@simulated
async def test_an_evicted_state_costs_what_a_new_one_does():
    async def start_at_once(evicted):
        rig = Rig(ScriptedEngine(snapshot_unit=16))
        rig.engine.seconds = 0.1
        for state in range(20):
            await rig.ask(2000, 1, state=state)
        rig.engine.turnover += 1 if evicted else 0
        rig.engine.gate.clear()
        for state in range(20):
            rig.ask(2000, 1, state=state)
        await asyncio.sleep(0.05)
        return rig.engine.running

    assert await start_at_once(evicted=False) == 20
    assert await start_at_once(evicted=True) <= 5


@simulated
async def test_a_backfill_takes_the_spare_time_and_hardly_delays_live_requests():
    async def beside(clients, **fields):
        rig = Rig(PacedEngine())
        live, backfill = await asyncio.gather(rig.offer(0.3, 30), rig.keep_asking(clients, 30, **fields))
        return median(each.seconds for each in live), sum(each.tokens for each in backfill) / 30

    (alone, _), (beside_low, rate) = await beside(0), await beside(8, low_priority=True)
    beside_ordinary, _ = await beside(8)
    assert beside_low < alone + 0.15 < beside_ordinary / 2 and rate > 0.6 * PACED_TOKENS_A_SECOND


@simulated
async def test_a_backfill_gets_most_of_an_engine_beside_light_but_unbroken_live_requests():
    # Like a GPU, this engine takes as long for a batch as for one prompt.
    rig = Rig(ScriptedEngine())
    rig.engine.seconds = 0.02
    # The two clients are out of step, so one of them always has a request in the engine.
    live = [asyncio.ensure_future(rig.keep_asking(1, 6, 20, 1))]
    await asyncio.sleep(0.11)
    live.append(asyncio.ensure_future(rig.keep_asking(1, 6, 20, 1)))
    low, *_ = await asyncio.gather(rig.keep_asking(1, 5, low_priority=True), *live)
    assert all(each.outcome for each in low) and len(low) > 100


@simulated
async def test_a_backfill_gets_next_to_nothing_while_live_requests_overload_the_engine():
    rig = Rig(PacedEngine())
    flood = asyncio.ensure_future(rig.offer(3, 20))
    await asyncio.sleep(3)
    backfill = await rig.keep_asking(2, 15, low_priority=True)
    assert sum(each.tokens for each in backfill) < 0.05 * PACED_TOKENS_A_SECOND * 15
    await flood


@simulated
async def test_a_backfill_keeps_its_replica_and_calls_for_no_other():
    rig = Rig(PacedEngine())
    read = rig.scheduler.backlog.meter()
    await rig.keep_asking(16, 10, low_priority=True)
    load = read()
    assert (load.tokens, load.requests, load.busy, load.tokens_per_second) == (0, 0, 0, 0)
    assert scaling.wanted([load], 0, 1, 4096, None) == 1
    await rig.keep_asking(4, 10)
    assert read().tokens == pytest.approx(4 * 750, rel=0.1)
