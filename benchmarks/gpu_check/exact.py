"""Holds each engine's answers to an oracle that reads every prompt whole, in float32."""

import asyncio
import json
import os
import random
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy

from benchmarks.gpu_check import models
from benchmarks.gpu_check.check import FAILED, Check, run_apart
from sayso import Decider, Decision
from sayso.runtime.engines import hardware
from sayso.runtime.engines.placement import GIB
from tests import makers, samples
from tests.commands import ROOT
from tests.family_oracles import MakersDecider, Readout
from tests.oracle import BFLOAT16, Oracle, distance, vector

HEADINGS = (
    "model",
    "engine",
    "requests",
    "answers",
    "tokens cached",
    "largest gap",
    "in a logprob",
    "margin",
    "result",
)
MAIN = "jade"
BOTH = ("vllm", "transformers")
# By name, what builds a release, what makes its oracle, and the engines that it runs on.
MODELS = {
    MAIN: (models.jade, Oracle, ("vllm",)),
    "decider": (models.decider, MakersDecider, BOTH),
    "kev": (models.kev, makers.Kev, BOTH),
    "clef": (models.clef, makers.Clef, BOTH),
    "d3": (models.d3, Readout, BOTH),
    "laya": (models.laya, makers.Laya, ("transformers",)),
    "nli": (models.nli, makers.ZeroShot, ("transformers",)),
}
# Rounding errors grow with a model's depth, and the tests' bounds are for four layers.
_REAL_BOUNDS = (0.05, 0.3)
_LEAST_MARGIN = 1.5
_COLD, _CACHED, _GROWN, _LOADED = "cold", "cached", "grown", "under load"
_IN_FLIGHT = 32
# What one of the other models needs of a GPU and of the processor, while several are checked side by side.
_CACHE_GIB, _GIB_EACH, _CORES_EACH = 2, 12, 4


@dataclass(frozen=True)
class Asked:
    state: str
    questions: dict[str, Any]
    # The oracle's probabilities for each question.
    expected: Sequence[Sequence[float]] = ()


Stages = dict[str, list[Asked]]


def run(check: Check, names: Sequence[str]) -> None:
    """The main job has the GPU to itself, as a replica does. Meanwhile the CPU works out the others' answers."""
    room = hardware.free_memory(check.device) // (_GIB_EACH * GIB)
    with ThreadPoolExecutor(max(1, min(room, len(hardware.cores()) // _CORES_EACH))) as threads:
        oracles = {name: threads.submit(run_apart, _ask_oracle, check, name) for name in names}

        def hold(name: str, engine: str) -> None:
            with check.results.reporting(name, engine):
                run_apart(_hold_to_oracle, check, name, engine, *oracles[name].result())

        if MAIN in names:
            hold(MAIN, "vllm")
        for engine in BOTH:
            for name in names:
                if name != MAIN and engine in MODELS[name][2]:
                    threads.submit(hold, name, engine)


def _clinc150() -> tuple[list[str], dict[str, Any]]:
    rows = [json.loads(line) for line in (ROOT / "tests/e2e/clinc150/sample.jsonl").read_text().splitlines()]
    intents = dict.fromkeys(sorted({row["label"] for row in rows}))
    question = {"type": "choice", "instructions": "What does the user want?", "criteria": intents}
    return [row["text"] for row in rows], question


def _main_job(is_whole: bool) -> Stages:
    """The choice takes two chunks. The narrow questions take the other path, where they share one snapshot."""
    texts, intent = _clinc150()
    wide, narrow = {"intent": intent}, {"a": samples.choice(12), "b": samples.choice(30, "Which is nearest?")}
    rows = [Asked(text, wide) for text in texts[:: 1 if is_whole else 25]]
    turns = ["\n".join(texts[:end]) for end in range(10, len(texts) + 1, 10 if is_whole else 35)]
    draw = random.Random(0)
    # Transcripts that begin alike and then part, of every length up to a few blocks.
    forks = [
        "\n".join(texts[: draw.randrange(100)] + draw.sample(texts, draw.randrange(1, 50)))
        for _ in range(24 if is_whole else 4)
    ]
    return {
        _COLD: rows,
        _CACHED: rows,
        _GROWN: [Asked(turn, questions) for turn in turns for questions in (narrow, wide)],
        _LOADED: [Asked(fork, questions) for fork in forks for questions in (narrow, wide)],
    }


def _other_job() -> Stages:
    texts, _ = _clinc150()
    questions = {"late": samples.noul(), "urgency": samples.score(), "kind": samples.choice(11)}
    asked = [Asked("\n".join(texts[start:end]), questions) for start, end in ((0, 1), (1, 3), (3, 20), (20, 28))]
    return {_COLD: asked[:3], _CACHED: asked[:3], _LOADED: asked}


def _ask_oracle(check: Check, name: str) -> tuple[Path, Stages]:
    import torch

    if name != MAIN:
        # PEFT would load an adapter onto the GPU, and vLLM does not start if memory is freed while it measures that.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The oracle runs transformers' reference code, whatever kernels are installed.
    sys.modules["fla"] = sys.modules["causal_conv1d"] = None
    torch.set_num_threads(min(_CORES_EACH, torch.get_num_threads()))
    build, oracle_of, _ = MODELS[name]
    folder = build(check, check.folder(name))
    oracle = oracle_of(folder, device=check.device) if name == MAIN else oracle_of(folder)
    known: dict[str, Any] = {}

    def answered(asked: Asked) -> Asked:
        if (key := json.dumps([asked.state, asked.questions])) in known:
            return known[key]
        if hasattr(oracle, "answers"):
            expected = oracle.answers(asked.state, asked.questions)
        else:
            expected = [oracle.probabilities(asked.state, question) for question in asked.questions.values()]
        return known.setdefault(key, replace(asked, expected=expected))

    stages = _main_job(bool(check.setup.gpus)) if name == MAIN else _other_job()
    return folder, {stage: list(map(answered, each)) for stage, each in stages.items()}


def _hold_to_oracle(check: Check, name: str, engine: str, folder: Path, stages: Stages) -> None:
    settings: dict[str, Any] = {"engine": engine, "repeat_cache_mib": 0, "deadline_seconds": 240}
    if engine == "vllm":
        settings["engine_args"] = check.engine_args
    if engine == "vllm" and name != MAIN and check.setup.gpus:
        # vLLM sizes its cache by the memory that is free, and here others start at the same time.
        share = {"gpu_memory_utilization": 0.1, "max_num_seqs": 32}
        settings |= {"cache_gib": _CACHE_GIB, "engine_args": share | check.engine_args}
    with Decider(folder, **settings) as decider:
        for stage, asked in stages.items():
            with check.results.reporting(name, engine, stage):
                if stage == _LOADED:
                    pairs = asyncio.run(_under_load(decider, asked))
                else:
                    pairs = [(each, decider.decide(each.state, each.questions)) for each in asked]
                must_hit = stage in (_CACHED, _GROWN) and decider.provenance.shares_prefixes
                bounds = _REAL_BOUNDS if check.is_real else BFLOAT16
                check.results.add(name, engine, stage, *verdict(pairs, bounds, must_hit=must_hit))


async def _under_load(decider: Decider, asked: list[Asked]) -> list[tuple[Asked, Decision]]:
    """Each request is sent three times, in a random order. One of the three is cancelled at a random moment."""
    draw, pairs = random.Random(0), []
    waiting = [(each, is_cancelled) for each in asked for is_cancelled in (True, False, False)]
    draw.shuffle(waiting)

    async def client() -> None:
        while waiting:
            each, is_cancelled = waiting.pop()
            ask = partial(decider.adecide, each.state, each.questions)
            if not is_cancelled:
                pairs.append((each, await ask()))
                continue
            await asyncio.wait([task := asyncio.create_task(ask())], timeout=10 ** draw.uniform(-3, 0))
            if not task.cancel():
                pairs.append((each, task.result()))

    await asyncio.gather(*(client() for _ in range(_IN_FLIGHT)))
    return pairs


def verdict(pairs: list[tuple[Asked, Decision]], bounds: tuple[float, float], *, must_hit: bool) -> list[object]:
    """Returns a row's cells from the answers on.

    The margin says how many times nearer an answer is to its own oracle than to that of a typical other state, at the
    least. With random weights a state may move the answers by less than the bounds, which then miss a wrong one.
    """
    found = [(asked, list(map(vector, decision.answers.values()))) for asked, decision in pairs]
    gaps = [distance(a, e) for asked, actual in found for a, e in zip(actual, asked.expected, strict=True)]
    largest = numpy.max(gaps, axis=0)

    def margin_of(asked: Asked, actual: list[list[float]]) -> float:
        others = [other for other, _ in found if other.questions == asked.questions and other.state != asked.state]
        typical = statistics.median(_spread(actual, other.expected) for other in others)
        return typical / max(_spread(actual, asked.expected), 1e-9)

    margin = min(starmap(margin_of, found))
    cached = sum(decision.usage.cached_tokens for _, decision in pairs)
    share = cached / (cached + sum(decision.usage.computed_tokens for _, decision in pairs))
    faults = {
        f"the bounds are {bounds[0]} and {bounds[1]}": not all(largest <= bounds),
        "an answer could be another state's": not margin > _LEAST_MARGIN,
        "the cache was not used": must_hit and share < 0.25,
    }
    result = "; ".join(fault for fault, is_found in faults.items() if is_found)
    numbers = [len(gaps), f"{share:.0%}", f"{largest[0]:.4f}", f"{largest[1]:.3f}", f"{min(margin, 999):.1f}×"]
    return [*numbers, f"{FAILED}: {result}" if result else "agrees"]


def _spread(answers: Sequence[Sequence[float]], others: Sequence[Sequence[float]]) -> float:
    """Returns the root mean square of the differences between two requests' centred logprobs."""
    differences = [numpy.log(a) - numpy.log(b) for a, b in zip(answers, others, strict=True)]
    return float(numpy.concatenate([each - each.mean() for each in differences]).std())
