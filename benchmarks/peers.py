"""Sayso beside plain offline vLLM and vLLM's own /v1/systemone: the same model, cores and requests, in turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from benchmarks import page, ratios, systems
from benchmarks.cases import Asking, Case
from benchmarks.ratios import Ratio
from benchmarks.setup import Setup, log
from benchmarks.systems import System
from benchmarks.turns import Turns
from sayso.engines.vllm.vllm_args import cache_args
from sayso.tools.bench.workloads import Shape, generate

CASES = (
    Case("unique", 8, 1),
    Case("unique", 8, 8),
    Case("unique", 3, 64),
    Case("revisit", 16),
    Case("growing", 16),
    Case("preamble", 12),
    Case("skewed", 12, states=8),
    Case("wide", 3),
    Case("rubric", 16),
)
OFFLINE, SERVER, TUNED = "offline vLLM", "vLLM's server", "that server, tuned"
QUESTION_FIRST = "question-first"
_TITLES = {"hybrid": "a hybrid model", "attention": "an attention-only model"}
_WORK = ("work ratio", "offline vLLM's", "worst excess", "steps for each request", "share of the limit")


@dataclass(frozen=True, slots=True)
class _Row:
    name: str
    questions_per_second: float
    # By peer. One that refuses the requests is left out.
    against: dict[str, Ratio]

    def cells(self) -> tuple[object, ...]:
        workload, comma, rest = self.name.partition(",")
        against = (self.against.get(peer, "it refuses") for peer in (OFFLINE, SERVER, TUNED))
        requests = min(ratio.requests for ratio in self.against.values())
        return f"`{workload}`{comma}{rest}", f"{self.questions_per_second:.1f}", *against, f"{requests:,}"


def _race(name: str, ours: Asking, peers: Mapping[str, Asking]) -> _Row:
    log(name)
    against = dict(zip(peers, ratios.compare(ours, *peers.values()), strict=True))
    items = ours.case.items(ours.setup, 0)
    questions = sum(len(item.questions) for item in items) / len(items)
    log("  " + ", ".join(f"{peer} {ratio}" for peer, ratio in against.items()))
    return _Row(name, questions / ours.mean("seconds"), against)


def _limit(setup: Setup, offline: System, seed: str) -> float:
    """Returns the tokens a second that the bare engine prefills. Four such prompts fill a batch on a CPU."""
    items = list(generate("unique", Shape(1, min_words=920, max_words=920), seed, 4 * setup.scale))
    run = offline(items, len(items))
    return run.computed_tokens / run.engine_seconds


def _state_first(setup: Setup, case: Case, sayso: System, peers: Mapping[str, System]) -> tuple[_Row, list[str]]:
    """Returns the case's row of speeds, and its cells under `_WORK`."""
    ours, trial = Asking(setup, case, sayso), case.items(setup, 0)[:1]
    ways = {
        name: Asking(setup, case, peer) for name, peer in peers.items() if case.workload != "wide" or peer(trial, 1)
    }
    before = _limit(setup, peers[OFFLINE], f"before {case.name}")
    row = _race(case.name, ours, ways)
    limit, floor = (before + _limit(setup, peers[OFFLINE], f"after {case.name}")) / 2, ours.mean("floor_tokens")
    work = [
        *(f"{way.mean('computed_tokens') / floor:.2f}" for way in (ours, ways[OFFLINE])),
        f"{max(run.worst_excess for run in ours.runs):.0f}" if case.has_new_states else "",
        f"{ours.mean('steps'):.1f}",
        f"{floor / ours.mean('seconds') / limit:.0%}",
    ]
    log(f"  {dict(zip(_WORK, work, strict=True))}")
    return row, work


def _question_first(setup: Setup, sayso: System, peers: Mapping[str, System]) -> tuple[_Row, str]:
    """Returns the row against the peers' state-first prompts, and a table against offline vLLM on the same prompts."""
    # Under the earlier case's name it would have the same states, which the peers have cached.
    case = Case("rubric", 16, questions=1)
    ours, same = (Asking(setup, case, s) for s in (sayso, partial(peers[OFFLINE], layout=QUESTION_FIRST)))
    for system in (ours.system, same.system):
        system(case.items(setup, 0), 1)
    ways = {name: Asking(setup, case, peer) for name, peer in peers.items()} | {QUESTION_FIRST: same}
    row = _race(f"rubric, {QUESTION_FIRST}", ours, ways)
    ratio = row.against.pop(QUESTION_FIRST)
    headings = ("against offline vLLM on the same prompts", "requests", "tokens for each request", "offline vLLM's")
    cells = ratio, f"{ratio.requests:,}", *(f"{way.mean('computed_tokens'):.0f}" for way in (ours, same))
    return row, page.table(headings, [cells])


def _compare(setup: Setup, kind: str) -> str:
    model, turns = setup.model(kind), Turns(setup, setup.engine_cores)
    tuning = cache_args("cuda" if setup.gpus else "cpu", hybrid=kind == "hybrid")
    log(f"starting four systems on the {kind} model")
    with (
        turns.start(systems.vllm_offline(setup, model)) as offline,
        turns.start(systems.vllm_server(setup, model)) as server,
        turns.start(systems.vllm_server(setup, model, **tuning)) as tuned,
    ):
        peers = {OFFLINE: offline, SERVER: server, TUNED: tuned}
        with turns.start(systems.sayso(setup, model, kind)) as sayso:
            rows, work = zip(*(_state_first(setup, case, sayso, peers) for case in CASES), strict=True)
        with turns.start(systems.sayso(setup, model, kind, "--prompt-layout", QUESTION_FIRST)) as sayso:
            last, same_prompts = _question_first(setup, sayso, peers)

    caption = setup.describe(kind, ratios.METHOD)
    work_rows = [(row.cells()[0], *cells) for row, cells in zip(rows, work, strict=True)]
    page.write(f"work-{kind}", f"{page.table(('workload, questions', *_WORK), work_rows)}\n\n{caption}")
    page.write(f"question-first-{kind}", f"{same_prompts}\n\n{caption}")
    rows = [*rows, last]
    table = page.table(("workload, questions", "questions/s", *peers, "requests"), [row.cells() for row in rows])
    series = {peer: [row.against[peer].value if peer in row.against else None for row in rows] for peer in peers}
    title = f"Sayso's questions a second over each peer's, on {_TITLES[kind]}"
    return f"{table}\n\n{caption}\n\n{page.bars(f'peers-{kind}', title, [row.name for row in rows], series)}"


def hybrid(setup: Setup) -> str:
    return _compare(setup, "hybrid")


def attention_only(setup: Setup) -> str:
    return _compare(setup, "attention")
