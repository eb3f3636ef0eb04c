"""What the cluster adds to an engine: latency against an empty Serve application, and memory over time."""

import asyncio
import time
from contextlib import ExitStack
from statistics import median

from benchmarks import page, systems
from benchmarks.setup import Setup, log
from sayso.tools.bench.load import Target, closed_loop
from sayso.tools.bench.workloads import Shape, generate
from tests import releases
from tests.commands import Server, alive

# 4 KB of state, new in every request, and 8 questions.
SHAPE = Shape(8, min_words=800, max_words=800)
LATENCY_REQUESTS = 300
# Many short turns, so that both applications meet the same noise.
TURNS = 10
THROUGHPUT_REQUESTS = 500
MEMORY_REQUESTS = 20_000
MEMORY_STEPS = 5
# Small enough to be full within the first step.
REPEAT_CACHE_MIB = 4
SETTINGS = {"replicas": 2, "gpus_per_replica": 0, "cpus_per_replica": 1, "repeat_cache_mib": REPEAT_CACHE_MIB}


def _load(server: Server, seed: str, count: int, concurrency: int) -> tuple[list[float], float]:
    """Each request's seconds, and requests a second."""

    async def run() -> tuple[list[float], float]:
        items = list(generate("unique", SHAPE, seed, count))
        async with Target(server.url, systems.MODEL_NAME, None, 60) as target:
            began = time.perf_counter()
            samples = await closed_loop(target, items, concurrency, lambda: None)
            rate = count / (time.perf_counter() - began)
        # The empty application's 200 has no answers in it.
        if failed := next((sample for sample in samples if sample.error not in (None, "malformed")), None):
            raise SystemExit(failed.reason)
        return [sample.seconds for sample in samples], rate

    return asyncio.run(run())


def _compare(setup: Setup, servers: list[Server]) -> list[str]:
    p50s, rates = [[], []], [[], []]
    for server in servers:
        _load(server, "warm-up", 200, 4)
    for run in range(setup.repeats):
        seconds = [[], []]
        for turn in range(TURNS):
            for index, server in enumerate(servers):
                seconds[index] += _load(server, f"{run} {turn}", LATENCY_REQUESTS // TURNS, 1)[0]
        for index, server in enumerate(servers):
            p50s[index].append(1000 * median(seconds[index]))
            rates[index].append(_load(server, f"rate {run}", THROUGHPUT_REQUESTS, 16)[1])
    ratio = median(ours / empty for ours, empty in zip(*p50s, strict=True))
    return [*(f"{median(each):.1f}" for each in p50s), f"{ratio:.2f}×", *(f"{median(each):.0f}" for each in rates)]


def _memory(server: Server) -> str:
    processes = [p for p in alive(server.descendants()) if "ServeReplica:" in " ".join(p.cmdline())]
    step, sizes = MEMORY_REQUESTS // MEMORY_STEPS, []
    for index in range(MEMORY_STEPS + 1):
        _load(server, f"memory {index}", step, 16)
        sizes.append(f"{sum(process.memory_info().rss for process in processes) / 2**20:,.0f}")
        log(f"  {sizes[-1]} MiB")
    counts = [f"{step * (index + 1):,}" for index in range(len(sizes))]
    return page.table(("after so many requests", *counts), [("the gateway and both replicas, resident MiB", *sizes)])


def measure(setup: Setup) -> str:
    model, rows, memory = releases.download(), [], ""
    for mode, haproxy in (("default", False), ("HAProxy", True)):
        log(f"Ray's {mode} mode")
        with ExitStack() as stack:
            starts = (systems.variant(name, model, haproxy=haproxy, **SETTINGS) for name in ("instant", "empty"))
            servers = [stack.enter_context(start) for start in starts]
            rows.append((mode, *_compare(setup, servers)))
            log(f"  {rows[-1]}")
            if haproxy:
                memory = _memory(servers[0])
    headings = ("Ray's mode", "p50, ms", "the empty app's", "ratio", "requests/s", "the empty app's")
    return f"{page.table(headings, rows)}\n\n{memory}\n\n{setup.describe()}"
