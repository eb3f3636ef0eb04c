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
OFFLINE, SERVER, TUNED = "offline vLLM", "untuned server", "tuned server"
QUESTION_FIRST = "question-first"
WORKLOADS = (*dict.fromkeys(case.workload for case in CASES), QUESTION_FIRST)
_PEERS = (TUNED, SERVER, OFFLINE)
_HEADINGS = ("workload, questions", "questions/s", *_PEERS, "work ratio", "offline vLLM's")
_REFUSES = "refused"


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


def prefill_rate(setup: Setup, offline: System, seed: str, at_least: float) -> float:
    """Returns the tokens a second that the bare engine prefills. Four such prompts fill a batch on a CPU."""
    shape, tokens, seconds = Shape(1, min_words=920, max_words=920), 0, 0.0
    while seconds < at_least:
        items = list(generate("unique", shape, f"{seed} {tokens}", 4 * setup.scale))
        run = offline(items, len(items))
        tokens, seconds = tokens + run.computed_tokens, seconds + run.engine_seconds
    return tokens / seconds


def _state_first(setup: Setup, case: Case, sayso: System, peers: Mapping[str, System]) -> list[str]:
    """Returns the cells of the case's row."""
    ours, items = Asking(setup, case, sayso), case.items(setup, 0)
    ways = {
        name: Asking(setup, case, peer) for name, peer in peers.items() if case.workload != "wide" or peer(items[:1], 1)
    }
    against = _race(case.name, ours, ways)
    rate = sum(len(item.questions) for item in items) / len(items) / ours.mean("seconds")
    work = (f"{way.mean('computed_tokens') / ours.mean('floor_tokens'):.2f}" for way in (ours, ways[OFFLINE]))
    return [f"{rate:.1f}", *(str(against.get(peer, _REFUSES)) for peer in _PEERS), *work]


def _question_first(setup: Setup, sayso: System, offline: System) -> str:
    """Returns the table that compares Sayso with offline vLLM on the same question-first prompts."""
    # Under the earlier case's name it would have the same states, which the peers have cached.
    case = Case("rubric", 16, questions=1)
    ours, same = (Asking(setup, case, system) for system in (sayso, partial(offline, layout=QUESTION_FIRST)))
    for way in (ours, same):
        way.system(case.items(setup, 0), 1)
    ratio = _race(QUESTION_FIRST, ours, {OFFLINE: same})[OFFLINE]
    tokens = (f"{way.mean('computed_tokens'):.0f}" for way in (ours, same))
    return page.table(("speed", "tokens per request", "offline vLLM's"), [(ratio, *tokens)])


def _compare(setup: Setup, kind: str) -> str:
    """Each row is written as soon as it is measured, because all of them take hours."""
    model, turns, caption = setup.model(kind), Turns(setup, setup.engine_cores), _caption(setup, kind)
    rows = rows_of(kind)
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
            with turns.start(systems.sayso(setup, model)) as sayso:
                for case in cases:
                    rows.add(_label(case.name), _state_first(setup, case, sayso, peers), caption)
                    page.write(f"peers-{kind}", str(rows))
        if QUESTION_FIRST in workloads:
            with turns.start(systems.sayso(setup, model, "--prompt-layout", QUESTION_FIRST)) as sayso:
                page.write(f"{QUESTION_FIRST}-{kind}", f"{_question_first(setup, sayso, offline)}\n\n{caption}")
    return str(rows)


def hybrid(setup: Setup) -> str:
    return _compare(setup, "hybrid")


def attention_only(setup: Setup) -> str:
    return _compare(setup, "attention")
