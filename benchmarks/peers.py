"""Sayso beside plain offline vLLM and vLLM's own /v1/systemone: the same model, cores and requests, in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

from benchmarks import page, systems
from benchmarks.setup import Setup, log
from benchmarks.systems import Run
from benchmarks.turns import Load, measure
from sayso.tools.bench.workloads import Shape, generate

CONCURRENCY = 4


@dataclass(frozen=True, slots=True)
class Case:
    workload: str
    requests: int
    questions: int | None = None
    states: int = 4

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.questions}" if self.questions else self.workload

    def load(self, setup: Setup, repeat: int, longer: int) -> Load:
        shape, count = Shape(self.questions, self.states * setup.scale), self.requests * setup.scale * longer
        items = list(generate(self.workload, shape, f"{self.name} {repeat}", count))
        return Load(self.name, items, CONCURRENCY * setup.scale)


CASES = (
    Case("unique", 24, 1),
    Case("unique", 8, 8),
    Case("unique", 1, 64),
    Case("revisit", 16),
    Case("growing", 16),
    Case("preamble", 12),
    Case("skewed", 12, states=8),
    Case("wide", 4),
    Case("rubric", 32),
)


def speed_ratio(ours: Sequence[Run | None], theirs: Sequence[Run | None]) -> float | None:
    """The median over runs that had the same requests."""
    pairs = zip(ours, theirs, strict=True)
    ratios = [a.questions_per_second / b.questions_per_second for a, b in pairs if a and b]
    return median(ratios) if ratios else None


def work_ratio(runs: Sequence[Run], with_floors: Sequence[Run]) -> str:
    return (
        f"{median(run.computed_tokens / other.floor_tokens for run, other in zip(runs, with_floors, strict=True)):.2f}"
    )


def _compare(setup: Setup, kind: str, title: str) -> str:
    log(f"three systems on the {kind} model")
    model = setup.model(kind)
    # Sayso starts last, so that Ray's health checks never see a long suspension.
    starts = [partial(start, setup, model) for start in (systems.vllm_offline, systems.vllm_server, systems.sayso)]
    # The attention-only model is quicker, and a run of a second or two is mostly noise.
    loads = [case.load(setup, n, 1 if kind == "hybrid" else 2) for case in CASES for n in range(setup.repeats)]
    offline, server, ours = (
        [runs[start : start + setup.repeats] for start in range(0, len(runs), setup.repeats)]
        for runs in measure(setup, starts, loads, setup.engine_cores)
    )
    ratios = {
        "against offline vLLM": list(map(speed_ratio, ours, offline)),
        "against vLLM's server": list(map(speed_ratio, ours, server)),
    }
    rows = [
        (
            f"`{case.workload}`" + (f", {case.questions}" if case.questions else ""),
            f"{median(run.questions_per_second for run in runs):.1f}",
            *("it refuses" if ratio is None else f"{ratio:.2f}×" for ratio in against),
            work_ratio(runs, runs),
            work_ratio(theirs, runs),
            f"{max(run.worst_excess for run in runs):.0f}" if case.workload in ("unique", "wide") else "",
        )
        for case, runs, theirs, *against in zip(CASES, ours, offline, *ratios.values(), strict=True)
    ]
    headings = ("workload, questions", "questions/s", *ratios, "work ratio", "offline vLLM's", "worst excess")
    plot = page.bars(f"peers-{kind}", f"Sayso's questions/s over a peer's: {title}", [c.name for c in CASES], ratios)
    return f"{page.table(headings, rows)}\n\n{setup.describe(kind)}\n\n{plot}"


def hybrid(setup: Setup) -> str:
    return _compare(setup, "hybrid", "hybrid model")


def attention_only(setup: Setup) -> str:
    return _compare(setup, "attention", "attention-only model")
