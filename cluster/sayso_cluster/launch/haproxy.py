"""Ray's HAProxy mode: HAProxy hands requests straight to the gateways, and they call replicas over gRPC."""

import socket
import sys
from pathlib import Path

from sayso.settings import HEADER_SECONDS, Settings

# Every process of the cluster needs these before it imports Ray.
ENVIRONMENT = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # gRPC's own 4 MiB would turn a state that is too long into a transport failure. JSON of 32 MiB pickles to less.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(256 * 2**20),
    # Ray has no setting for the time to send a request's headers. It pastes this one into HAProxy's `defaults` section.
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": f"leastconn\n    timeout http-request {HEADER_SECONDS}s",
}


def is_wanted(settings: Settings) -> bool:
    return sys.platform == "linux" if settings.haproxy is None else settings.haproxy


def local_environment(private: Path) -> dict[str, str]:
    """Returns variables that replace Ray's fixed ports, its folder that every user can open, and its use of syslog."""
    # A socket's path holds about 100 bytes, and Ray puts a node id of 56 in front of each name.
    files = {
        "CONFIG_FILE_LOC": "haproxy.cfg",
        "SERVER_STATE_BASE": "",
        "SERVER_STATE_FILE": "servers",
        "SOCKET_PATH": "a",
        "EXPORTER_SOCKET_PATH": "e",
        "METRICS_SOCKET_PATH": "m",
        "LOG_TARGET": "log",
    }
    with socket.create_server(("127.0.0.1", 0)) as metrics, socket.create_server(("127.0.0.1", 0)) as fallback:
        return {
            **ENVIRONMENT,
            **{f"RAY_SERVE_HAPROXY_{name}": str(private / file) for name, file in files.items()},
            "RAY_SERVE_HAPROXY_METRICS_PORT": str(metrics.getsockname()[1]),
            "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(fallback.getsockname()[1]),
            # The default of 30 s gives an outside load balancer time to notice a stop. There is none.
            "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
            # A new HAProxy uses a gateway after one good check, and not two.
            "RAY_SERVE_HAPROXY_HEALTH_CHECK_RISE": "1",
        }
