"""Encoders beside their makers' own packages, and an NLI classifier's accuracy on CLINC150's domains."""

import asyncio
import json
import random
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from scipy.stats import binomtest

from benchmarks import page, ratios
from benchmarks.learning import rows_of
from benchmarks.setup import Setup, log
from sayso import Decider
from sayso.bench.workloads import WORDS
from tests import head_families, makers, releases
from tests.commands import ROOT
from tests.features import read_features

IN_FLIGHT = 32
SPEEDS = ("a lone request", "its time in ms", f"{IN_FLIGHT} in flight", "requests a second")
TEAMS = ["billing", "shipping", "sales"]
TEAM = {"type": "choice", "criteria": dict.fromkeys(TEAMS)}
LAYA_QUESTIONS = {
    "team": TEAM | {"instructions": "Which team takes it?"},
    "refund": {"type": "noul", "instructions": "Does the customer want a refund?"},
}
# Every 15th test row is two of each intent.
ACCURACY_STEP = 15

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


# By name, what puts a model into a folder or finds it, and what opens its two sides.
MODELS = {
    "Laya on ModernBERT-base": (head_families.laya, laya),
    "bart-large-mnli": (lambda _: releases.download(head_families.BART), nli),
    "all-MiniLM-L6-v2": (lambda _: releases.download(releases.MINILM), sentence_encoder),
}


def _compare(sides: Sides, in_flight: int, count: int, pace: ratios.Pace) -> ratios.Ratio:
    """Returns the ratio to the fastest of the makers' ways. They get `in_flight` states in each call."""
    ask, calls = sides

    def states(piece: int) -> list[str]:
        """Every piece has the same lengths, spread evenly over the range, so that no way gets easier pieces."""
        draw = random.Random(piece)
        lengths = draw.sample([5 + round(55 * (at + 0.5) / count) for at in range(count)], count)
        return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]

    async def clients(texts: list[str]) -> None:
        waiting = iter(texts)

        async def client() -> None:
            for state in waiting:
                await ask(state)

        await asyncio.gather(*(client() for _ in range(in_flight)))

    def ours(piece: int) -> tuple[int, float]:
        return count, ratios.timed(partial(runner.run, clients(states(piece))))

    def theirs(call: Callable[[list[str]], object], piece: int) -> tuple[int, float]:
        texts = states(piece)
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


def speed(setup: Setup) -> str:
    device, hardware = ("cuda", "GPU") if setup.gpus else ("cpu", "CPU")
    rows = page.Rows("encoders", ("model", *SPEEDS), [f"{name}, {each}" for each in ("CPU", "GPU") for name in MODELS])
    for name, (build, sides_of) in MODELS.items():
        log(name)
        with tempfile.TemporaryDirectory() as folder, sides_of(build(Path(folder)), device) as sides:
            cells = speeds(sides, setup.scale)
        rows.add(f"{name}, {hardware}", cells, setup.describe(method=f"states of 5 to 60 words; {ratios.METHOD}"))
    return str(rows)


def nli_accuracy(setup: Setup) -> str:
    rows = rows_of(setup, "test")[::ACCURACY_STEP]
    domains = json.loads((setup.clinc150 / "clinc150-domains.json").read_text())
    domain_of = {intent: name.replace("_", " ") for name, intents in domains.items() for intent in intents}
    bare = {"type": "choice", "criteria": dict.fromkeys(domain_of.values())}
    wordings = {
        "none": bare,
        "`What is this request about?`": bare | {"instructions": "What is this request about?"},
        "`This request is about {}.`": bare | {"instructions": "This request is about {}."},
    }
    table = []
    with Decider(head_families.BART) as decider:
        for name, question in wordings.items():
            decisions = decider.decide_many([row["text"] for row in rows], {"q": question})
            pairs = zip(rows, decisions, strict=True)
            right = sum(domain_of[row["label"]] == decision.answers["q"].choice for row, decision in pairs)
            low, high = binomtest(right, len(rows)).proportion_ci(method="wilson")
            table.append((name, f"{right / len(rows):.1%}", f"{low:.0%} to {high:.0%}"))
            log(str(table[-1]))
    method = f"{head_families.BART}; every {ACCURACY_STEP}th row of CLINC150's test set, {len(rows)} in all"
    return f"{page.table(('instructions', 'accuracy', '95% interval'), table)}\n\n{setup.describe(method=method)}"
