"""A merged adapter: its speed beside its base model, and its error beside an adapter that is kept apart."""

import math
import statistics
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from benchmarks import page, ratios, systems
from benchmarks.setup import Setup, log
from benchmarks.turns import Turns
from sayso import Decider
from sayso.bench.workloads import Item, Shape, generate
from tests import releases, samples
from tests.oracle import Oracle, vector

RANK = 256
REQUESTS, CONCURRENCY = 4, 4
# A chat model and JADE word a choice alike, so their prompts differ only in the system message.
CHOICE = {"q": samples.choice(8)}
# The test adapter's update is multiplied by each of these. The smaller an update, the more of it could be rounded away.
UPDATE_SCALES = (1, 0.1, 0.01)
ERROR_STATES = [samples.words(10, seed) for seed in range(12)]


def speed(setup: Setup) -> str:
    def way(system: systems.System, piece: int) -> tuple[int, float]:
        states = generate("unique", Shape(1, min_words=500, max_words=500), str(piece), REQUESTS * setup.scale)
        run = system([Item(item.state, CHOICE) for item in states], CONCURRENCY * setup.scale)
        return REQUESTS * setup.scale, run.seconds

    base, turns = setup.model("hybrid"), Turns(setup, setup.engine_cores)
    with tempfile.TemporaryDirectory() as folder:
        adapted = releases.jade(Path(folder), base, rank=RANK)
        with (
            turns.start(systems.sayso(setup, adapted)) as merged,
            turns.start(systems.sayso(setup, base)) as alone,
        ):
            [ratio] = ratios.compare(partial(way, merged), partial(way, alone))
    speed = page.speed(f"A merged adapter of rank {RANK}", "its base model alone", ratio)
    return f"{speed}\n\n{setup.describe('hybrid', ratios.METHOD)}"


def _served(release: Path, *, merge: bool) -> list[list[float]]:
    with Decider(release, engine="transformers", dtype="bfloat16", merge_adapter=merge) as decider:
        return [vector(decision.answers["q"]) for decision in decider.decide_many(ERROR_STATES, CHOICE)]


def _in_float32(release: Path, update: Literal["exact", "rounded", "left out"]) -> list[list[float]]:
    """Returns the oracle's probabilities. A rounded update is merged into bfloat16 weights, the head's too."""
    import torch
    from peft.tuners.lora import Linear

    oracle = Oracle(release)
    for layer in oracle.model.modules():
        if isinstance(layer, Linear):
            layer.enable_adapters(update == "exact")
            if update == "rounded":
                weight = layer.base_layer.weight + layer.get_delta_weight("default")
                layer.base_layer.weight = torch.nn.Parameter(weight.bfloat16().float())
    return [oracle.probabilities(state, CHOICE["q"]) for state in ERROR_STATES]


def _gap(found: list[list[float]], expected: list[list[float]]) -> str:
    """Returns the root mean square of the differences between the log probabilities."""
    pairs = zip(chain(*found), chain(*expected), strict=True)
    return f"{math.sqrt(statistics.fmean(math.log(a / b) ** 2 for a, b in pairs)):.3f}"


def error(setup: Setup) -> str:
    rows = []
    for scale in UPDATE_SCALES:
        log(f"an update of {scale} times the usual")
        with tempfile.TemporaryDirectory() as folder:
            release = releases.jade(Path(folder), releases.download(), update_scale=scale)
            exact, *ways = (_in_float32(release, update) for update in ("exact", "left out", "rounded"))
            ways += [_served(release, merge=merge) for merge in (True, False)]
            rows.append((f"{scale:g}×", *(_gap(way, exact) for way in ways)))
    headings = ("the adapter's update", "left out", "merged: the weights' rounding alone", "merged", "kept apart")
    table = page.table(headings, rows)
    method = f"SmolLM2-135M with a random adapter; the transformers engine; {len(ERROR_STATES)} choices of 8"
    return f"{table}\n\n{setup.describe(method=method)}"
