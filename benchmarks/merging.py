"""A merged adapter: its speed beside its base model, and its error beside an adapter that is kept apart."""

import math
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import page, ratios, systems
from benchmarks.setup import Setup, log
from benchmarks.turns import Turns
from sayso import Decider
from sayso.tools.bench.workloads import Item, Shape, generate
from tests import releases, samples
from tests.oracle import Oracle, vector

RANK = 256
REQUESTS, CONCURRENCY = 4, 4
# A chat model and JADE word a choice alike, so their prompts differ only in the system message.
CHOICE = {"q": samples.choice(8)}
# The test adapter's update is multiplied by each of these. The smaller an update, the more of it could be rounded away.
UPDATE_SCALES = (1, 0.1, 0.01)
ERROR_STATES = 12


def speed(setup: Setup) -> str:
    def way(system: systems.System, piece: int) -> tuple[int, float]:
        states = generate("unique", Shape(1, min_words=500, max_words=500), str(piece), REQUESTS * setup.scale)
        run = system([Item(item.state, CHOICE) for item in states], CONCURRENCY * setup.scale)
        return REQUESTS * setup.scale, run.seconds

    base, turns = setup.model("hybrid"), Turns(setup, setup.engine_cores)
    with tempfile.TemporaryDirectory() as folder:
        adapted = releases.jade(Path(folder), base, rank=RANK)
        with (
            turns.start(systems.sayso(setup, adapted, "hybrid")) as merged,
            turns.start(systems.sayso(setup, base, "hybrid")) as alone,
        ):
            [ratio] = ratios.compare(partial(way, merged), partial(way, alone))
    table = page.speed(f"a merged adapter of rank {RANK}", "its base model alone", ratio)
    return f"{table}\n\n{setup.describe('hybrid', ratios.METHOD)}"


def _error(release: Path, oracle: Oracle, *, merge: bool) -> float:
    """Returns the root mean square of the differences from the oracle's log probabilities."""
    states, gaps = [samples.words(10, seed) for seed in range(ERROR_STATES)], []
    with Decider(release, engine="transformers", dtype="bfloat16", merge_adapter=merge) as decider:
        for state, decision in zip(states, decider.decide_many(states, CHOICE), strict=True):
            pairs = zip(vector(decision.answers["q"]), oracle.probabilities(state, CHOICE["q"]), strict=True)
            gaps += [math.log(found / expected) for found, expected in pairs]
    return math.sqrt(statistics.fmean(gap**2 for gap in gaps))


def error(setup: Setup) -> str:
    rows = []
    for scale in UPDATE_SCALES:
        log(f"an update of {scale} times the usual")
        with tempfile.TemporaryDirectory() as folder:
            release = releases.jade(Path(folder), releases.download(), update_scale=scale)
            oracle = Oracle(release)
            rows.append((f"{scale:g}×", *(f"{_error(release, oracle, merge=merge):.3f}" for merge in (True, False))))
    table = page.table(("the adapter's update", "merged", "kept apart"), rows)
    method = f"SmolLM2-135M with a random adapter, on the transformers engine in bfloat16; {ERROR_STATES} choices of 8"
    return f"{table}\n\n{setup.describe(method=method)}"
