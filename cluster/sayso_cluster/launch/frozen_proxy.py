"""Ends a local proxy that has frozen, so that Ray replaces it within seconds.

Ray's own check cannot tell a frozen proxy from a busy one, so it must wait half a minute. This one also looks at the
CPU: a proxy that answers nothing and computes nothing is frozen.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import httpx
import psutil

from sayso_cluster.launch.watching import every

_PERIOD_SECONDS = 0.2
# A proxy is watched more closely after the first wait, and ended after the second.
_FIRST_WAIT_SECONDS = 0.3
_SECOND_WAIT_SECONDS = 0.6


def ending_frozen_proxies(url: str, warn: Callable[[str], None]) -> AbstractContextManager[None]:
    """Watches the process, among this one's descendants, that listens at `url`."""
    client = httpx.Client(base_url=url, trust_env=False)

    def look() -> None:
        if _is_silent(client, _FIRST_WAIT_SECONDS):
            with suppress(psutil.NoSuchProcess):
                before = {process: process.cpu_times() for process in _listeners(client.base_url.port or 80)}
                if _is_silent(client, _SECOND_WAIT_SECONDS):
                    for process, cpu_times in before.items():
                        if process.cpu_times() == cpu_times:
                            process.kill()
                            warn("Ray's proxy had frozen, and is being replaced.")

    return every(_PERIOD_SECONDS, look)


def _is_silent(client: httpx.Client, seconds: float) -> bool:
    """The proxy answers this path by itself. One that refuses the connection is dead, which Ray notices at once."""
    try:
        client.get("/-/healthz", timeout=seconds)
    except httpx.TransportError as error:
        return isinstance(error, httpx.TimeoutException)
    return False


def _listeners(port: int) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # These are Ray's ProxyActor and HAProxy. Reading every process's sockets would be slow under load.
            sockets = process.net_connections("tcp") if "prox" in process.name().lower() else []
            if any(socket.status == psutil.CONN_LISTEN and socket.laddr[1] == port for socket in sockets):
                found.append(process)
    return found
