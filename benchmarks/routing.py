"""Routing by state against Ray's default rule: on two real replicas, and on many simulated ones."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from unittest import mock

from benchmarks import page, ratios, systems
from benchmarks.cases import Asking, Case
from benchmarks.setup import CONTEXT_LIMIT, Setup, log
from benchmarks.simulate import make_jobs, simulate
from benchmarks.systems import System
from benchmarks.turns import Turns

# These requests hold nearly every state's first visit.
REVISIT = Case("revisit", 200, states=32, concurrency=8)
# Each replica's cache, in vLLM's blocks for each state of the workload. A state takes about five, and running prompts
# up to a third of the cache, so one replica has room for two thirds of the states.
BLOCKS_PER_STATE = 5
SIMULATED = ("revisit", "preamble", "growing", "skewed")
REPLICAS, LOAD = 64, 0.4


@contextmanager
def _cluster(setup: Setup, router: str) -> Iterator[System]:
    log(f"two replicas: {router}")
    settings = {
        "engine": "vllm",
        "replicas": 2,
        "context_limit": CONTEXT_LIMIT,
        "engine_args": {"num_gpu_blocks_override": BLOCKS_PER_STATE * REVISIT.states * setup.scale},
        **({"gpus_per_replica": 0.5} if setup.gpus == 1 else {}),
    }
    # No worker process, as on a GPU. On a CPU, it and the scheduler spin while they wait, on the other replica's cores.
    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        systems.variant(router, setup.model("hybrid"), **settings) as server,
    ):
        yield systems.over_http(server)


def real(setup: Setup) -> str:
    turns = Turns(setup)
    with turns.start(_cluster(setup, "sayso")) as ours, turns.start(_cluster(setup, "ray-router")) as rays:
        ways = [Asking(setup, REVISIT, system) for system in (ours, rays)]
        [ratio] = ratios.compare(*ways)
    work = [f"{way.mean('computed_tokens') / way.mean('floor_tokens'):.2f}" for way in ways]
    found = f"Sayso's router is {ratio} as fast as Ray's default one, with a work ratio of {work[0]} against {work[1]}."
    return f"{found}\n\n{setup.describe('hybrid', ratios.METHOD)}"


def simulated(setup: Setup) -> str:
    rows = []
    for workload in SIMULATED:
        log(f"simulating {workload}")
        jobs = [make_jobs(workload, REPLICAS, seed) for seed in range(setup.repeats)]
        rules = [
            [simulate(each, REPLICAS, LOAD, seed, by_state=by_state) for seed, each in enumerate(jobs)]
            for by_state in (True, False)
        ]
        work = [f"{median(run.work_ratio for run in runs):.2f}" for runs in rules]
        waits = [f"{median(run.p95_wait_ms for run in runs):,.0f}" for runs in rules]
        rows.append((f"`{workload}`", *work, *waits, f"{median(run.imbalance for run in rules[0]):.2f}"))
    headings = ("workload", "work ratio", "Ray's", "p95 wait, ms", "Ray's", "imbalance")
    return (
        f"{page.table(headings, rows)}\n\n*{REPLICAS} replicas at {LOAD:.0%} load; medians of {setup.repeats} seeds.*"
    )
