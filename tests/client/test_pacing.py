import asyncio

import pytest

from sayso.client import pacing
from tests.clock import simulated


@pytest.mark.parametrize(("seconds", "each"), [(1, pacing.PER_REPLICA), (0.02, pacing.QUICK_PER_REPLICA)])
@simulated
async def test_requests_in_flight_grow_with_the_replicas_and_further_if_those_are_quick(seconds, each):
    pace, running, most = pacing.Pace(None), set(), 0

    async def ask(row):
        nonlocal most
        async with pace.turn():
            running.add(row)
            most = max(most, len(running))
            await asyncio.sleep(seconds * (1 + row % 3))
            running.remove(row)
        pace.answered(f"replica {row % 2}")

    await asyncio.gather(*map(ask, range(2000)))
    assert each < most <= 2 * each
