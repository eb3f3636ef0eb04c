"""What the parts share: the run's options, its results, and a process for each piece of work."""

import json
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import page
from benchmarks.ratios import Pace
from benchmarks.setup import Setup
from sayso.errors import one_line
from tests import releases

FAILED = "**failed**"


@dataclass(frozen=True)
class Results:
    """A Markdown table that any process may add to. A run that is cut short keeps its rows so far."""

    file: Path

    def begin(self, caption: str, headings: Sequence[str]) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text("")
        self._write(f"{caption}\n\n{page.table(headings, [])}")

    def add(self, *cells: object) -> None:
        self._write(f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |")

    @contextmanager
    def reporting(self, *names: str) -> Iterator[None]:
        """Turns a failure into a row, so that the rest of the part still runs."""
        try:
            yield
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            self.add(*names, f"{FAILED}: {one_line(error)[:300]}")

    def has_failures(self) -> bool:
        return FAILED in self.file.read_text()

    def _write(self, text: str) -> None:
        print(text, flush=True)
        with self.file.open("a") as file:
            file.write(f"{text}\n")


@dataclass(frozen=True)
class Check:
    """One part's run."""

    setup: Setup
    # Whether the models have their real shapes, and not the small ones of a rehearsal.
    is_real: bool
    # It holds the models, and is removed afterwards.
    work: Path
    engine_args: dict[str, Any]
    results: Results

    @property
    def device(self) -> str:
        return "cuda" if self.setup.gpus else "cpu"

    @property
    def pace(self) -> Pace:
        return Pace(seconds=2, most_rounds=5) if self.is_real else Pace(seconds=0.1, most_rounds=3)

    @property
    def tokenizer(self) -> Path:
        return self.work / "tokenizer"

    def folder(self, name: str) -> Path:
        (self.work / name).mkdir(exist_ok=True)
        return self.work / name

    def caption(self) -> str:
        shapes = "real shapes" if self.is_real else "small shapes, so this is a rehearsal and its times say nothing"
        given = f"; engine arguments `{json.dumps(self.engine_args)}`" if self.engine_args else ""
        versions = f"PyTorch {version('torch')}; transformers {version('transformers')}"
        return f"*{self.setup.machine}; {versions}{given}; random weights in {shapes}.*"


def run_apart(work: Callable[..., Any], check: Check, *args: Any) -> Any:
    """Calls `work` in a new process, whose end gives all of its GPU memory back, and whose crash ends no other."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (check,)) as process:
        return process.submit(work, check, *args).result()


def _prepare(check: Check) -> None:
    os.environ[releases.TOKENIZER_VARIABLE] = str(check.tokenizer)
