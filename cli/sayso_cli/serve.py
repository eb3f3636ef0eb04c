"""`sayso serve` and `sayso join`."""

import signal
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer

from sayso.operation.settings import Settings
from sayso_cli.flags import ConfigFile, ModelName, given, with_flags
from sayso_cli.terminal import Steps, echo


def _stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # A closed terminal stops the cluster too, except under nohup.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


@with_flags(Settings)
def serve(
    model: ModelName = None,
    config: ConfigFile = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Ray's and the engines' logs.")] = False,
    **flags: Any,
) -> None:
    """Run the cluster. Ctrl-C or SIGTERM lets requests in flight finish, then stops it."""
    settings = Settings.gather(given(Settings, model=model, **flags), config)
    _stop_on_signals()
    if settings.cluster:
        _serve_cluster(settings, verbose)
    else:
        _serve_standalone(settings)


def join(
    address: Annotated[str, typer.Argument(help="The HOST or HOST:PORT that sayso serve --head was given.")],
) -> None:
    """Add this machine to a cluster. RAY_AUTH_TOKEN_PATH must name a copy of the head's token."""
    from sayso_cluster.launch.joining import stay_joined

    _stop_on_signals()
    with suppress(KeyboardInterrupt):
        stay_joined(address, lambda text: echo(text, err=True))


def _announce(settings: Settings, failed: Mapping[str, str]) -> None:
    for name, cause in failed.items():
        echo(f"The model {name} did not load, and its requests get 503. {cause}", err=True)
    echo(f"Sayso is serving {', '.join(name for name in settings.catalog if name not in failed)} at {settings.url}")


def _serve_standalone(settings: Settings) -> None:
    with suppress(KeyboardInterrupt), ExitStack() as loading:
        loading.enter_context(Steps())(f"Loading {settings.model or ', '.join(settings.models)}")
        from sayso.server.standalone import server
        from sayso_cluster.launch import preflight

        def on_ready(failed: Mapping[str, str]) -> None:
            loading.close()
            _announce(settings, failed)

        preflight.check_settings(settings)
        server.serve(settings, lambda: preflight.listen(settings.host, settings.port), on_ready)


def _serve_cluster(settings: Settings, verbose: bool) -> None:
    from sayso_cluster.launch.cluster import Cluster

    def report(step: str) -> None:
        # Ray puts in a SIGTERM handler of its own when it starts.
        _stop_on_signals()
        steps(step)

    with suppress(KeyboardInterrupt), Cluster(settings, report, verbose=verbose) as cluster:
        with Steps() as steps:
            cluster.start()
        if cluster.logs:
            typer.echo(f"Logs are in {cluster.logs}", err=True)
        if settings.head:
            echo(f"To add a host, run there: sayso join {settings.head}", err=True)
        _announce(settings, cluster.failures.causes)
        with suppress(KeyboardInterrupt):
            cluster.watch(lambda text: echo(text, err=True))
        typer.echo("Stopping once the requests in flight are answered. Press Ctrl-C again to stop now.", err=True)
