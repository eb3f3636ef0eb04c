"""From 16 replicas on real Ray to 1,000 simulated ones, and what each part of the cluster costs on the way."""

import asyncio
import dataclasses
import math
import os
import time
import timeit
from collections import Counter
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks import page, systems
from benchmarks.instant import CachingEngine
from benchmarks.setup import Setup, log
from benchmarks.simulate import Outcome, arrival_rate, make_items, make_jobs, p95, simulate
from sayso.bench.load import ServerUnderLoad, open_loop
from sayso.bench.runs import measure_ruler
from sayso.runtime.scheduler.meters import Load
from sayso.server.rates import REPORT_SECONDS, Rates, Totals
from sayso_cluster.gateway import roster
from sayso_cluster.gateway.ledger import Ledger, Ticket
from tests.commands import Server

REPLICAS, GATEWAYS, LOAD, VISITS = 16, 2, 0.4, 10
WORKLOADS = ("revisit", "skewed")
SIZES = (16, 128, 1000)
REPLICAS_PER_GATEWAY = 4
RATED_KEYS = 100
_KEY, _IDLE_SECONDS = "bench", 10
_PROCESSES = {
    "the gateways": "ServeReplica:sayso:gateway",
    "the replicas": "ServeReplica:sayso:engine",
    "Serve's controller": "ray::ServeController",
    "Ray's GCS": "gcs/gcs_server",
    "the rates' totals": "ray::RateTotals",
}
_COLUMNS = {"work_ratio": ".2f", "imbalance": ".2f", "p50_ms": ",.0f", "p95_ms": ",.0f"}
_HEADINGS = ("work ratio", "imbalance", "p50, ms", "p95, ms")


def _cpu_seconds(server: Server) -> Counter[str]:
    return Counter({name: sum(sum(p.cpu_times()[:2]) for p in server.named(t)) for name, t in _PROCESSES.items()})


async def _offer(server: Server, workload: str, rate: float) -> Outcome:
    items = list(make_items(workload, REPLICAS, 0, VISITS))
    async with ServerUnderLoad(server.url, systems.MODEL_NAME, _KEY, 300) as target:
        ruler = await measure_ruler(target)
        # With this seed, the requests come at the same moments as in the simulator's first run.
        samples = await open_loop(target, items, rate, "arrivals 0", lambda: None)
    if failed := next((sample for sample in samples if sample.error), None):
        raise SystemExit(failed.reason)
    assert ruler
    computed, times = Counter[str | None](), [1000 * sample.seconds for sample in samples]
    for sample in samples:
        computed[sample.replica] += sample.computed_tokens or 0
    work, busiest = computed.total() / sum(map(ruler.floor, samples)), max(computed.values()) / computed.total()
    return Outcome(work, math.nan, busiest * REPLICAS, median(times), p95(times))


def _ranges(runs: list[Outcome]) -> list[str]:
    values = {name: [getattr(run, name) for run in runs] for name in _COLUMNS}
    return [f"{min(values[name]):{form}} to {max(values[name]):{form}}" for name, form in _COLUMNS.items()]


def _medians(runs: list[Outcome]) -> list[str]:
    return [f"{median(getattr(run, name) for run in runs):{form}}" for name, form in _COLUMNS.items()]


def real(setup: Setup) -> str:
    jobs, speed, rows = {name: make_jobs(name, REPLICAS, 0, VISITS) for name in WORKLOADS}, CachingEngine.speed, []
    sizes = {"replicas": REPLICAS, "gateways": GATEWAYS, "max_gateways": GATEWAYS, "gpus_per_replica": 0}
    with (
        mock.patch.dict(os.environ, SAYSO_API_KEYS=f"{_KEY} rate=1000"),
        systems.variant("caching", setup.model("attention"), **sizes) as server,
    ):
        began, at_start = time.monotonic(), _cpu_seconds(server)
        measured = {}
        for workload in WORKLOADS:
            log(f"{REPLICAS} replicas: {workload}")
            rate = arrival_rate(jobs[workload], REPLICAS, LOAD, speed)
            measured[workload] = asyncio.run(_offer(server, workload, rate))
        seconds, at_end = time.monotonic() - began, _cpu_seconds(server)
        time.sleep(_IDLE_SECONDS)
        busy, idle = at_end - at_start, _cpu_seconds(server) - at_end
    for workload, each in jobs.items():
        runs = [
            simulate(each, REPLICAS, LOAD, seed, by_state=True, gateways=GATEWAYS, speed=speed) for seed in range(9)
        ]
        rows += [(f"`{workload}` on Ray", *_medians([measured[workload]])), ("simulated, 9 seeds", *_ranges(runs))]
    requests = sum(map(len, jobs.values()))
    at_rest = {name: idle[name] / _IDLE_SECONDS for name in _PROCESSES}
    # A part that does nothing for a request may come out just below 0.
    more = {name: max(0, busy[name] - at_rest[name] * seconds) / requests for name in _PROCESSES}
    costs = [
        ("share of a core, at rest", *(f"{share:.1%}" for share in at_rest.values())),
        ("ms more for a request", *(f"{1000 * each:.1f}" for each in more.values())),
    ]
    method = (
        f"{REPLICAS} replicas paced to {speed:,} tokens a second, at {LOAD:.0%} load; {GATEWAYS} gateways; "
        f"{requests:,} requests in {seconds:.0f} s; one run"
    )
    tables = page.table(("workload", *_HEADINGS), rows), page.table(("CPU time of", *_PROCESSES), costs)
    return "\n\n".join([*tables, setup.describe(method=method)])


def _seconds(call: Callable[[], object]) -> float:
    """The least of several runs' CPU time leaves out what else the machine does."""
    return min(timeit.repeat(call, timer=time.process_time, number=50, repeat=7)) / 50


def _routing(replicas: int) -> float:
    """Runs the router's own method, with the roster and the ledger behind it."""
    from sayso_cluster.gateway.router import StateRouter

    running: Any = [SimpleNamespace(replica_id=SimpleNamespace(unique_id=f"{i:08x}")) for i in range(replicas)]
    roster.offer("model", [replica.replica_id.unique_id for replica in running])
    health, ledger, key = roster.Roster("model", mock.AsyncMock()), Ledger(), make_jobs("revisit", 1, 0, 1)[0].key
    request: Any = SimpleNamespace(routing_context=SimpleNamespace(), metadata=SimpleNamespace(_by_reference=True))

    async def route() -> None:
        ticket = Ticket(ledger, key, lambda offered: health.candidates((), offered))
        request.kwargs, request.created_at = {"ticket": ticket}, time.time()
        await StateRouter.choose_replicas(mock.sentinel.router, running, request)
        ticket.close()

    with asyncio.Runner() as runner:
        return _seconds(lambda: runner.run(route())) - _seconds(lambda: runner.run(asyncio.sleep(0)))


def _policy(replicas: int) -> float:
    from sayso_cluster import autoscaling

    context: Any = SimpleNamespace(
        aggregated_metrics={field.name: dict.fromkeys(range(replicas), 1.0) for field in dataclasses.fields(Load)},
        config=SimpleNamespace(target_ongoing_requests=8),
        policy_state={},
        total_queued_requests=0,
        **dict.fromkeys(("target_num_replicas", "current_num_replicas", "capacity_adjusted_max_replicas"), replicas),
    )
    with mock.patch("sayso_cluster.exporter.recorder", return_value=lambda *_: None):
        policy = autoscaling.Policy("model")
    return _seconds(lambda: policy(context))


def _totals(gateways: int) -> float:
    """Returns the share of a core that the totals' arithmetic takes, while every gateway sees every key."""
    rates, totals = Rates(), Totals()
    rates.hear(totals.add("0", rates.report(0), 0))
    for key in range(RATED_KEYS):
        rates.take((f"{key:032x}", 1000), 0)
    report = rates.report(0)
    for gateway in range(gateways):
        totals.add(str(gateway), report, 0)
    return _seconds(lambda: totals.add("0", report, 0)) * gateways / REPORT_SECONDS


def simulated(setup: Setup) -> str:
    rows, costs = [], []
    for replicas in SIZES:
        gateways = replicas // REPLICAS_PER_GATEWAY
        for workload in WORKLOADS:
            log(f"simulating {workload} on {replicas} replicas")
            jobs = make_jobs(workload, replicas, 0, VISITS)
            rate = arrival_rate(jobs, replicas, LOAD)
            run = simulate(jobs, replicas, LOAD, 0, by_state=True, gateways=gateways)
            rows.append((f"{replicas:,}", f"`{workload}`", f"{rate:,.0f}", gateways, *_medians([run])))
        times = f"{1000 * _routing(replicas):.2f}", f"{1000 * _policy(replicas):.2f}"
        costs.append((f"{replicas:,}", *times, f"{_totals(gateways):.1%}"))
    timed = ("replicas", "choosing one, ms", "the autoscaler's step, ms", f"adding {RATED_KEYS} keys' rates, of a core")
    tables = page.table(timed, costs), page.table(("replicas", "workload", "requests/s", "gateways", *_HEADINGS), rows)
    method = f"the first table is timed in one process, and the second is simulated at {LOAD:.0%} load, with one seed"
    return "\n\n".join([*tables, setup.describe(method=method)])
