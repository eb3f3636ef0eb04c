"""The flags and the target of the commands that read a user's rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import sayso
from sayso.errors import ModelChangedError, SaysoError
from sayso.operation.settings import ModelSettings
from sayso_cli.flags import DEFAULT_URL
from sayso_cli.terminal import Steps, echo

if TYPE_CHECKING:
    from sayso.client.base import BaseDecider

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
READING = {"encoding": Encoding, "sheet": Sheet, "header_line": HeaderLine, "quoting": Quoting}
Ids = Annotated[
    list[str] | None, typer.Option("--id", help="A column to pass through; may be repeated.", show_default="id")
]
NewFile = Annotated[Path, typer.Option("--output", "-o", help="A new .csv, .jsonl or .parquet file.", metavar="FILE")]
Tenant = Annotated[str | None, typer.Option(help="For a decision log: the tenant.", show_default="the only one")]
States = Annotated[Path | None, typer.Option(help="For a decision log without states: a file of them.", metavar="FILE")]
LOG = {"tenant": Tenant, "states": States}
UrlModel = Annotated[str, typer.Option(help="The model that requests to the server name.")]
Concurrency = Annotated[
    int | None, typer.Option(help="The most requests in flight. Default: enough to fill every replica.", min=1)
]


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """Says where rows are sent: to a model in this process if there are `settings`, and otherwise to `url`."""

    url: str | None
    settings: ModelSettings | None
    url_model: str | None
    timeout: float
    concurrency: int | None

    def client(self) -> "BaseDecider":
        return sayso.Client(self.url or DEFAULT_URL, model=self.url_model, deadline_seconds=self.timeout)

    def load(self, steps: Steps) -> "BaseDecider":
        if not self.settings:
            return self.client()
        steps(f"Loading {self.settings.model}")
        return sayso.Decider(**self.settings.model_dump())

    @contextmanager
    def open(self) -> Iterator[tuple["BaseDecider", Steps]]:
        """Yields the decider, and a callback that shows a job's progress."""
        with job_steps() as steps, self.load(steps) as decider:
            yield decider, steps


@contextmanager
def job_steps() -> Iterator[Steps]:
    try:
        with (steps := Steps()):
            yield steps
    except (KeyboardInterrupt, SaysoError) as error:
        if steps.has_counted and not isinstance(error, ModelChangedError):
            echo("Stopped. The rows so far are kept. With the same input, the same command resumes.", err=True)
        raise
