import asyncio

from sayso.client import pacing


async def test_requests_in_flight_grow_with_the_replicas():
    pace, running, most = pacing.Pace(None), set(), 0

    async def ask(row):
        nonlocal most
        async with pace.turn():
            running.add(row)
            most = max(most, len(running))
            await asyncio.sleep(0.02 * (1 + row % 3))
            running.remove(row)
        pace.answered(f"replica {row % 2}")

    await asyncio.gather(*map(ask, range(1000)))
    assert pacing.PER_REPLICA < most <= 2 * pacing.PER_REPLICA
