"""A replica under overload, beside a backfill and with a stalled engine, in simulated time."""

import asyncio
import dataclasses
import random
import subprocess
import sys
import time
from contextlib import closing, suppress
from statistics import median

import psutil
import pytest

from benchmarks.instant import PACED_TOKENS_A_SECOND, PacedEngine
from sayso import EngineError, metrics
from sayso.errors import OverloadedError
from sayso.replica.pipeline import Pipeline
from sayso.replica.service import Service
from sayso.settings import Settings
from tests import samples
from tests.clock import simulated
from tests.commands import alive
from tests.helm.chart import eventually
from tests.scripted import ScriptedEngine

DEADLINE = 8
SETTINGS = Settings(model="unused", deadline_seconds=DEADLINE, repeat_cache_mib=0)


@pytest.fixture
def serve(checkpoint):
    return lambda engine: closing(Service(Pipeline(checkpoint, engine, SETTINGS), "r", SETTINGS, metrics.discard))


@pytest.fixture
def ask(make_request):
    draw = random.Random(0)

    async def ask(service, questions=2, **fields):
        """The seconds taken, and the tokens that were computed: none for a refusal."""
        state = samples.words(draw.randint(200, 1000), draw.random())
        request = make_request(state, samples.short_questions(questions, 0))
        began, tokens = time.monotonic(), 0
        with suppress(OverloadedError):
            tokens = (await service.decide(dataclasses.replace(request, **fields))).usage.computed_tokens
        return time.monotonic() - began, tokens

    return ask


async def offer(ask, service, load, seconds):
    """A request has about 750 tokens."""
    draw, tasks, end = random.Random(1), [], time.monotonic() + seconds
    while time.monotonic() < end:
        tasks.append(asyncio.create_task(ask(service)))
        await asyncio.sleep(draw.expovariate(load * PACED_TOKENS_A_SECOND / 750))
    return await asyncio.gather(*tasks)


@pytest.mark.parametrize("load", [3, 10])
@simulated
async def test_an_overloaded_engine_works_only_for_answers_that_meet_their_deadline(serve, ask, load):
    with serve(PacedEngine()) as service:
        began = time.monotonic()
        outcomes = await offer(ask, service, load, 30)
        assert sum(tokens for _, tokens in outcomes) > 0.95 * PACED_TOKENS_A_SECOND * (time.monotonic() - began)
        assert max(seconds for seconds, _ in outcomes) < DEADLINE
        assert median(seconds for seconds, tokens in outcomes if not tokens) == 0
        assert all(tokens for _, tokens in await offer(ask, service, 0.6, 20))
        assert not service.is_late()


@simulated
async def test_a_low_priority_backfill_takes_the_spare_time_and_hardly_delays_live_requests(serve, ask):
    async def live_wait(service, workers, **fields):
        done = []

        async def work():
            while True:
                done.append((await ask(service, **fields))[1])
                await asyncio.sleep(0 if done[-1] else 1)

        backfill = [asyncio.create_task(work()) for _ in range(workers)]
        outcomes = await offer(ask, service, 0.3, 30)
        for task in backfill:
            task.cancel()
        await asyncio.sleep(5)
        return median(seconds for seconds, _ in outcomes), sum(done) / 30 / PACED_TOKENS_A_SECOND

    with serve(PacedEngine()) as service:
        alone, _ = await live_wait(service, 0)
        beside_low, share = await live_wait(service, 8, low_priority=True)
        beside_ordinary, _ = await live_wait(service, 8)
    assert beside_low < alone + 0.15 < beside_ordinary / 2 and share > 0.5


@pytest.mark.parametrize(("low_priority", "longest"), [(True, 0.4), (False, 3)])
@simulated
async def test_large_requests_do_not_shut_a_small_one_out(serve, ask, low_priority, longest):
    with serve(PacedEngine()) as service:
        await ask(service)
        large = [asyncio.create_task(ask(service, 500, low_priority=low_priority)) for _ in range(3)]
        await asyncio.sleep(0.5)
        seconds, tokens = await ask(service)
        assert tokens and seconds < longest and not large[0].done()
        assert (await asyncio.gather(*large))[0][1] > 3 * PACED_TOKENS_A_SECOND


@pytest.mark.parametrize("callers_leave", [False, True])
@simulated
async def test_an_engine_with_work_and_no_progress_is_late_and_then_unhealthy(serve, ask, callers_leave):
    with serve(engine := ScriptedEngine()) as service:
        await ask(service)
        await asyncio.sleep(600)
        assert await service.describe() and not service.is_late()

        engine.gate.clear()
        waiting = asyncio.create_task(ask(service))
        await asyncio.sleep(3)
        assert await service.describe() and service.is_late()
        if callers_leave:
            waiting.cancel()
        await asyncio.sleep(1)
        assert service.is_late()
        await asyncio.sleep(13)
        for refused in (service.describe(), ask(service)):
            with pytest.raises(EngineError, match="work and no answer"):
                await refused

        engine.gate.set()
        await asyncio.sleep(2)
        assert await service.describe() and not service.is_late()


def test_an_engines_processes_end_when_their_replica_is_killed():
    program = """
import psutil, time
from sayso.engines.vllm.reaper import Reaper
reaper = Reaper([psutil.Popen(["sleep", "600"])])
print(flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as replica:
        replica.stdout.readline()
        children = psutil.Process(replica.pid).children()
        replica.kill()
    assert len(children) == 2
    eventually(lambda: not alive(children), lambda: alive(children))
