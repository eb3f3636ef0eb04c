"""What the commands show a person."""

import json
import sys
import threading
import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import Self

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from sayso.fitting.display import printable as printable

_HEARTBEAT_SECONDS = 30
_NARROWEST_NAMES = 8


def echo(text: str, *, err: bool = False) -> None:
    """Prints one line that may hold text from a user or a server."""
    typer.echo(printable(text), err=err)


def progress_bars() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row has the headings, and the first column the names."""
    rows = [list(map(printable, row)) for row in rows]
    out, columns = console(), list(zip_longest(*rows, fillvalue=""))
    # Rich would break words and numbers to fit. Where that leaves room for the names, cells wrap at their spaces.
    whole = sum(max(map(cell_len, column)) + 2 for column in columns) - 2
    words = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns[1:]]
    wraps = sum(words) + len(words) + _NARROWEST_NAMES <= out.width < whole
    table = Table(box=None, pad_edge=False, collapse_padding=wraps)
    table.add_column(rows[0][0], overflow="fold")
    for heading, width in zip(rows[0][1:], words, strict=True):
        table.add_column(heading, justify="right", overflow="fold", width=width if wraps else None)
    for row in rows[1:]:
        table.add_row(*row)
    out.print(table)


class Steps:
    """Shows the current step on standard error: a spinner on a terminal, and plain lines in a log."""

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
