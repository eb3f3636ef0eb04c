"""The flags, target and progress bar of the commands that read a user's rows."""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from sayso.errors import SaysoError
from sayso.operation.settings import ModelSettings
from sayso_cli.flags import DEFAULT_URL
from sayso_cli.terminal import Steps, progress_bars

if TYPE_CHECKING:
    from sayso.data import run
    from sayso.data.targets import Target

T = TypeVar("T")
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
Precision = Annotated[float, typer.Option(help="The accuracy that coverage is measured at.", min=0, max=1)]
UrlModel = Annotated[str, typer.Option(help="The model that requests to the server name.")]
Concurrency = Annotated[
    int | None, typer.Option(help="The most requests in flight. Default: enough to fill every replica.", min=1)
]
QuestionFile = Annotated[Path, typer.Option("--question", help="A JSON file of System One questions.", metavar="FILE")]


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """Says where rows are sent: to a model in this process if there are `settings`, and otherwise to `url`."""

    url: str | None
    settings: ModelSettings | None
    url_model: str
    timeout: float
    concurrency: int | None

    def run(self, work: Callable[["Target", "run.Progress"], Coroutine[Any, Any, T]]) -> T:
        """Opens the target, and runs `work` on it with a progress bar."""
        from sayso.client.transport import KEY_VARIABLE
        from sayso.data import targets
        from sayso.runtime.decider import Decider

        async def ask_server() -> T:
            url, key = self.url or DEFAULT_URL, os.environ.get(KEY_VARIABLE)
            async with targets.connect(url, self.url_model, key, self.timeout, self.concurrency) as server:
                return await work(server, begin)

        has_begun = False

        def begin(total: int, done: int) -> Callable[[], None]:
            nonlocal has_begun
            has_begun = True
            if done:
                typer.echo(f"Keeping {done:,} rows that were answered earlier.", err=True)
            return _bar(stack, total, done)

        try:
            with ExitStack() as stack:
                if not self.settings:
                    return asyncio.run(ask_server())
                with Steps() as steps:
                    steps(f"Loading {self.settings.model}")
                    decider = stack.enter_context(Decider(**self.settings.model_dump()))
                return asyncio.run(work(targets.LocalModel(decider, self.settings, self.concurrency), begin))
        finally:
            if has_begun and isinstance(sys.exception(), KeyboardInterrupt | SaysoError):
                typer.echo(
                    "Stopped. The rows so far are kept. With the same input, the same command resumes.", err=True
                )


def _bar(stack: ExitStack, total: int, done: int) -> Callable[[], None]:
    """Returns a function to call after each row. It moves a bar on a terminal, and otherwise logs every 10 s."""
    if sys.stderr.isatty():
        bar = stack.enter_context(progress_bars())
        task = bar.add_task("Resuming" if done else "Deciding", total=total, completed=done)
        return lambda: bar.advance(task)
    logged_at = -float("inf")

    def tick(rows: int = 1) -> None:
        nonlocal done, logged_at
        done += rows
        if time.monotonic() - logged_at > _LOG_SECONDS:
            logged_at = time.monotonic()
            typer.echo(f"{done:,} of {total:,} rows", err=True)

    tick(0)
    return tick
