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
from rich.markup import escape
from rich.progress import Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Table

from sayso.fitting.display import printable as printable

_HEARTBEAT_SECONDS = 20
_NARROWEST_NAMES = 8


def echo(text: str, *, err: bool = False) -> None:
    """Prints one line that may hold text from a user or a server."""
    typer.echo(printable(text), err=err)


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
    """Shows the current step on standard error: a bar on a terminal, and plain lines in a log. It is a `Progress`."""

    def __init__(self) -> None:
        # Whether a step has had rows to count.
        self.has_counted = False
        self._step, self._done, self._total = "", 0, 0
        self._began = time.monotonic()
        self._ended = threading.Event()
        count = TaskProgressColumn("{task.completed:,.0f} of {task.total:,.0f}")
        columns, out = (*Progress.get_default_columns(), TimeElapsedColumn(), count), Console(stderr=True)
        # Left alone, a download's own progress bar takes over the line while it runs.
        self._bars = Progress(*columns, console=out, transient=True, redirect_stdout=False, redirect_stderr=False)
        self._bars.disable = not sys.stderr.isatty()

    def __call__(self, step: str, done: int = 0, total: int = 0) -> None:
        is_new, self._step, self._done, self._total = step != self._step, step, done, total
        if is_new:
            self.has_counted |= total > 0
            if done:
                self._bars.console.out(f"Keeping {done:,} rows that were answered earlier.", highlight=False)
            for task in self._bars.task_ids:
                self._bars.remove_task(task)
            self._task = self._bars.add_task(escape(printable(step)), total=total or None, completed=done)
        if not self._bars.disable:
            self._bars.update(self._task, completed=done)
        elif is_new:
            self._log()

    def _log(self) -> None:
        count = f": {self._done:,} of {self._total:,}" if self._total else ""
        echo(f"[{time.monotonic() - self._began:4.0f} s] {self._step}{count}", err=True)

    def _beat(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            if self._step:
                self._log()

    def __enter__(self) -> Self:
        if self._bars.disable:
            threading.Thread(target=self._beat, daemon=True).start()
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._bars.stop()
