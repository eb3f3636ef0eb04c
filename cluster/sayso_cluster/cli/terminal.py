"""What the commands show a person."""

import json
import sys
import threading
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

_HEARTBEAT_SECONDS = 30


def printable(text: str) -> str:
    """Writes control characters as escapes, so that nobody's text can steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row has the headings, and the first column the names."""
    table = Table(box=None, pad_edge=False)
    for at, heading in enumerate(rows[0]):
        table.add_column(heading, justify="right" if at else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*row)
    console().print(table)


class Steps:
    """The current step on standard error: a spinner on a terminal, and plain lines in a log."""

    def __init__(self) -> None:
        self._step = ""
        self._began = time.monotonic()
        self._done = threading.Event()
        self._spinner = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            # Left alone, a download's own progress bar takes over the line while it runs.
            redirect_stderr=False,
        )
        self._task = self._spinner.add_task("")

    def __call__(self, step: str) -> None:
        if (step := printable(step)) != self._step:
            self._step = step
            self._spinner.update(self._task, description=step)
            if not self._spinner.live.is_started:
                self._log()

    def _log(self) -> None:
        print(f"[{time.monotonic() - self._began:4.0f} s] {self._step}", file=sys.stderr, flush=True)

    def _beat(self) -> None:
        while not self._done.wait(_HEARTBEAT_SECONDS):
            self._log()

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._spinner.start()
        else:
            threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._spinner.live.is_started:
            self._spinner.stop()
