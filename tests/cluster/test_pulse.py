"""Telling a stuck replica from a slow one, in simulated time."""

import asyncio

import pytest

from sayso_cluster.gateway.ledger import SHUN_SECONDS, Ledger
from sayso_cluster.gateway.pulse import Pulses
from tests.clock import simulated


async def frozen():
    await asyncio.sleep(3600)


async def late():
    return True


async def unreachable():
    raise ConnectionError


async def slow():
    await asyncio.sleep(1)
    return False


@pytest.mark.parametrize("fault", [frozen, late, unreachable])
@simulated
async def test_a_stuck_replica_is_shunned_until_it_is_well_and_a_slow_one_never(fault):
    ledger, replies = Ledger(asyncio.get_running_loop().time), {"a": fault, "b": slow}
    ledger.offered(set(replies))
    pulses = Pulses(ledger, lambda replica: replies[replica]())
    assert not any(map(pulses.is_stuck, replies))
    for seconds in (2.5, 5 * SHUN_SECONDS):
        await asyncio.sleep(seconds)
        assert list(map(pulses.is_stuck, replies)) == list(map(ledger.has_other, replies)) == [True, False]
    replies["a"] = slow
    await asyncio.sleep(5)
    assert not pulses.is_stuck("a") and ledger.has_other("b")
    ledger.offered({"b"})
    assert pulses.is_stuck("a")
