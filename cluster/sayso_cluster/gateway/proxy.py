"""What Sayso changes in Ray's HTTP servers, which have no setting for it.

Ray calls the function that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names before it opens each server's port.
"""

import socket

from ray.serve._private import http_util
from uvicorn.config import HTTP_PROTOCOLS


def prepare() -> None:
    HTTP_PROTOCOLS["auto"] = "sayso.api.connection:Connection"


def prepare_local() -> None:
    """Also lets the server take a port that has just been closed, but never one that another server has."""
    prepare()
    # Ray sets SO_REUSEADDR only together with SO_REUSEPORT, with which two servers would silently share a port.
    http_util.set_socket_reuse_port = _reuse_address


def _reuse_address(sock: socket.socket) -> bool:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return True
