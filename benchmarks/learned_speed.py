"""How fast learned questions are answered, and how long fitting many rows takes."""

import json
import os
import random
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks import learning, page, ratios
from benchmarks.setup import Setup, log
from sayso import Decider, Decision
from sayso.operation.settings import ModelSettings
from sayso.runtime.formats import open_checkpoint
from tests import releases, samples
from tests.commands import ROOT, SAYSO, environment
from tests.fitting.parts import file_for, fit_for

STATES, NOULS, STATE_TOKENS = 16, 100, 500
MANY_ROWS = 100_000


def answering(setup: Setup) -> str:
    """The heads have random weights, which take as long as learned ones."""
    rows = [json.loads(line) for line in (ROOT / "tests/e2e/clinc150/sample.jsonl").read_text().splitlines()]
    intent = {"type": "choice", "instructions": "Which intent?", "criteria": {row["label"]: None for row in rows}}
    nouls = {f"q{at}": samples.noul(f"Is it about topic {at}?") for at in range(NOULS)}

    def opened(model: Path, questions: dict) -> Decider:
        checkpoint = open_checkpoint(ModelSettings(model=str(model)))
        fits = [fit_for(name, question, checkpoint.feature_count) for name, question in questions.items()]
        file = file_for(checkpoint, *fits)
        return Decider(model, engine="transformers", dtype="float32", calibration=file, repeat_cache_mib=0)

    def choices(decider: Decider, questions: dict, count: int, piece: int) -> tuple[int, float]:
        draw, found = random.Random(f"{piece} {list(questions)}"), []
        states = [f"{draw.randrange(10**6)} {row['text']}" for row in draw.sample(rows, count)]
        seconds = ratios.timed(lambda: found.extend(decider.decide_many(states, questions)))
        if not all(isinstance(each, Decision) for each in found):
            raise SystemExit("A state was not answered.")
        return count, seconds

    def about_a_long_state(questions: dict, piece: int) -> tuple[int, float]:
        return 1, ratios.timed(
            partial(smol.decide, samples.words(STATE_TOKENS, f"{piece} {len(questions)}"), questions)
        )

    with opened(releases.download(), nouls | {"intent": intent}) as smol:
        unlearned = {"other": intent | {"instructions": "Which intent is it?"}}
        ways = [partial(choices, smol, questions, STATES) for questions in ({"intent": intent}, unlearned)]
        ways[0](0)
        [wide] = ratios.compare(*ways)
        [many] = ratios.compare(*(partial(about_a_long_state, each) for each in (nouls, {"q0": nouls["q0"]})))
    found = [
        page.speed(f"A learned choice of 150 options, about {STATES} states at a time,", "the same unlearned", wide),
        page.speed(f"A request of {NOULS} learned nouls about {STATE_TOKENS} new tokens", "one noul", many),
    ]
    method = f"SmolLM2-135M on the transformers engine in float32; {ratios.METHOD}"
    return f"{' '.join(found)}\n\n{setup.describe(method=method)}"


def fitting(setup: Setup) -> str:
    """Each row joins halves of two requests of one intent, and one label in twenty is drawn at random."""
    texts, draw, rows = defaultdict(list), random.Random(0), {}
    for row in (*learning.rows_of(setup, "val"), *learning.rows_of(setup, "test")):
        texts[row["label"]].append(row["text"].split())
    while len(rows) < MANY_ROWS:
        first, second = draw.sample(texts[label := draw.choice(intents := list(texts))], 2)
        text = " ".join(first[: len(first) // 2] + second[len(second) // 2 :])
        rows[text] = {"text": text, "label": draw.choice(intents) if draw.random() < 0.05 else label}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("rows.jsonl").write_text("\n".join(map(json.dumps, rows.values())))
        learning.run("suite", "build", folder / "rows.jsonl", "--label", "label", "--fit-share", 1, "-o", folder / "s")
        command = [*SAYSO, "learn", "s", "--model", releases.download(releases.MINILM), "--max-error", "0.1"]
        cells = []
        for what in ("reading their features too", "with their features already read"):
            log(what)
            began, process = time.monotonic(), subprocess.Popen(command, cwd=folder, env=environment())
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("sayso learn failed.")
            cells.append((what, f"{time.monotonic() - began:.0f} s", f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"))
    table = page.table((f"`sayso learn` on {MANY_ROWS:,} rows of 150 options", "time", "peak memory"), cells)
    return f"{table}\n\n{setup.describe(method='all-MiniLM-L6-v2; the whole command; one run')}"
