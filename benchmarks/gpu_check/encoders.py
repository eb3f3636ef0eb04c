"""Encoders beside their makers' packages, alone and under load."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import ratios
from benchmarks.encoders import LAYA_QUESTIONS, TEAM, TEAMS, of_words
from benchmarks.gpu_check import models
from benchmarks.gpu_check.check import Check, run_apart
from sayso import Decider
from tests import makers
from tests.commands import ROOT
from tests.features import read_features

IN_FLIGHT = 32
SPEEDS = ("a lone request", "its time in ms", f"{IN_FLIGHT} in flight", "requests a second")

# How Sayso answers one state, and each of the ways in which the makers' package answers some.
Sides = tuple[Callable[[str], Awaitable[object]], list[Callable[[list[str]], object]]]


@contextmanager
def laya(folder: Path, device: str) -> Iterator[Sides]:
    whole = partial(makers.module("laya").load(str(folder), device=device).predict_batch, questions=LAYA_QUESTIONS)
    with Decider(folder, repeat_cache_mib=0) as decider:
        ours = partial(decider.adecide, questions=LAYA_QUESTIONS)
        yield ours, [whole, partial(whole, batch_size=8, sort_by_length=True)]


@contextmanager
def nli(folder: Path, device: str) -> Iterator[Sides]:
    from transformers import pipeline

    with Decider(folder, repeat_cache_mib=0) as decider:
        classify = pipeline("zero-shot-classification", model=str(folder), device=device)

        def theirs(states: list[str]) -> object:
            return classify(sorted(states, key=len), candidate_labels=TEAMS, batch_size=96 if device == "cuda" else 12)

        yield partial(decider.adecide, questions={"team": TEAM}), [theirs]


@contextmanager
def sentence_encoder(folder: Path, device: str) -> Iterator[Sides]:
    sys.path.append(str(ROOT / ".cache/scikit-learn"))
    from sentence_transformers import SentenceTransformer

    with Decider(folder, repeat_cache_mib=0) as decider:
        model = SentenceTransformer(str(folder), device=device)
        yield lambda state: read_features(decider, state), [model.encode]


def _compare(sides: Sides, in_flight: int, count: int, pace: ratios.Pace) -> ratios.Ratio:
    """Returns the ratio to the fastest of the makers' ways. They get `in_flight` states in each call."""
    ask, calls = sides

    async def clients(texts: list[str]) -> None:
        waiting = iter(texts)

        async def client() -> None:
            for state in waiting:
                await ask(state)

        await asyncio.gather(*(client() for _ in range(in_flight)))

    def ours(piece: int) -> tuple[int, float]:
        return count, ratios.timed(partial(runner.run, clients(of_words(count, piece))))

    def theirs(call: Callable[[list[str]], object], piece: int) -> tuple[int, float]:
        texts = of_words(count, piece)
        return count, ratios.timed(lambda: [call(texts[at : at + in_flight]) for at in range(0, count, in_flight)])

    with asyncio.Runner() as runner:
        ways = [ours, *(partial(theirs, call) for call in (calls if in_flight > 1 else calls[:1]))]
        for way in ways:
            way(0)
        return min(ratios.compare(*ways, pace=pace), key=lambda ratio: ratio.value)


def speeds(sides: Sides, scale: int, pace: ratios.Pace = ratios.THOROUGH) -> list[str]:
    """Returns a cell for each of `SPEEDS`."""
    lone, busy = _compare(sides, 1, 4 * scale, pace), _compare(sides, IN_FLIGHT, IN_FLIGHT * scale, pace)
    return [str(lone), f"{1000 / lone.ours:.1f}", str(busy), f"{busy.ours:,.1f}"]


HEADINGS = ("model", *SPEEDS)
MODELS = {
    "laya": (models.laya, laya),
    "nli": (models.nli, nli),
    "minilm": (models.minilm, sentence_encoder),
}


def run(check: Check, names: Sequence[str]) -> None:
    for name in names:
        with check.results.reporting(name):
            run_apart(_measure, check, name)


def _measure(check: Check, name: str) -> None:
    build, sides_of = MODELS[name]
    with sides_of(build(check, check.folder(name)), check.device) as sides:
        check.results.add(name, *speeds(sides, check.setup.scale, check.pace))
