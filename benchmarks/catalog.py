"""What routes cost: a shadow with the decision log beside neither, and a cascade beside each of its models."""

import asyncio
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median

from benchmarks import ratios, systems
from benchmarks.instant import PACED_TOKENS_A_SECOND
from benchmarks.learning import FOLDER, build_suite, rows_of, run
from benchmarks.setup import Setup, log
from sayso.bench.load import ServerUnderLoad, open_loop
from sayso.bench.workloads import Shape, generate
from sayso.server.decision_log import lines
from tests import releases
from tests.commands import Server, serving

# Requests come at random moments, so at this rate some of them wait for others.
SHAPE, RATE, PIECE = Shape(2, min_words=100, max_words=100), 14, 42
CASCADE = {"small": releases.MINILM, "large": "sentence-transformers/all-mpnet-base-v2"}
MAX_ERROR, BATCH = 0.03, 250


def _latency(server: Server, piece: int) -> tuple[int, float]:
    """Counts each request of a turn at that turn's median. Both servers get the same arrivals."""

    async def load() -> float:
        async with ServerUnderLoad(server.url, "asked", None, 60) as target:
            samples = await open_loop(
                target, generate("unique", SHAPE, str(piece), PIECE), RATE, str(piece), lambda: None
            )
        if failed := next((sample for sample in samples if sample.error), None):
            raise SystemExit(failed.reason)
        return median(sample.seconds for sample in samples)

    return PIECE, PIECE * asyncio.run(load())


def shadow(setup: Setup) -> str:
    model = releases.download()
    common = {"models": {name: {"model": str(model)} for name in ("live", "other")}, "cpus_per_replica": 1}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "off").write_text("asked: live")
        (folder / "on").write_text("asked: {model: live, shadow: other}")
        cluster = partial(systems.variant, "paced", model, gpus_per_replica=0, **common)
        with cluster(routes_file=f"{folder}/off") as off, cluster(routes_file=f"{folder}/on", decision_log=name) as on:
            _latency(off, 0), _latency(on, 0)
            [ratio] = ratios.compare(partial(_latency, off), partial(_latency, on))
            time.sleep(1)
        live, shadowed = (len(list(lines.read(folder, kind))) for kind in (lines.DecisionLine, lines.ShadowLine))
    found = (
        f"With a shadow and the decision log, a live request's p50 is {ratio} the {1000 / ratio.ours:.1f} ms without "
        f"them, and {shadowed:,} of {live:,} shadows were answered."
    )
    load = f"{RATE} requests a second at random moments; engines paced to {PACED_TOKENS_A_SECOND:,} tokens a second"
    return f"{found}\n\n{setup.describe(method=f'HAProxy mode; {load}; {ratios.METHOD}')}"


def cascade(setup: Setup) -> str:
    suite, rows, models = build_suite(setup), rows_of(setup, "test"), {}
    for name, model in CASCADE.items():
        log(f"learning on {model}")
        releases.download(model)
        run("learn", suite.folder, "--model", model, "--max-error", MAX_ERROR, "-o", FOLDER / f"{name}.json")
        models[name] = {"model": model, "calibration": str(FOLDER / f"{name}.json"), "repeat_cache_mib": 0}
    (FOLDER / "routes.yaml").write_text("both: {cascade: [small, large]}")
    questions = json.loads((suite.folder / "questions.json").read_text())

    def ask(name: str, piece: int) -> list[dict]:
        """Each piece is spread over all of the intents."""
        states = [row["text"] for row in rows[piece % pieces :: pieces]]
        reply = server.post("/v1/systemone/batch", model=name, states=states, questions=questions)
        return [result["answers"]["label"] for result in reply.json()["results"]]

    def way(name: str, piece: int) -> tuple[int, float]:
        return BATCH, ratios.timed(partial(ask, name, piece))

    pieces, names = len(rows) // BATCH, ("small", "both", "large")
    labels = [row["label"] for piece in range(pieces) for row in rows[piece::pieces]]
    with serving("--models", json.dumps(models), "--routes-file", FOLDER / "routes.yaml", "--no-cluster") as server:
        answers = {name: [answer for piece in range(pieces) for answer in ask(name, piece)] for name in names}
        [cost] = ratios.compare(partial(way, "large"), partial(way, "both"))
    small, both, large = (
        fmean(answer["choice"] == label for answer, label in zip(answers[name], labels, strict=True)) for name in names
    )
    referred = fmean(answer["x_model"] == "large" for answer in answers["both"])
    found = (
        f"With labels, all-MiniLM-L6-v2 gets {small:.1%} right, and all-mpnet-base-v2 {large:.1%}. Their cascade gets "
        f"{both:.1%}, refers {referred:.0%} of the states, and takes {cost} the large model's time."
    )
    method = f"CLINC150's {len(labels):,} test rows in batches of {BATCH}; `--max-error {MAX_ERROR}`; {ratios.METHOD}"
    return f"{found}\n\n{setup.describe(method=f'one process without Ray; {method}')}"
