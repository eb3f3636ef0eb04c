"""Sayso beside plain offline vLLM and vLLM's own /v1/systemone: the same model, cores and requests, in turn."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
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
OFFLINE, SERVER, TUNED = "offline vLLM", "untuned server", "tuned server"
QUESTION_FIRST, LIMIT = "question-first", "limit"
WORKLOADS = (*dict.fromkeys(case.workload for case in CASES), QUESTION_FIRST, LIMIT)
# By their names on the command line.
PEERS = {"tuned": TUNED, "untuned": SERVER, "offline": OFFLINE}
_HEADINGS = ("workload, questions", "questions/s", *PEERS.values(), "work ratio", "offline vLLM's")
_REFUSES, _NOT_RUN = "refused", "-"


def _label(name: str) -> str:
    return re.sub(r"^\w+", r"`\g<0>`", name)


def rows_of(kind: str) -> page.Rows:
    return page.Rows(f"peers-{kind}", _HEADINGS, [_label(case.name) for case in CASES])


def _caption(setup: Setup, kind: str) -> str:
    mode = "HAProxy mode" if haproxy.is_wanted(Settings(model=kind)) else "Ray's proxy"
    return setup.describe(kind, f"{mode}; {ratios.METHOD}")


def _race(name: str, ours: Asking, peers: Mapping[str, Asking]) -> dict[str, Ratio]:
    log(name)
    against = dict(zip(peers, ratios.compare(ours, *peers.values()), strict=True))
    log("  " + ", ".join(f"{peer} {ratio}" for peer, ratio in against.items()))
    return against


def _prefill(setup: Setup, offline: System, seed: str) -> tuple[int, float]:
    """Returns the tokens that the bare engine prefilled, and its seconds. Four such prompts fill a batch on a CPU."""
    items = list(generate("unique", Shape(1, min_words=920, max_words=920), seed, 4 * setup.scale))
    run = offline(items, len(items))
    return run.computed_tokens, run.engine_seconds


def prefill_rate(setup: Setup, offline: System, seed: str, at_least: float) -> float:
    """Returns the tokens a second that the bare engine prefills."""
    runs: list[tuple[int, float]] = []
    while (seconds := sum(taken for _, taken in runs)) < at_least:
        runs.append(_prefill(setup, offline, f"{seed} {len(runs)}"))
    return sum(tokens for tokens, _ in runs) / seconds


def _state_first(setup: Setup, case: Case, sayso: System, peers: Mapping[str, System]) -> list[str]:
    """Returns the cells of the case's row."""
    ours, items = Asking(setup, case, sayso), case.items(setup, 0)
    ways = {
        name: Asking(setup, case, peer) for name, peer in peers.items() if case.workload != "wide" or peer(items[:1], 1)
    }
    against = _race(case.name, ours, ways)
    rate = sum(len(item.questions) for item in items) / len(items) / ours.mean("seconds")
    speeds = (str(against.get(peer, _REFUSES if peer in peers else _NOT_RUN)) for peer in PEERS.values())
    floor = ours.mean("floor_tokens")
    work = (f"{way.mean('computed_tokens') / floor:.2f}" if way else _NOT_RUN for way in (ours, ways.get(OFFLINE)))
    return [f"{rate:.1f}", *speeds, *work]


def _share_of_the_limit(setup: Setup, sayso: System, offline: System) -> str:
    """Compares the floor's tokens a second, with 64 questions, to the bare engine's."""
    asking = Asking(setup, Case("unique", 3, 64), sayso)

    def ours(piece: int) -> tuple[int, float]:
        # The pieces of the earlier case with this name are still cached.
        _, seconds = asking(-piece)
        return round(asking.runs[-1].floor_tokens), seconds

    log(LIMIT)
    [share] = ratios.compare(ours, lambda piece: _prefill(setup, offline, f"{LIMIT} {piece}"))
    return (
        f"With 64 questions about each new state, Sayso gets through the fewest tokens that could answer at {share} "
        f"the limit of {share.theirs:,.0f}."
    )


def _question_first(setup: Setup, sayso: System, offline: System) -> str:
    """Compares Sayso with offline vLLM on the same question-first prompts."""
    # Under the earlier case's name it would have the same states, which the peers have cached.
    case = Case("rubric", 16, questions=1)
    ours, same = (Asking(setup, case, system) for system in (sayso, partial(offline, layout=QUESTION_FIRST)))
    for way in (ours, same):
        way.system(case.items(setup, 0), 1)
    ratio = _race(QUESTION_FIRST, ours, {OFFLINE: same})[OFFLINE]
    own, theirs = (way.mean("computed_tokens") for way in (ours, same))
    return f"Sayso is {ratio} as fast, and computes {own:.0f} tokens a request against {theirs:.0f}."


def _compare(setup: Setup, kind: str) -> str:
    """Each row is written as soon as it is measured, because all of them take hours."""
    model, turns, caption = setup.model(kind), Turns(setup, setup.engine_cores), _caption(setup, kind)
    rows = rows_of(kind)
    tuning = systems.fastest_safe_arguments(setup, hybrid=kind == "hybrid")
    workloads, chosen = setup.workloads or WORKLOADS, [PEERS[name] for name in setup.peers or PEERS]
    cases = [case for case in CASES if case.workload in workloads]
    # Only a hybrid model's page has this figure.
    has_limit = LIMIT in workloads and kind == "hybrid"
    starts = {
        OFFLINE: systems.vllm_offline(setup, model),
        SERVER: systems.vllm_server(setup, model),
        TUNED: systems.vllm_server(setup, model, **tuning),
    }
    needed = {*(chosen if cases else ()), *([OFFLINE] if has_limit or QUESTION_FIRST in workloads else ())}
    log(f"starting the systems on the {kind} model")
    with ExitStack() as stack:
        running = {name: stack.enter_context(turns.start(start)) for name, start in starts.items() if name in needed}
        if cases or has_limit:
            with turns.start(systems.sayso(setup, model)) as sayso:
                for case in cases:
                    peers = {name: running[name] for name in chosen}
                    rows.add(_label(case.name), _state_first(setup, case, sayso, peers), caption)
                    page.write(f"peers-{kind}", str(rows))
                if has_limit:
                    page.write(LIMIT, f"{_share_of_the_limit(setup, sayso, running[OFFLINE])}\n\n{caption}")
        if QUESTION_FIRST in workloads:
            with turns.start(systems.sayso(setup, model, "--prompt-layout", QUESTION_FIRST)) as sayso:
                found = _question_first(setup, sayso, running[OFFLINE])
                page.write(f"{QUESTION_FIRST}-{kind}", f"{found}\n\n{caption}")
    return str(rows)


def hybrid(setup: Setup) -> str:
    return _compare(setup, "hybrid")


def attention_only(setup: Setup) -> str:
    return _compare(setup, "attention")
