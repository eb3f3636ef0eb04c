"""Overload, a backfill and `sayso batch`, on two replicas whose engines are paced like GPUs and take no core."""

import asyncio
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median, quantiles
from unittest import mock

import psutil

from benchmarks import page, systems
from benchmarks.instant import PACED_TOKENS_A_SECOND
from benchmarks.setup import Setup, log
from sayso import Client
from sayso.bench.load import Sample, ServerUnderLoad, closed_loop, open_loop
from sayso.bench.workloads import Item, Shape, generate
from sayso.data import batch
from sayso.data.jobs import PinnedDecider
from sayso.data.tables.table import Table
from tests.commands import Server, alive

DEADLINE = 8
SECONDS = 60
SHAPE = Shape(questions=4)
LIVE, OTHER, LOW = "live", "other", "low"


@contextmanager
def _cluster(setup: Setup, haproxy: bool) -> Iterator[Server]:
    with (
        mock.patch.dict(os.environ, SAYSO_API_KEYS=f"{LIVE},{OTHER},{LOW} priority=low"),
        systems.variant(
            "paced", setup.model("hybrid"), replicas=2, deadline_seconds=DEADLINE, haproxy=haproxy
        ) as server,
    ):
        yield server


def _items(seed: str, count: float) -> Iterator[Item]:
    return iter(generate("unique", SHAPE, seed, round(count)))


def _target(server: Server, key: str = LIVE) -> ServerUnderLoad:
    return ServerUnderLoad(server.url, systems.MODEL_NAME, key, 60)


async def _capacity(server: Server, items: list[Item]) -> float:
    async with _target(server) as target:
        began = time.perf_counter()
        samples = await closed_loop(target, items, 16, lambda: None)
    return sum(not sample.error for sample in samples) / (time.perf_counter() - began)


async def _offered(server: Server, rate: float, seconds: float, seed: str) -> tuple[list[Sample], float]:
    async with _target(server) as target:
        began = time.perf_counter()
        samples = await open_loop(target, _items(seed, rate * seconds), rate, seed, lambda: None)
    return samples, time.perf_counter() - began


def _resident(server: Server) -> int:
    ours = [p for p in alive(server.descendants()) if any(n in p.cmdline()[0] for n in ("ServeReplica", "Proxy"))]
    return sum(psutil.Process(process.pid).memory_info().rss for process in ours) // 2**20


async def _small_requests(server: Server) -> list[Sample]:
    """Another tenant sends twenty of them, from the middle of the flood."""
    await asyncio.sleep(SECONDS / 4)
    items = generate("unique", Shape(1, min_words=50, max_words=50), "small", 20)
    async with _target(server, OTHER) as target:
        return await open_loop(target, iter(items), 20 / (SECONDS / 2), "small", lambda: None)


async def _overloaded(server: Server, capacity: float) -> dict[str, object]:
    other_tenant = asyncio.create_task(_small_requests(server))
    load = asyncio.create_task(_offered(server, 3 * capacity, SECONDS, "overload"))
    checks, memory = [], []
    while not load.done():
        began = time.perf_counter()
        checks.append(((await asyncio.to_thread(server.get, "/health")).status_code, time.perf_counter() - began))
        memory.append(await asyncio.to_thread(_resident, server))
        await asyncio.sleep(1)
    samples, seconds = await load
    answered, refused = ([s.seconds for s in samples if s.error == error] for error in (None, "529"))
    healthy, slowest = sum(status == 200 for status, _ in checks), max(taken for _, taken in checks)
    small = await other_tenant
    waits = [sample.seconds for sample in small]
    rows = [
        ("capacity, at 16 in flight", f"{capacity:.1f} requests/s"),
        (f"goodput at 3× that for {SECONDS} s", f"{len(answered) / seconds / capacity:.0%} of it"),
        (
            f"the answers' p50 and longest; the deadline is {DEADLINE} s",
            f"{median(answered):.1f} s, {max(answered):.1f} s",
        ),
        ("the 529s' p50 and longest", f"{median(refused):.2f} s, {max(refused):.1f} s"),
        ("other failures", len(samples) - len(answered) - len(refused)),
        (
            "another tenant's small requests",
            f"{sum(bool(s.error) for s in small)} of {len(small)} failed; p50 {median(waits):.1f} s, "
            f"longest {max(waits):.1f} s",
        ),
        ("`/health`", f"{healthy} of {len(checks)} answered, the slowest in {slowest:.2f} s"),
        ("resident MiB, after each quarter", ", ".join(f"{memory[len(memory) * q // 4 - 1]:,}" for q in (1, 2, 3, 4))),
    ]
    return dict(rows)


async def _beside_backfill(server: Server, capacity: float) -> str:
    rows = []
    for name, key in (("none", None), ("a low-priority key", LOW), ("an ordinary key", OTHER)):
        log(f"  backfill: {name}")
        done: list[None] = []
        async with _target(server, key or OTHER) as target:
            items = _items(f"backfill {name}", 100_000 if key else 0)

            async def work(
                target: ServerUnderLoad = target, items: Iterator[Item] = items, done: list[None] = done
            ) -> None:
                for item in items:
                    if (await target.send(item)).error:
                        await asyncio.sleep(1)
                    else:
                        done.append(None)

            backfill = asyncio.gather(*(work() for _ in range(16)))
            samples, seconds = await _offered(server, 0.3 * capacity, SECONDS / 2, f"live {name}")
            backfill.cancel()
            with suppress(asyncio.CancelledError):
                await backfill
        times = [1000 * sample.seconds for sample in samples if not sample.error]
        p95 = quantiles(times, n=20)[-1]
        rows.append(
            (
                name,
                f"{median(times):,.0f}",
                f"{p95:,.0f}",
                len(samples) - len(times),
                f"{len(done) / seconds / capacity:.0%}",
            )
        )
    headings = (
        "backfill, beside live traffic at 30%",
        "live p50, ms",
        "p95",
        "failed",
        "the backfill's share of capacity",
    )
    return page.table(headings, rows)


def _batch(server: Server, items: list[Item]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "rows.jsonl")
        source.write_text("".join(json.dumps({"text": item.state}) + "\n" for item in items))
        began = time.perf_counter()
        path = Path(folder, "out.csv")
        prepared = batch.Batch(Table(source), items[0].questions, ["text"], [])
        # Another tenant, which finds nothing in the caches.
        with Client(server.url, model=systems.MODEL_NAME, key=OTHER) as client:
            failed = batch.write(prepared, PinnedDecider.of(client), path)
        return (len(items) - failed) / (time.perf_counter() - began)


def measure(setup: Setup) -> str:
    items, overloads = list(_items("capacity", 300)), []
    for haproxy in (False, True):
        with _cluster(setup, haproxy) as server:
            asyncio.run(_capacity(server, list(_items("warm-up", 16))))
            capacity = asyncio.run(_capacity(server, items))
            overloads.append(asyncio.run(_overloaded(server, capacity)))
            log(f"  {overloads[-1]}")
            if haproxy:
                batched = _batch(server, items)
                backfill = asyncio.run(_beside_backfill(server, capacity))
    rows = [(name, *(each[name] for each in overloads)) for name in overloads[0]]
    overload = page.table(("overload", "Ray's proxy", "HAProxy mode"), rows)
    speed = f"{PACED_TOKENS_A_SECOND:,} tokens/s in each engine; the backfill and the batch in HAProxy mode; one run"
    method = setup.describe(method=speed)
    ratio = f"`sayso batch` on the same {len(items)} states ran at {batched / capacity:.2f}× the rate of `sayso bench`."
    return "\n\n".join([overload, backfill, ratio, method])
