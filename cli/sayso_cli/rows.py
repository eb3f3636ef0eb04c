"""The flags, target and progress bar of the commands that read a user's rows."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.markup import escape

from sayso.errors import ModelChangedError, SaysoError
from sayso.operation.settings import ModelSettings
from sayso_cli.flags import DEFAULT_URL
from sayso_cli.terminal import Steps, echo, printable, progress_bars

if TYPE_CHECKING:
    from sayso.client.base import BaseDecider
    from sayso.data.jobs import Progress

_LOG_SECONDS = 10

RowsFile = Annotated[Path, typer.Argument(help="CSV, TSV, .xlsx, JSON Lines, JSON or Parquet; gzip too.")]
Text = Annotated[
    list[str] | None,
    typer.Option(help="The column that is the state. Repeat it for an object of several.", show_default="text"),
]
Encoding = Annotated[str | None, typer.Option(help="The file's encoding, if it is neither UTF-8 nor UTF-16.")]
Sheet = Annotated[
    str | None, typer.Option(help="The workbook's sheet.", show_default="the only one that has the columns")
]
HeaderLine = Annotated[
    int | None,
    typer.Option(help="The line that names the columns, counted from 1.", show_default="found", min=1, max=2**31),
]
Quoting = Annotated[
    bool | None,
    typer.Option(
        "--quoting/--no-quoting",
        help="Whether quotes enclose cells. Without quoting, they are text and each line is a row.",
        show_default="in CSV they do; in TSV it is found",
    ),
]
UrlModel = Annotated[str, typer.Option(help="The model that requests to the server name.")]
Concurrency = Annotated[
    int | None, typer.Option(help="The most requests in flight. Default: enough to fill every replica.", min=1)
]


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """Says where rows are sent: to a model in this process if there are `settings`, and otherwise to `url`."""

    url: str | None
    settings: ModelSettings | None
    url_model: str
    timeout: float
    concurrency: int | None

    @contextmanager
    def open(self) -> Iterator[tuple["BaseDecider", "Progress"]]:
        """Yields the decider, and a callback that shows a job's progress."""
        from sayso import Client, Decider

        decider: BaseDecider
        if self.settings:
            with Steps() as steps:
                steps(f"Loading {self.settings.model}")
                decider = Decider(**self.settings.model_dump())
        else:
            decider = Client(self.url or DEFAULT_URL, model=self.url_model, deadline_seconds=self.timeout)
        with decider, ExitStack() as stack:
            progress = _ShownProgress(stack)
            try:
                yield decider, progress
            except (KeyboardInterrupt, SaysoError) as error:
                if progress.step and not isinstance(error, ModelChangedError):
                    echo("Stopped. The rows so far are kept. With the same input, the same command resumes.", err=True)
                raise


class _ShownProgress:
    """Moves a bar on a terminal, and otherwise logs every 10 s."""

    def __init__(self, stack: ExitStack) -> None:
        self.step: str | None = None
        self._stack, self._bars, self._logged_at = stack, progress_bars(), -math.inf
        self._task = self._bars.add_task("")

    def __call__(self, step: str, done: int, total: int) -> None:
        if step != self.step:
            if done:
                echo(f"Keeping {done:,} rows that were answered earlier.", err=True)
            if not self.step:
                self._stack.enter_context(self._bars)
            self.step, self._logged_at = step, -math.inf
            self._bars.reset(self._task, description=escape(printable(step)), total=total, completed=done)
        if not self._bars.disable:
            self._bars.update(self._task, completed=done)
        elif time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            echo(f"{step}: {done:,} of {total:,}", err=True)
