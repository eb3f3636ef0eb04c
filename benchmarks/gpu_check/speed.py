"""Sayso beside vLLM's own server, over HTTP, and beside the rate at which the bare engine reads prompts."""

import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers, ratios, systems
from benchmarks.cases import Asking
from benchmarks.gpu_check import models
from benchmarks.gpu_check.check import Check, run_apart
from benchmarks.setup import CONTEXT_LIMIT
from benchmarks.systems import System
from sayso.bench.workloads import Shape, generate
from sayso.runtime.engines import hardware
from sayso.runtime.engines.placement import GIB
from tests.commands import serving

HEADINGS = ("model", "workload", "what", "result")
MODELS = ("0.8B", "4B")
CASES = [case for case in peers.CASES if case.workload in ("unique", "growing")]
_ON_VLLM, _ON_TRANSFORMERS = "Sayso on vLLM", "Sayso on transformers"
_PYTHON, _RUST, _BARE = "vLLM's server", "vLLM's server in Rust", "the bare engine"
# By model: the questions, the state's tokens and the requests in flight. Every state is new.
_POINTS = {"0.8B": [(1, 150, 1), (64, 1100, 1)], "4B": [(6, 150, 32)]}
# Each system's cache takes this share of the GPU.
_CACHE_SHARE = 0.08
_CPU_CACHE_BYTES = GIB // 2
_MOST_FRONT_ENDS = 4


def run(check: Check, names: Sequence[str]) -> None:
    for size in names:
        with check.results.reporting(size, "the start"):
            model = run_apart(models.chat_model, check, size)
            with _started(check, size, model) as running:
                if size == MODELS[0]:
                    _compare(check, size, running)
                for point in _POINTS[size]:
                    _measure(check, size, running, *point)


@contextmanager
def _sayso(check: Check, model: Path, *flags: object) -> Iterator[System]:
    common = ("--no-cluster", "--context-limit", CONTEXT_LIMIT, "--served-name", systems.MODEL_NAME)
    with serving(model, *common, *flags, **check.setup.engine_environment) as server:
        yield systems.over_http(server)


def _systems(check: Check, size: str, model: Path) -> dict[str, AbstractContextManager[System]]:
    setup = check.setup
    # With a cache of a given size, several can start at once.
    cache = int(_CACHE_SHARE * hardware.free_memory("cuda")) if setup.gpus else _CPU_CACHE_BYTES
    memory = {"kv_cache_memory_bytes": cache} | ({"gpu_memory_utilization": _CACHE_SHARE} if setup.gpus else {})
    given: dict[str, Any] = memory | check.engine_args
    tuned = systems.fastest_safe_arguments(setup, hybrid=True) | given
    front_ends = min(max(2, len(hardware.cores()) // 4), _MOST_FRONT_ENDS)
    found = {
        _ON_VLLM: _sayso(check, model, "--engine", "vllm", "--engine-args", json.dumps(given)),
        _PYTHON: systems.vllm_server(setup, model, api_server_count=front_ends, **tuned),
    }
    if size != MODELS[0]:
        return found
    if Path(importlib.util.find_spec("vllm").origin).with_name("vllm-rs").exists():
        found[_RUST] = systems.vllm_server(setup, model, in_rust=True, **tuned)
    found[_ON_TRANSFORMERS] = _sayso(check, model, "--engine", "transformers", "--cache-gib", cache / GIB)
    return found | {_BARE: systems.vllm_offline(setup, model, **tuned)}


@contextmanager
def _started(check: Check, size: str, model: Path) -> Iterator[dict[str, System]]:
    """Starts the systems side by side, and warms each up. One that fails is reported and left out."""
    running, count = {}, 2 * check.setup.scale

    def start(name: str, starting: AbstractContextManager[System]) -> None:
        with check.results.reporting(size, "the start", name):
            system = stack.enter_context(starting)
            system(list(generate("unique", Shape(2, max_words=1000), "warm-up", count)), count)
            running[name] = system

    with ExitStack() as stack:
        wanted = _systems(check, size, model)
        with ThreadPoolExecutor(len(wanted) if check.setup.gpus else 1) as threads:
            list(threads.map(start, wanted, wanted.values()))
        yield {name: running[name] for name in wanted if name in running}


def _compare(check: Check, size: str, running: Mapping[str, System]) -> None:
    for case in CASES:
        with check.results.reporting(size, case.name, _ON_VLLM):
            add = partial(check.results.add, size, case.name)
            case = case if check.is_real else replace(case, requests=1)
            ours = Asking(check.setup, case, running[_ON_VLLM])
            rivals = {name: Asking(check.setup, case, running[name]) for name in (_PYTHON, _RUST) if name in running}
            for way in (ours, *rivals.values()):
                way(0)
                way.runs.clear()
            for name, ratio in zip(rivals, ratios.compare(ours, *rivals.values(), pace=check.pace), strict=True):
                add(f"against {name}", ratio)
            add("requests a second", f"{1 / ours.mean('seconds'):,.1f}")
            if _BARE not in running:
                continue
            limit = peers.prefill_rate(check.setup, running[_BARE], case.name, check.pace.seconds / 2)
            share = ours.mean("floor_tokens") / ours.mean("seconds") / limit
            add(f"share of {_BARE}'s rate", f"{share:.0%} of {limit:,.0f} tokens a second")


def _measure(
    check: Check, size: str, running: Mapping[str, System], questions: int, tokens: int, in_flight: int
) -> None:
    name = f"{questions} about {tokens:,} tokens, {in_flight} in flight"
    count = 8 * in_flight if check.setup.gpus else 1

    def ask(system: System, piece: int) -> tuple[int, float]:
        items = list(generate("unique", Shape(questions, 1, tokens, tokens), f"{name} {piece}", count))
        return count, system(items, in_flight).seconds

    for label, system in running.items():
        if label != _BARE:
            with check.results.reporting(size, name, label):
                ask(system, 0)
                [rate] = ratios.rates(partial(ask, system), pace=replace(check.pace, seconds=check.pace.seconds / 4))
                result = f"{1000 / rate:,.1f} ms" if in_flight == 1 else f"{rate:,.1f} requests a second"
                check.results.add(size, name, label, result)
