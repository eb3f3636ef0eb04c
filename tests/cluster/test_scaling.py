"""The scaling rule, alone and over simulated queues."""

import heapq
import itertools
import random
from collections import deque
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from sayso.operation.settings import Settings
from sayso.runtime.scheduler import meters
from sayso.runtime.scheduler.meters import Backlog, Load
from sayso_cluster import scaling

TARGET = 4096
TOKENS_PER_SECOND = 15_000
IDLE = Load(0, 0, 0, 0)


def holding(tokens, requests=4, rate=TOKENS_PER_SECOND):
    return Load(tokens, requests, 1, rate)


@pytest.mark.parametrize(
    ("loads", "queued", "capacity", "expected"),
    [
        pytest.param([holding(TARGET)], 0, None, 1, id="at the target"),
        pytest.param([holding(2.5 * TARGET)], 0, None, 3, id="above it"),
        pytest.param([holding(40, requests=500)], 0, None, 1, id="many requests that are cached"),
        pytest.param([holding(TARGET)], 8, None, 3, id="the gateways' queues count"),
        pytest.param([holding(100 * TARGET)], 0, None, 5, id="a step is bounded"),
        pytest.param([holding(100 * TARGET)] * 8, 0, None, 16, id="or doubles"),
        pytest.param([IDLE] * 8, 0, None, 4, id="at most half leave at once"),
        pytest.param([holding(100, rate=9000)] * 4, 0, TOKENS_PER_SECOND, 4, id="fewer would be full"),
        pytest.param([holding(100, rate=7000)] * 4, 0, TOKENS_PER_SECOND, 3, id="fewer would do"),
        pytest.param([Load(0, 0.01, 0.01, 0)], 0, None, 1, id="the last one stays while it is used"),
        pytest.param([IDLE], 0, None, 0, id="and no longer"),
        pytest.param([IDLE], 0.01, None, 0, id="whatever health checks pass through the gateways' queues"),
    ],
)
def test_the_count_that_a_load_calls_for(loads, queued, capacity, expected):
    assert scaling.wanted(loads, queued, len(loads), TARGET, capacity) == expected


def test_the_backlog_is_a_mean_over_time(monkeypatch):
    now = 0.0
    monkeypatch.setattr(meters, "time", SimpleNamespace(monotonic=lambda: now))
    backlog = Backlog()
    read = backlog.meter()
    for tokens, expected in ((1000, Load(500, 0.5, 0.5, 25)), (100, Load(50, 0.5, 0.5, 25))):
        with backlog.holding(tokens):
            now += 2
            backlog.computed_tokens += 100
        now += 2
        assert read() == expected


def count(backlog, tokens):
    backlog.computed_tokens += tokens


def simulate(monkeypatch, demand, start, seed, seconds=3000):
    """The count of replicas every 10 s. `demand` is in replicas' worth of work; one takes a minute to start."""
    draw, now, order = random.Random(seed), 0.0, itertools.count()
    monkeypatch.setattr(meters, "time", SimpleNamespace(monotonic=lambda: now))
    replicas, running, starting = [], [], deque([0.0] * start)
    counts, capacity, arrival, calls = [], None, 0.0, deque(maxlen=60)
    for tick in range(0, seconds, 10):
        while starting and starting[0] <= tick:
            starting.popleft()
            backlog = Backlog()
            replicas.append({"backlog": backlog, "read": backlog.meter(), "free": now})
        while min(arrival, running[0][0] if running else arrival) < tick + 10:
            if running and running[0][0] <= arrival:
                now, _, request = heapq.heappop(running)
                request.close()
                continue
            now, tokens, request = arrival, draw.randint(500, 2500), ExitStack()
            replica = min(draw.choices(replicas, k=2), key=lambda replica: replica["free"])
            replica["free"] = max(replica["free"], now) + tokens / TOKENS_PER_SECOND
            request.enter_context(replica["backlog"].holding(tokens))
            request.callback(count, replica["backlog"], tokens)
            heapq.heappush(running, (replica["free"], next(order), request))
            arrival += draw.expovariate(demand * TOKENS_PER_SECOND / 1500)
        now = tick + 10
        loads, planned = [replica["read"]() for replica in replicas], len(replicas) + len(starting)
        capacity = scaling.capacity(loads, TARGET, capacity)
        calls.append(max(1, scaling.wanted(loads, 0, len(replicas), TARGET, capacity)))
        # Ray's delays, at the default settings.
        if len(calls) > 1 and min(calls[-1], calls[-2]) > planned:
            starting.extend([now + 60] * (calls[-1] - planned))
        elif len(calls) == calls.maxlen and max(calls) < planned:
            del replicas[calls[-1] :]
            calls.clear()
        counts.append(len(replicas))
    return counts


@pytest.mark.parametrize(("demand", "start"), [(0.3, 4), (0.95, 1), (1.1, 1), (1.9, 8), (3.2, 1)])
def test_a_steady_load_settles_on_a_steady_count_that_carries_it(monkeypatch, demand, start):
    counts = simulate(monkeypatch, demand, start, seed=0, seconds=5400)
    [settled] = set(counts[-180:])
    assert demand < settled <= 2 * demand + 1.5


@pytest.mark.parametrize(
    ("cores", "expected"),
    [([0.05], 1), ([0.6], 1), ([0.7], 2), ([1, 1], 4), ([3], 2), ([0.9, 0.2], 2), ([0.25, 0.25], 2), ([0.1] * 3, 1)],
)
def test_gateways_follow_their_use_of_the_cpu(cores, expected):
    assert scaling.wanted_gateways(cores) == expected


@pytest.mark.parametrize("start", [1, 20])
@pytest.mark.parametrize("demand", [0.1, 0.59, 0.61, 1.3, 2.5, 7])
def test_a_steady_demand_settles_on_a_count_of_gateways_that_carries_it(demand, start):
    counts = [start]
    for _ in range(10):
        counts.append(scaling.wanted_gateways([min(1, demand / counts[-1])] * counts[-1]))
    assert counts[-1] == counts[-2]
    assert demand / counts[-1] <= 0.6


@pytest.mark.parametrize(
    ("cores", "given", "bounds"),
    [(2, {}, (1, 1)), (32, {}, (1, 8)), (8, {"gateways": 3}, (3, 3)), (32, {"gateways": 2, "max_gateways": 2}, (2, 2))],
)
def test_gateways_autoscale_by_default_where_there_are_cores_for_more(monkeypatch, cores, given, bounds):
    from sayso_cluster import autoscaling

    monkeypatch.setattr(autoscaling.hardware, "cores", lambda: list(range(cores)))
    config = autoscaling.gateway_config(Settings(model="m", **given))
    assert (config["min_replicas"], config["max_replicas"]) == bounds
