"""Sayso beside plain offline vLLM and vLLM's own /v1/systemone: the same model, cores and requests, in turn."""

import re
from collections.abc import Mapping
from functools import partial

from benchmarks import page, ratios, systems
from benchmarks.cases import Asking, Case
from benchmarks.ratios import Ratio
from benchmarks.setup import Setup, log
from benchmarks.systems import System
from benchmarks.turns import Turns
from sayso.bench.workloads import Shape, generate
from sayso.operation.settings import Settings
from sayso_cluster.launch import haproxy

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
WORKLOADS = (*dict.fromkeys(case.workload for case in CASES), QUESTION_FIRST)
_QUESTION_FIRST_ROW = f"rubric, {QUESTION_FIRST}"
_TITLES = {"hybrid": "a hybrid model", "attention": "an attention-only model"}
_PEERS = (OFFLINE, SERVER, TUNED)
_SPEEDS = ("questions/s", *_PEERS, "requests")
_WORK = ("work ratio", "offline vLLM's", "worst excess", "steps for each request", "share of the limit")
_REFUSES = "it refuses"


def _label(name: str) -> str:
    return re.sub(r"^\w+", r"`\g<0>`", name)


class _Tables:
    """One model's tables. Each row is written as soon as it is measured, because all of them take hours."""

    def __init__(self, setup: Setup, kind: str) -> None:
        mode = "HAProxy mode" if haproxy.is_wanted(Settings(model=kind)) else "Ray's proxy"
        self._kind, self._caption = kind, setup.describe(kind, f"{mode}; {ratios.METHOD}")
        order = [*(_label(case.name) for case in CASES), _label(_QUESTION_FIRST_ROW)]
        self._speeds = page.Rows(f"peers-{kind}", ("workload, questions", *_SPEEDS), order)
        self._work = page.Rows(f"work-{kind}", ("workload, questions", *_WORK), order)

    def add_speeds(self, name: str, ours: Asking, against: Mapping[str, Ratio]) -> None:
        """A peer that refuses the requests is not in `against`."""
        items = ours.case.items(ours.setup, 0)
        rate = sum(len(item.questions) for item in items) / len(items) / ours.mean("seconds")
        requests = min(ratio.requests for ratio in against.values())
        cells = [f"{rate:.1f}", *(str(against.get(peer, _REFUSES)) for peer in _PEERS), f"{requests:,}"]
        self._speeds.add(_label(name), cells, self._caption)
        page.write(f"peers-{self._kind}", self.speeds())

    def add_work(self, name: str, cells: list[str]) -> None:
        self._work.add(_label(name), cells, self._caption)
        page.write(f"work-{self._kind}", str(self._work))

    def write_question_first(self, cells: Mapping[str, object]) -> None:
        table = page.table(list(cells), [list(cells.values())])
        page.write(f"{QUESTION_FIRST}-{self._kind}", f"{table}\n\n{self._caption}")

    def speeds(self) -> str:
        names = self._speeds.names
        columns = {peer: [self._speeds.cells[name][_SPEEDS.index(peer)] for name in names] for peer in _PEERS}
        series = {
            peer: [None if cell == _REFUSES else float(cell.partition("×")[0]) for cell in cells]
            for peer, cells in columns.items()
        }
        title = f"Sayso's questions a second over each peer's, on {_TITLES[self._kind]}"
        plot = page.bars(f"peers-{self._kind}", title, [name.replace("`", "") for name in names], series)
        return f"{self._speeds}\n\n{plot}"


def _race(name: str, ours: Asking, peers: Mapping[str, Asking]) -> dict[str, Ratio]:
    log(name)
    against = dict(zip(peers, ratios.compare(ours, *peers.values()), strict=True))
    log("  " + ", ".join(f"{peer} {ratio}" for peer, ratio in against.items()))
    return against


def prefill_rate(setup: Setup, offline: System, seed: str, at_least: float = ratios.RUN_SECONDS / 2) -> float:
    """Returns the tokens a second that the bare engine prefills. Four such prompts fill a batch on a CPU."""
    shape, tokens, seconds = Shape(1, min_words=920, max_words=920), 0, 0.0
    while seconds < at_least:
        items = list(generate("unique", shape, f"{seed} {tokens}", 4 * setup.scale))
        run = offline(items, len(items))
        tokens, seconds = tokens + run.computed_tokens, seconds + run.engine_seconds
    return tokens / seconds


def _state_first(setup: Setup, case: Case, sayso: System, peers: Mapping[str, System], tables: _Tables) -> None:
    ours, trial = Asking(setup, case, sayso), case.items(setup, 0)[:1]
    ways = {
        name: Asking(setup, case, peer) for name, peer in peers.items() if case.workload != "wide" or peer(trial, 1)
    }
    before = prefill_rate(setup, peers[OFFLINE], f"before {case.name}")
    tables.add_speeds(case.name, ours, _race(case.name, ours, ways))
    limit, floor = (before + prefill_rate(setup, peers[OFFLINE], f"after {case.name}")) / 2, ours.mean("floor_tokens")
    work = [
        *(f"{way.mean('computed_tokens') / floor:.2f}" for way in (ours, ways[OFFLINE])),
        f"{max(run.worst_excess for run in ours.runs):.0f}" if case.has_new_states else "",
        f"{ours.mean('steps'):.1f}",
        f"{floor / ours.mean('seconds') / limit:.0%}",
    ]
    tables.add_work(case.name, work)


def _question_first(setup: Setup, sayso: System, peers: Mapping[str, System], tables: _Tables) -> None:
    """Measures against the peers' state-first prompts, and against offline vLLM on the same prompts."""
    # Under the earlier case's name it would have the same states, which the peers have cached.
    case = Case("rubric", 16, questions=1)
    ours, same = (Asking(setup, case, s) for s in (sayso, partial(peers[OFFLINE], layout=QUESTION_FIRST)))
    for system in (ours.system, same.system):
        system(case.items(setup, 0), 1)
    ways = {name: Asking(setup, case, peer) for name, peer in peers.items()} | {QUESTION_FIRST: same}
    against = _race(_QUESTION_FIRST_ROW, ours, ways)
    ratio = against.pop(QUESTION_FIRST)
    tables.add_speeds(_QUESTION_FIRST_ROW, ours, against)
    tables.write_question_first(
        {
            "against offline vLLM on the same prompts": ratio,
            "requests": f"{ratio.requests:,}",
            "tokens for each request": f"{ours.mean('computed_tokens'):.0f}",
            "offline vLLM's": f"{same.mean('computed_tokens'):.0f}",
        }
    )


def _compare(setup: Setup, kind: str) -> str:
    model, turns, tables = setup.model(kind), Turns(setup, setup.engine_cores), _Tables(setup, kind)
    tuning = systems.fastest_safe_arguments(setup, hybrid=kind == "hybrid")
    workloads = setup.workloads or WORKLOADS
    log(f"starting four systems on the {kind} model")
    with (
        turns.start(systems.vllm_offline(setup, model)) as offline,
        turns.start(systems.vllm_server(setup, model)) as server,
        turns.start(systems.vllm_server(setup, model, **tuning)) as tuned,
    ):
        peers = {OFFLINE: offline, SERVER: server, TUNED: tuned}
        if cases := [case for case in CASES if case.workload in workloads]:
            with turns.start(systems.sayso(setup, model, kind)) as sayso:
                for case in cases:
                    _state_first(setup, case, sayso, peers, tables)
        if QUESTION_FIRST in workloads:
            with turns.start(systems.sayso(setup, model, kind, "--prompt-layout", QUESTION_FIRST)) as sayso:
                _question_first(setup, sayso, peers, tables)
    return tables.speeds()


def hybrid(setup: Setup) -> str:
    return _compare(setup, "hybrid")


def attention_only(setup: Setup) -> str:
    return _compare(setup, "attention")
