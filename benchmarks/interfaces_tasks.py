"""What benchmarks/interfaces.py asks, and how long the engine alone takes for it."""

import asyncio
import itertools
import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sayso import Decider
from sayso.bench.workloads import WORDS
from sayso.core.decision import Request
from sayso.core.questions import parse_questions
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.base import Job
from sayso.runtime.formats import open_checkpoint
from tests import releases, samples
from tests.commands import ROOT
from tests.fitting.parts import file_for, fit_for, wide
from tests.tickets import invoke

OPTIONS, MOST_OPTIONS, ROWS_TO_LEARN = 77, 4096, 3080
REQUESTS = [json.loads(line) for line in (ROOT / "tests/e2e/clinc150/sample.jsonl").read_text().splitlines()]
INTENTS = dict.fromkeys(row["label"] for row in REQUESTS[:OPTIONS])
INTENT = {"intent": {"type": "choice", "instructions": "Which intent?", "criteria": INTENTS}}
_NUMBERS = itertools.count(100_000)


def states(count: int, piece: int, most_requests: int = 1) -> list[str]:
    """Each joins up to so many of CLINC150's requests. A new number opens it, so that no cache has seen it."""
    draw = random.Random(piece)
    parts = (draw.sample(REQUESTS, draw.randint(1, most_requests)) for _ in range(count))
    return [" ".join([str(next(_NUMBERS)), *(row["text"] for row in rows)]) for rows in parts]


def write_rows(file: Path, count: int, options: int = OPTIONS) -> list[str]:
    """Writes labelled rows, and returns their texts. Each is its option's text, with a fifth of the words replaced."""
    draw, rows = random.Random(count), []
    for at in range(count):
        variant, index = divmod(at % options, OPTIONS)
        text, label = REQUESTS[index]["text"], REQUESTS[index]["label"]
        if variant:
            text, label = f"{WORDS[variant]} {text}", f"{label} {WORDS[variant]}"
        words = [draw.choice(WORDS) if draw.random() < 0.2 else word for word in text.split()]
        rows.append({"text": " ".join([str(next(_NUMBERS)), *words]), "label": label})
    file.write_text("\n".join(map(json.dumps, rows)))
    return [row["text"] for row in rows]


@dataclass(frozen=True)
class Task:
    """A model with its questions. A large input has `many` states."""

    model: Path
    questions: dict[str, Any]
    many: int
    fits: str | None = None

    @property
    def flags(self) -> list[object]:
        return ["--calibration", self.fits] if self.fits else []

    def open(self) -> Decider:
        return Decider(self.model, calibration=self.fits)

    @contextmanager
    def loaded(self) -> Iterator["Loaded"]:
        with self.open() as decider:
            yield Loaded(self, decider)


@dataclass(frozen=True)
class Loaded:
    task: Task
    decider: Decider

    def engine_seconds(self, texts: list[str], *, warm_only: bool = False) -> float:
        """The engine gets all the prompts at once, already tokenized, and nothing is made of its outputs."""
        replica, questions, by_prefix = self.decider._replica, parse_questions(self.task.questions), defaultdict(list)
        for text in texts:
            for prompt in replica.checkpoint.prompts(Request(text, questions)):
                by_prefix[prompt.prefix.key].append(prompt)
        jobs = [Job(prompts, warm_only=warm_only) for prompts in by_prefix.values()]

        async def run() -> float:
            began = time.perf_counter()
            await asyncio.gather(*map(replica.engine.run, jobs))
            return time.perf_counter() - began

        return self.decider._background.run(run)

    @property
    def precision(self) -> str:
        return self.decider._replica.engine.precision


def learned(folder: Path) -> Task:
    """The fit comes from `sayso learn` itself, so that it is served in the precision that a user would get."""
    model = releases.download(releases.MINILM)
    write_rows(folder / "learned.jsonl", ROWS_TO_LEARN)
    (folder / "intent.json").write_text(json.dumps(INTENT))
    invoke(f"suite build {folder}/learned.jsonl --question {folder}/intent.json --label label -o {folder}/learned")
    invoke(f"learn {folder}/learned --model {model} -o {folder}/fits.json")
    return Task(model, INTENT, 64, f"{folder}/fits.json")


def widest(folder: Path) -> Task:
    """The head has random weights, which take as long as learned ones."""
    model, question = releases.download(releases.MINILM), wide(MOST_OPTIONS)
    checkpoint = open_checkpoint(ModelSettings(model=str(model)))
    (file := folder / "widest.json").write_text(file_for(checkpoint, fit_for("q", question, checkpoint.feature_count)))
    return Task(model, {"q": question}, 32, str(file))


def unlearned(folder: Path) -> Task:
    questions = {f"q{at}": samples.noul(f"Is it about {word}?") for at, word in enumerate(WORDS[:4])}
    return Task(releases.download(), questions, 4)


TASKS = {"learned": learned, "widest": widest, "unlearned": unlearned}
