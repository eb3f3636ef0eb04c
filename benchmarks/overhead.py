"""What the cluster adds to an engine: latency against an empty Serve application, and memory over time."""

import asyncio
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks import page, ratios, systems
from benchmarks.setup import Setup, log
from sayso.bench.load import ServerUnderLoad, closed_loop
from sayso.bench.workloads import Shape, generate
from tests import releases
from tests.commands import Server

# 4 KB of state, new in every request, and 8 questions.
SHAPE = Shape(8, min_words=800, max_words=800)
# Turns are short, so that both applications meet the same noise.
LATENCY_REQUESTS, THROUGHPUT_REQUESTS = 30, 500
MEMORY_REQUESTS = 20_000
MEMORY_STEPS = 5
# Small enough to be full within the first step.
REPEAT_CACHE_MIB = 4
SETTINGS = {"replicas": 2, "gpus_per_replica": 0, "cpus_per_replica": 1, "repeat_cache_mib": REPEAT_CACHE_MIB}


def _load(server: Server, seed: str, count: int, concurrency: int) -> tuple[list[float], float]:
    """Each request's seconds, and requests a second."""

    async def run() -> tuple[list[float], float]:
        items = list(generate("unique", SHAPE, seed, count))
        async with ServerUnderLoad(server.url, systems.MODEL_NAME, None, 60) as target:
            began = time.perf_counter()
            samples = await closed_loop(target, items, concurrency, lambda: None)
            rate = count / (time.perf_counter() - began)
        # The empty application's 200 has no answers in it.
        if failed := next((sample for sample in samples if sample.error not in (None, "malformed")), None):
            raise SystemExit(failed.reason)
        return [sample.seconds for sample in samples], rate

    return asyncio.run(run())


def _latency(server: Server, piece: int) -> tuple[int, float]:
    """Counts each request of a turn at that turn's median."""
    return LATENCY_REQUESTS, LATENCY_REQUESTS * median(_load(server, str(piece), LATENCY_REQUESTS, 1)[0])


def _throughput(server: Server, piece: int) -> tuple[int, float]:
    return THROUGHPUT_REQUESTS, THROUGHPUT_REQUESTS / _load(server, f"rate {piece}", THROUGHPUT_REQUESTS, 16)[1]


def _compare(sayso: Server, empty: Server) -> list[object]:
    for server in (sayso, empty):
        _load(server, "warm-up", 200, 4)
    # The empty application goes first, so that the ratio says how many times as long Sayso takes.
    [latency] = ratios.compare(partial(_latency, empty), partial(_latency, sayso))
    rates = ratios.rates(partial(_throughput, sayso), partial(_throughput, empty))
    p50s = (f"{1000 / each:.1f}" for each in (latency.theirs, latency.ours))
    return [*p50s, latency, f"{latency.requests:,}", *(f"{rate:.0f}" for rate in rates)]


def _memory(server: Server) -> str:
    processes = server.named("ServeReplica:")
    step, sizes = MEMORY_REQUESTS // MEMORY_STEPS, []
    for index in range(MEMORY_STEPS + 1):
        _load(server, f"memory {index}", step, 16)
        sizes.append(f"{sum(process.memory_info().rss for process in processes) / 2**20:,.0f}")
        log(f"  {sizes[-1]} MiB")
    return (
        f"The gateway and both replicas hold {sizes[0]} MiB after {step:,} requests, and {sizes[-1]} MiB after "
        f"{step * len(sizes):,}."
    )


def measure(setup: Setup) -> str:
    model, rows, memory = releases.download(), [], ""
    for mode, haproxy in (("Ray's proxy", False), ("HAProxy", True)):
        log(mode)
        with ExitStack() as stack:
            starts = (systems.variant(name, model, haproxy=haproxy, **SETTINGS) for name in ("instant", "empty"))
            servers = [stack.enter_context(start) for start in starts]
            rows.append((mode, *_compare(*servers)))
            log(f"  {rows[-1]}")
            if haproxy:
                memory = _memory(servers[0])
    headings = ("in front", "p50, ms", "the empty app's", "ratio", "requests", "requests/s", "the empty app's")
    return f"{page.table(headings, rows)}\n\n{memory}\n\n{setup.describe(method=ratios.METHOD)}"
