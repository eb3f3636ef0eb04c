"""Routing by state against Ray's default rule: on two real replicas, and on many simulated ones."""

from statistics import median

from benchmarks import page, systems
from benchmarks.peers import Case, speed_ratio, warm_up, work_ratio
from benchmarks.setup import CONTEXT_LIMIT, Setup, log
from benchmarks.simulate import make_jobs, simulate

REVISIT = Case("revisit", 200, states=32)
# Each replica's cache, in vLLM's blocks for each state of the workload: enough for a little over half of the states
# beside the prompts that are running, and not for all. A state takes five or six.
BLOCKS_PER_STATE = 5
SIMULATED = (("revisit", [0.4]), ("preamble", [0.4]), ("growing", [0.4]), ("skewed", [0.1, 0.4]))


def real(setup: Setup) -> str:
    settings = {
        "engine": "vllm",
        "replicas": 2,
        "context_limit": CONTEXT_LIMIT,
        "engine_args": {"num_gpu_blocks_override": BLOCKS_PER_STATE * REVISIT.states * setup.scale},
        **({"gpus_per_replica": 0.5} if setup.gpus == 1 else {}),
    }
    results = []
    for name in ("sayso", "ray-router"):
        log(f"two replicas: {name}")
        with systems.variant(name, setup.model("hybrid"), **settings) as server:
            system = systems.over_http(server)
            warm_up(setup, system)
            results += REVISIT.runs(setup, [system], concurrency=8)
    rows = [
        (
            router,
            f"{median(run.questions_per_second for run in runs):.1f}",
            f"{speed_ratio(runs, results[1]):.2f}×",
            work_ratio(runs, runs),
        )
        for router, runs in zip(("Sayso's", "Ray's default"), results, strict=True)
    ]
    headings = ("router", "questions/s", "against Ray's default", "work ratio")
    return f"{page.table(headings, rows)}\n\n{setup.describe('hybrid')}"


def simulated(setup: Setup) -> str:
    rows = []
    for workload, loads in SIMULATED:
        for count in (8, 64):
            log(f"simulating {workload} on {count} replicas")
            jobs = [make_jobs(workload, count, seed) for seed in range(setup.repeats)]
            for load in loads:
                rules = [
                    [simulate(each, count, load, seed, by_state=by_state) for seed, each in enumerate(jobs)]
                    for by_state in (True, False)
                ]
                ratios = [f"{median(run.work_ratio for run in runs):.2f}" for runs in rules]
                waits = [f"{median(run.p95_wait_ms for run in runs):,.0f}" for runs in rules]
                imbalance = f"{median(run.imbalance for run in rules[0]):.2f}"
                rows.append((f"`{workload}`", count, f"{load:.0%}", *ratios, *waits, imbalance))
    headings = ("workload", "replicas", "load", "work ratio", "Ray's", "p95 wait, ms", "Ray's", "imbalance")
    return f"{page.table(headings, rows)}\n\n*Medians of {setup.repeats} seeds.*"
