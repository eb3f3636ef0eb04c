"""`sayso mcp`."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sayso.errors import SaysoError, SettingsError
from sayso.operation.settings import ModelSettings
from sayso_cli.flags import DEFAULT_URL, Model, Timeout, Url, local_model, with_flags
from sayso_cli.terminal import echo

if TYPE_CHECKING:
    from sayso.client.base import BaseDecider


@with_flags(ModelSettings)
def mcp(
    url: Url = None,
    model: Model = None,
    url_model: Annotated[str | None, typer.Option(help="One of the server's models or routes.")] = None,
    timeout: Timeout = 600,
    **flags: Any,
) -> None:
    """Serve the decision tools to an agent, over MCP on standard input and output."""
    from sayso import Client, Decider

    open_it: Callable[[], BaseDecider]
    if settings := local_model(url, model, flags):
        if url_model:
            raise SettingsError("--url-model is for a server, so it cannot go with --model.")
        open_it = partial(Decider, **settings.model_dump(), deadline_seconds=timeout)
    else:
        open_it = partial(Client, url or DEFAULT_URL, model=url_model, deadline_seconds=timeout)
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(open_it))


async def _serve(open_it: Callable[[], "BaseDecider"]) -> None:
    from mcp.server.stdio import stdio_server

    from sayso.server.mcp_server import server_for

    opened: Future[BaseDecider] = Future()

    def load() -> None:
        try:
            opened.set_result(open_it())
        except SaysoError as error:
            echo(f"sayso: {error}", err=True)
            opened.set_exception(error)
        except BaseException as error:
            opened.set_exception(error)
            raise

    # A call that is cancelled while it waits must not cancel the load.
    opened.set_running_or_notify_cancel()
    server = server_for(lambda: asyncio.wrap_future(opened))
    # Within this block, whatever an engine prints goes to standard error and not into the protocol.
    async with stdio_server() as (reading, writing):
        threading.Thread(target=load, daemon=True).start()
        await server.run(reading, writing, server.create_initialization_options())
        if opened.done() and not opened.exception():
            opened.result().close()
    if opened.done() and opened.exception():
        raise typer.Exit(1)
