"""The `sayso` command. Heavy imports wait until a command needs them."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from sayso.core import arguments
from sayso.errors import SaysoError
from sayso_cli import evaluate, fits, suite
from sayso_cli.ask import ask
from sayso_cli.batch import batch
from sayso_cli.bench import bench
from sayso_cli.calibrate import calibrate
from sayso_cli.inspect import inspect
from sayso_cli.learn import learn
from sayso_cli.mcp import mcp
from sayso_cli.pick import pick
from sayso_cli.serve import join, serve
from sayso_cli.terminal import echo

# Rich tracebacks could show a state among the local variables, and Rich's help cuts long flags short.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (serve, join, ask, inspect, bench, calibrate, pick, learn, fits.fits, batch, mcp):
    app.command()(command)
app.add_typer(suite.app, name="suite")
app.add_typer(evaluate.app, name="eval")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(version("sayso"))
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typed questions about a state, answered with probabilities."""
    context.with_resource(arguments.as_flags())


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except SaysoError as error:
        echo(f"sayso: {error}", err=True)
        raise SystemExit(1) from None
