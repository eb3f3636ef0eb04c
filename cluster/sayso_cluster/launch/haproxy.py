"""Ray's HAProxy mode: HAProxy hands requests straight to the gateways, and they call replicas over gRPC."""

import logging
import os
import re
import resource
import socket
import sys
import tempfile
from pathlib import Path

from sayso.errors import ResourceError, SettingsError
from sayso.operation.settings import HEADER_SECONDS, Settings

# Every process of the cluster needs these before it imports Ray.
ENVIRONMENT = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # gRPC's own 4 MiB would turn a state that is too long into a transport failure. JSON of 32 MiB pickles to less.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(256 * 2**20),
    # Ray has no setting for the time to send a request's headers. It pastes this one into HAProxy's `defaults` section.
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": f"leastconn\n    timeout http-request {HEADER_SECONDS}s",
    # HAProxy is replaced whenever the gateways change. By default the old one cuts its requests off after 120 s.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
}
MOST_CONNECTIONS = 16_384
# HAProxy takes 97 bytes for a socket's path. Ray adds a node id of 56, and Sayso a folder and a name.
_LONGEST_TEMPORARY_FOLDER = 23


def is_wanted(settings: Settings) -> bool:
    return not obstacle() if settings.haproxy is None else settings.haproxy


def check(settings: Settings) -> None:
    """Tells the user what keeps HAProxy from running here. That is an error if they asked for it."""
    if settings.haproxy and settings.ray_address:
        raise SettingsError("Setting haproxy is for a Ray that Sayso starts. A running one keeps its own mode.")
    if settings.haproxy is False or settings.ray_address or not (found := obstacle()):
        return
    if settings.haproxy:
        raise ResourceError(f"Ray's HAProxy mode {found}. Sayso can run without it: leave --haproxy out.")
    if sys.platform == "linux":
        logging.getLogger("sayso").warning("Requests take Ray's slower proxy, because HAProxy mode %s.", found)


def obstacle() -> str | None:
    if sys.platform != "linux":
        return "runs only on Linux"
    # Ray pastes the path into HAProxy's configuration without quotes.
    if len(folder := tempfile.gettempdir()) > _LONGEST_TEMPORARY_FOLDER or re.search(r"[^\w/.-]", folder, re.ASCII):
        return (
            f"needs a TMPDIR such as /tmp, and not {folder!r}: at most {_LONGEST_TEMPORARY_FOLDER} characters, "
            "which are letters, digits, slashes, dots, dashes or underscores"
        )
    return None


def _connections() -> int:
    """HAProxy does not start unless it may open two and a half files for each connection."""
    return min(MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 3)


def local_environment(private: Path) -> dict[str, str]:
    """Returns variables that replace Ray's fixed ports, its folder that every user can open, and its use of syslog."""
    # A socket's name has one letter, because its whole path must be short.
    files = {
        "CONFIG_FILE_LOC": "haproxy.cfg",
        "SERVER_STATE_BASE": "",
        "SERVER_STATE_FILE": "servers",
        "SOCKET_PATH": "a",
        "EXPORTER_SOCKET_PATH": "e",
        "METRICS_SOCKET_PATH": "m",
        "LOG_TARGET": "log",
    }
    with socket.create_server(("127.0.0.1", 0)) as fallback:
        return {
            **ENVIRONMENT,
            **{f"RAY_SERVE_HAPROXY_{name}": str(private / file) for name, file in files.items()},
            "RAY_SERVE_HAPROXY_MAXCONN": os.environ.get("RAY_SERVE_HAPROXY_MAXCONN", str(_connections())),
            # A port that is chosen now may be taken by the time that Ray opens it.
            "RAY_SERVE_HAPROXY_METRICS_PORT": "0",
            "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(fallback.getsockname()[1]),
            # Otherwise this mode holds back what a gateway or a replica warns of, until it has a thousand lines.
            "RAY_SERVE_LOG_TO_STDERR": "1",
            # The default of 30 s gives an outside load balancer time to notice a stop. There is none.
            "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
            # A new HAProxy uses a gateway after one good check, and not two.
            "RAY_SERVE_HAPROXY_HEALTH_CHECK_RISE": "1",
        }
