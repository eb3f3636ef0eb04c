"""A key's rate across gateways, in a seeded simulation of the real arithmetic."""

import heapq
import itertools
import random

import pytest

from sayso.server.rates import REPORT_SECONDS, SILENCE_SECONDS, Rates, Report, Totals

# Each returns the gateway for a request, from their count, the request's number and its time.
WAYS = {
    "all at one": lambda count, number, at: 0,
    "in turn": lambda count, number, at: number % count,
    "moving": lambda count, number, at: int(at / 1.3) % count,
    "most at one": lambda count, number, at: number // 5 % count if number % 5 == 0 else 0,
}


def at_random(per_second, seconds, start=0):
    draw = random.Random(0)
    moments = itertools.accumulate((draw.expovariate(per_second) for _ in itertools.count()), initial=start)
    return list(itertools.takewhile(lambda at: at < start + seconds, moments))


def admitted(rate, moments, gateways, way="in turn", *, states=1, delay=0.02, silence=(0, 0), restarts=()):
    """Returns the time of each state that is let in. Messages take `delay`, and are held during `silence`.

    At each of `restarts`, the first gateway and the totals are replaced, because the actor ends with its maker.
    """
    draw, order, events, found = random.Random(1), itertools.count(), [], []
    rates, totals = [Rates(draw) for _ in range(gateways)], Totals()
    clocks = [draw.uniform(-1e5, 1e5) for _ in rates]

    def later(at, *call):
        heapq.heappush(events, (at, next(order), *call))

    def report(now, index):
        message = rates[index].report(now + clocks[index])
        later(silence[1] if silence[0] < now < silence[1] else now + delay, add, index, rates[index], message)

    def add(now, index, sender, message):
        later(now + delay, hear, index, sender, totals.add(str(id(sender)), message, now))

    def hear(now, index, sender, reply):
        sender.hear(reply)
        later(now + REPORT_SECONDS * draw.uniform(1, 1.05), report, index)

    def restart(now):
        nonlocal totals
        rates[0], totals = Rates(draw), Totals()

    def ask(now, index):
        for state in range(states):
            if rates[index].take(("tenant", rate), now + clocks[index], is_first=not state):
                break
            found.append(now)

    for index in range(gateways):
        later(draw.uniform(-2, -1), report, index)
    for at in restarts:
        later(at, restart)
    for number, at in enumerate(moments):
        later(at, ask, WAYS[way](gateways, number, at))
    while events[0][0] <= moments[-1]:
        at, _, function, *arguments = heapq.heappop(events)
        function(at, *arguments)
    return found


def per_second(found, start, end):
    return sum(start <= at < end for at in found) / (end - start)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("gateways", [2, 8])
@pytest.mark.parametrize(("rate", "offered"), [(0.5, 30), (1, 30), (2, 8), (2, 100), (40, 60), (40, 300)])
def test_a_key_that_asks_for_more_gets_its_rate(rate, offered, gateways, way):
    assert per_second(admitted(rate, at_random(offered, 60), gateways, way), 0, 60) == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("rate", "states"), [(1, 1), (2, 1), (50, 1), (50, 50)])
def test_a_key_within_its_rate_is_never_refused(rate, states, way):
    moments = [number * states / (0.95 * rate) for number in range(100)]
    assert len(admitted(rate, moments, 4, way, states=states)) == 100 * states


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("rate", "states", "offered"), [(2, 1024, 8), (50, 16, 30), (50, 1024, 4), (50, 1024, 100)])
def test_a_batchs_states_count(rate, states, offered, way):
    found = admitted(rate, at_random(offered, 60), 4, way, states=states)
    assert per_second(found, 0, 60) == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize("rate", [1, 2, 20])
@pytest.mark.parametrize("period", [1.05, 3, 7])
def test_bursts_at_every_gateway_get_no_more_than_the_rate_and_no_less_than_from_one_server(rate, period):
    moments = [at * period for at in range(int(120 / period)) for _ in range(8 * rate)]
    assert 0.8 * len(admitted(rate, moments, 1)) <= len(admitted(rate, moments, 8)) <= 1.2 * 120 * rate


@pytest.mark.parametrize(("rate", "states"), [(2, 1), (20, 1), (20, 64)])
def test_a_flood_at_many_gateways_is_let_in_steadily_once_its_first_burst_is_paid_for(rate, states):
    found = admitted(rate, at_random(400, 100), 32, states=states)
    for start in (40, 60, 80):
        assert per_second(found, start, start + 20) == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize("rate", [0.5, 1, 30])
def test_a_lone_gateway_lets_in_just_what_a_server_without_a_cluster_does(rate):
    moments, alone = at_random(2 * rate, 30), Rates()
    assert admitted(rate, moments, 1) == [at for at in moments if not alone.take(("tenant", rate), at)]


@pytest.mark.parametrize("rate", [2, 20])
def test_the_rate_holds_over_a_slow_network_and_while_gateways_are_replaced(rate):
    for fault in ({"delay": 0.25}, {"restarts": range(10, 60, 15)}):
        assert per_second(admitted(rate, at_random(100, 60), 4, **fault), 0, 60) == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize(("way", "most"), [("all at one", 1.2), ("in turn", 1.2), ("most at one", 2)])
@pytest.mark.parametrize("rate", [2, 20])
def test_a_flood_stays_near_its_rate_through_a_silence(rate, way, most):
    found = admitted(rate, at_random(100, 110), 4, way, silence=(20, 80))
    assert 0.8 * rate <= per_second(found, 20, 80) <= most * rate
    assert per_second(found, 80, 110) == pytest.approx(rate, rel=0.2)


def test_a_silence_refuses_no_key_within_its_rate_and_leaves_no_debt():
    assert len(admitted(2, [at * 0.55 for at in range(100)], 4, "moving", silence=(10, 40))) == 100
    found = admitted(10, at_random(100, 80, start=10), 4, silence=(5, 70))
    assert per_second(found, 10, 70) == pytest.approx(4 * 10, rel=0.05)
    assert per_second(found, 70, 90) == pytest.approx(10, rel=0.2)


def test_the_totals_forget_gateways_and_keys_that_have_gone():
    totals, bucket = Totals(), ("tenant", 5.0)
    totals.add("gone", Report({bucket: (5, 1.0)}, {bucket: 40}), 0)
    reply = totals.add("stays", Report({}, {}), 0.5)
    assert (reply.full_in, reply.refused, reply.gateways) == ({bucket: 0.5}, {bucket: 40}, 2)
    reply = totals.add("stays", Report({}, {}), 2 * SILENCE_SECONDS)
    assert (reply.full_in, reply.refused, reply.gateways) == ({}, {}, 1)
