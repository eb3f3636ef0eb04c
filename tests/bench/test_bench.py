"""The load generator. tests/e2e runs it against real clusters."""

import asyncio
import heapq
import json
import random
from itertools import takewhile
from operator import eq

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sayso import SaysoError
from sayso.bench.load import Sample, ServerUnderLoad, closed_loop, open_loop
from sayso.bench.report import Ruler, summarise
from sayso.bench.runs import Benchmark, search
from sayso.bench.workloads import WORKLOADS, Shape, generate, word_count

SHAPE = Shape(states=4, min_words=50, max_words=400)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_is_valid_seeded_and_never_repeats_a_prompt(workload, make_request):
    items = list(generate(workload, SHAPE, "a", 40))
    assert items == list(generate(workload, SHAPE, "a", 40)) != list(generate(workload, SHAPE, "b", 40))
    prompts = [(item.state, json.dumps(question)) for item in items for question in item.questions.values()]
    assert len(set(prompts)) == len(prompts)
    assert all(make_request(item.state, item.questions).questions for item in items)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_requests_known_words_are_those_that_an_earlier_state_began_with(workload):
    earlier = []
    for item in generate(workload, SHAPE, "a", 40):
        words = item.state.split()
        shared = max((sum(takewhile(bool, map(eq, words, other))) for other in earlier), default=0)
        # Unrelated states may share a word or two by chance.
        assert item.known_words <= shared <= item.known_words + 2
        assert item.known_words <= word_count(item.state)
        earlier.append(words)


def test_the_report_follows_from_the_samples():
    samples = [Sample(2, 10 * (i % 2), i / 1000, None, "", 100, 90, 0, "ab"[i > 75]) for i in range(1, 101)]
    report = summarise(samples, 4.0, Ruler(20, 1), rate=None, concurrency=1)
    assert (report.p50_ms, report.p95_ms, report.p99_ms) == pytest.approx((50, 95, 99))
    assert (report.questions_per_second, report.imbalance) == (50, 1.5)
    assert report.work_ratio == pytest.approx(90 / ((100 + 70) / 2))

    report = summarise([*samples, Sample(2, 0, 9.0, "529")], 4.0, Ruler(20, 1), rate=None, concurrency=1)
    assert (report.errors, report.questions_per_second, report.work_ratio) == ({"529": 1}, 50, None)


def queue(servers, service):
    """`Benchmark.run` against so many simulated servers, which each take `service` seconds for a request."""

    async def run(*, rate=None, concurrency=None, at_least=0):
        draw, now, free, waits = random.Random(rate), 0.0, [0.0] * servers, []
        for index in range(count := max(200, at_least)):
            if rate:
                now += draw.expovariate(rate)
            elif index >= concurrency:
                now = waits[index - concurrency][1]
            heapq.heappush(free, end := max(now, heapq.heappop(free)) + service)
            waits.append((now, end))
        samples = [Sample(1, 0, end - began) for began, end in waits[:count]]
        return summarise(samples, max(free), None, rate=rate, concurrency=concurrency)

    return run


@pytest.mark.parametrize(
    ("servers", "service", "p99_ms", "least"), [(1, 0.01, 300, 85), (1, 0.01, 80, 60), (200, 0.1, 300, 1500)]
)
async def test_the_search_finds_a_rate_that_holds_in_a_long_run(servers, service, p99_ms, least):
    run = queue(servers, service)
    best = await search(run, 16, p99_ms)
    assert least <= best < servers / service
    assert (await run(rate=best, at_least=50_000)).p99_ms <= 1.25 * p99_ms


async def test_the_search_gives_up_on_a_p99_below_one_request_s_time():
    run, reports = queue(1, 0.01), []

    async def recorded(**load):
        reports.append(await run(**load))
        return reports[-1]

    best = await search(recorded, 16, 5)
    assert (best, len(reports)) == (None, 6)


async def serve(handler):
    app = web.Application()
    app.router.add_post("/v1/systemone", handler)
    return TestServer(app, host="127.0.0.1")


@pytest.mark.parametrize(("is_open", "most"), [(True, 12), (False, 3)])
async def test_an_open_loop_does_not_wait_for_answers_and_a_closed_one_does(is_open, most):
    waiting, peak, full = 0, 0, asyncio.Event()

    async def handler(request):
        nonlocal waiting, peak
        waiting += 1
        peak = max(peak, waiting)
        if waiting == most:
            full.set()
        await full.wait()
        waiting -= 1
        return web.json_response({"answers": (await request.json())["questions"]})

    items = generate("unique", SHAPE, "a", 12)
    async with await serve(handler) as server, ServerUnderLoad(str(server.make_url("")), "m", None, 30) as target:
        run = (
            open_loop(target, items, 500, "a", lambda: None) if is_open else closed_loop(target, items, 3, lambda: None)
        )
        assert [sample.error for sample in await run] == [None] * 12
    assert peak == most


@pytest.mark.parametrize(
    ("status", "text", "reason"),
    [
        (200, '{"answers": {}}', "not those of the questions"),
        (200, "<html>", "not a System One response"),
        (401, '{"detail": {"message": "No key."}}', "401: No key."),
    ],
)
async def test_a_server_that_cannot_answer_ends_the_warm_up_with_the_reason(status, text, reason):
    async def handler(_):
        return web.Response(status=status, text=text)

    async with await serve(handler) as server, ServerUnderLoad(str(server.make_url("")), "m", None, 30) as target:
        with pytest.raises(SaysoError, match=reason):
            await Benchmark(target, "unique", SHAPE, 1, 0, lambda *_: None).warm_up(1, 1)
