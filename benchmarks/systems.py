"""The systems under comparison. Each is a context manager that yields a function from requests to a `Run`."""

import asyncio
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import httpx

from benchmarks.setup import CONTEXT_LIMIT, Setup, log, vllm_environment
from benchmarks.whole import WholePrompts
from sayso.bench.load import ServerUnderLoad, closed_loop
from sayso.bench.runs import measure_ruler
from sayso.bench.workloads import Item
from sayso.core.questions import Query, validate
from sayso.runtime.engines.placement import DEFAULT_CACHE_GIB, GIB
from sayso.runtime.engines.vllm.vllm_args import GRAPHS, MAX_LABELS, cache_args
from tests.commands import ROOT, Server, listening, serving

MODEL_NAME = "bench"
# Up to four systems are loaded at once, and each gets so much of a GPU's memory.
_GPU_SHARE = {"gpu_memory_utilization": 0.22}


@dataclass(frozen=True, slots=True)
class Run:
    """One system's answers to a list of requests. A field is None where the system does not say."""

    seconds: float
    computed_tokens: int | None = None
    floor_tokens: float | None = None
    # This leaves out the time for tokenizing.
    engine_seconds: float | None = None


# Takes the requests and how many to keep in flight. None stands for requests that the system refuses.
System = Callable[[list[Item], int], Run | None]


def over_http(server: Server, *, may_refuse: bool = False) -> System:
    async def run(items: list[Item], concurrency: int) -> Run | None:
        async with ServerUnderLoad(server.url, MODEL_NAME, None, 3600) as target:
            if not rulers:
                rulers.append(await measure_ruler(target))
            began = time.perf_counter()
            samples = await closed_loop(target, items, concurrency, lambda: None)
            seconds = time.perf_counter() - began
        if may_refuse and all(sample.error == "400" for sample in samples):
            return None
        if failed := next((sample for sample in samples if sample.error), None):
            raise SystemExit(failed.reason)
        computed = [sample.computed_tokens or 0 for sample in samples]
        if not (ruler := rulers[0]):
            return Run(seconds, sum(computed) or None)
        return Run(seconds, sum(computed), sum(map(ruler.floor, samples)))

    rulers: list[Any] = []
    return lambda items, concurrency: asyncio.run(run(items, concurrency))


@contextmanager
def variant(name: str, model: Path, **settings: Any) -> Iterator[Server]:
    """A cluster from benchmarks/variants.py."""
    if "models" not in settings:
        settings |= {"model": str(model), "served_name": MODEL_NAME}
    with listening([sys.executable, "-m", "benchmarks.variants", name, json.dumps(settings)], "Ready", ROOT) as server:
        yield server


@contextmanager
def sayso(setup: Setup, model: Path, *more: str) -> Iterator[System]:
    flags = ("--engine", "vllm", "--replicas", 1, "--context-limit", CONTEXT_LIMIT, "--served-name", MODEL_NAME)
    engine_args = json.dumps(_GPU_SHARE if setup.gpus else {})
    with serving(model, *flags, "--engine-args", engine_args, *more, **setup.engine_environment) as server:
        yield over_http(server)


def _peer_arguments(setup: Setup) -> dict[str, Any]:
    """vLLM's defaults, with Sayso's memory and context, and prefix caching on."""
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": int(DEFAULT_CACHE_GIB * GIB)}
    common = {"max_model_len": CONTEXT_LIMIT, "enable_prefix_caching": True, "language_model_only": True}
    return (
        common
        | {"dtype": "bfloat16", "max_logprobs": MAX_LABELS}
        | (_GPU_SHARE | {"max_num_seqs": 256} if setup.gpus else on_cpu)
    )


def fastest_safe_arguments(setup: Setup, *, hybrid: bool) -> dict[str, Any]:
    """What a careful user could give vLLM. On a GPU that leaves out `prefix_match_unit`, which can crash it there."""
    if not setup.gpus:
        return cache_args("cpu", hybrid=hybrid)
    return {"compilation_config": GRAPHS, "max_num_batched_tokens": 16_384}


def _flag(name: str, value: Any) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


@contextmanager
def vllm_server(setup: Setup, model: Path, *, in_rust: bool = False, **more: Any) -> Iterator[System]:
    arguments = _peer_arguments(setup) | more | {"served_model_name": MODEL_NAME, "host": "127.0.0.1"}
    arguments |= {} if in_rust else {"disable_uvicorn_access_log": True}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *starmap(_flag, arguments.items())]
    environment = vllm_environment(setup) | {"VLLM_USE_RUST_FRONTEND": str(int(in_rust))}
    with listening(command, "", **environment) as server:
        while not _is_healthy(server):
            if server.process.poll() is not None:
                log(server.log.read_text())
                raise SystemExit("vLLM's server did not start.")
            time.sleep(0.5)
        yield over_http(server, may_refuse=True)


def _is_healthy(server: Server) -> bool:
    try:
        return server.get("/health").is_success
    except httpx.TransportError:
        return False


@contextmanager
def vllm_offline(setup: Setup, model: Path, **more: Any) -> Iterator[System]:
    # In a process of its own, because vLLM changes the environment and keeps its memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_Offline.start, model, _peer_arguments(setup) | more, vllm_environment(setup)).result()
        try:
            yield lambda *arguments, **options: process.submit(_Offline.run, *arguments, **options).result()
        finally:
            process.submit(_Offline.stop).result()


class _Offline:
    llm: Any
    # By prompt layout.
    whole: dict[str, WholePrompts]

    @classmethod
    def start(cls, model: Path, arguments: dict[str, Any], environment: dict[str, str]) -> None:
        os.environ.update(environment)
        from vllm import LLM

        cls.llm = LLM(str(model), **arguments)
        cls.whole = {name: WholePrompts(model, prompt_layout=name) for name in ("state-first", "question-first")}

    @classmethod
    def run(cls, items: list[Item], concurrency: int, layout: str = "state-first") -> Run:
        """Submits together every prompt of as many requests as the servers have in flight."""
        from vllm import SamplingParams

        began, computed, engine_seconds = time.perf_counter(), 0, 0.0
        for start in range(0, len(items), concurrency):
            prompts, params = [], []
            for item in items[start : start + concurrency]:
                request = validate(Query, {"state": item.state, "questions": item.questions}).to_request()
                for tokens, labels in cls.whole[layout].prompts(request):
                    for chunk in (labels[at : at + MAX_LABELS] for at in range(0, len(labels), MAX_LABELS)):
                        prompts.append({"prompt_token_ids": tokens})
                        options = {"temperature": 0, "max_tokens": 1, "detokenize": False}
                        params.append(SamplingParams(logprob_token_ids=list(chunk), **options))
            submitted = time.perf_counter()
            outputs = cls.llm.generate(prompts, params, use_tqdm=False)
            engine_seconds += time.perf_counter() - submitted
            computed += sum(len(output.prompt_token_ids) - output.num_cached_tokens for output in outputs)
        return Run(time.perf_counter() - began, computed, engine_seconds=engine_seconds)

    @classmethod
    def stop(cls) -> None:
        cls.llm.llm_engine.engine_core.shutdown()
