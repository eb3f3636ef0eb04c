"""What Sayso changes in Ray's HTTP servers, which have no setting for it.

Ray calls the function that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names before it opens each server's port.
Importing this module checks that every patch applies, so the image's build and a local start fail if one does not.
"""

import json
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from ray.serve._private import haproxy, haproxy_templates, http_util
from ray.serve._private.constants import RAY_SERVE_HAPROXY_CONFIG_FILE_LOC
from ray.serve._private.proxy import HTTPProxy
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS, Config

from sayso.operation.patching import require_names, substitute
from sayso.server.connection import Connection

# A new proxy opens its port before it knows any route. Ray would answer 404 then, which no client retries.
_STARTING = json.dumps({"detail": {"error_type": "unavailable_error", "message": "The server is starting."}})
_STAND_IN = "backup on-marked-down shutdown-sessions"
_route: Callable[[HTTPProxy, Scope, Receive, Send], Awaitable[None]] = HTTPProxy.__call__
_make_api = haproxy.HAProxyApi.__init__


def _local_template(template: str) -> str:
    # This does what `_route_once_started` does.
    rule = f"return status 503 content-type application/json string '{_STARTING}' hdr retry-after 1"
    # The gateways take a host's name for its IPv4 address, and so must HAProxy. Ray turns :: into *, which is IPv4.
    host = "{{ 'ipv6' if ':' in config.http_options.host else 'ipv4' }}@{{ config.http_options.host }}"
    changes = {
        "return status 404 .*": rule,
        "bind {{ config.frontend_host }}": f"bind {host}",
        # Another host's gateways only stand in for this one's. If that host vanishes, no connection would ever close.
        "{{ server.port }} check": r"\g<0>{% if server.host not in ('127.0.0.1', '::1') %} "
        + _STAND_IN
        + "{% endif %}",
        # The gateways listen only on the server's host. Ray looks for them on 127.0.0.1 whatever that is.
        r"{{ \S*server\.host }}": r"{% if config.frontend_host == '*' %}\g<0>{% else %}" + host + "{% endif %}",
        # This line stays. RAY_SERVE_HAPROXY_BALANCE_ALGORITHM adds the time limit for headers through it.
        "balance {{ config.balance_algorithm }}": r"\g<0>",
    }
    for pattern, replacement in changes.items():
        template = substitute("ray", template, pattern, replacement)
    return template


_LOCAL_TEMPLATE = _local_template(haproxy_templates.HAPROXY_CONFIG_TEMPLATE)
require_names(haproxy.HAProxyApi, "HAPROXY_CONFIG_TEMPLATE")
require_names(http_util.start_asgi_http_server, "set_socket_reuse_port", "uvicorn")
require_names(HTTPProxy, "__call__", "proxy_router")
require_names(Config, "HTTP_PROTOCOLS")


def prepare() -> None:
    HTTP_PROTOCOLS["auto"] = f"{Connection.__module__}:{Connection.__name__}"
    HTTPProxy.__call__ = _route_once_started  # type: ignore[method-assign]


def prepare_local() -> None:
    """Also lets the server take a port that has just been closed, but never one that another server has."""
    prepare()
    # Ray sets SO_REUSEADDR only together with SO_REUSEPORT, with which two servers would silently share a port.
    http_util.set_socket_reuse_port = _reuse_address


def prepare_local_haproxy() -> None:
    """Changes HAProxy's configuration. Ray has no callback there, so every process runs this."""
    haproxy.HAPROXY_CONFIG_TEMPLATE = _LOCAL_TEMPLATE  # type: ignore[attr-defined]
    haproxy.HAProxyApi.__init__ = _in_own_folder  # type: ignore[method-assign,assignment]


def _in_own_folder(self: haproxy.HAProxyApi, cfg: haproxy.HAProxyConfig, config_file_path: str, **more: Any) -> None:
    """Ray gives every host the paths of the head's private folder. Each has its own, which is removed at its end."""
    heads, own = str(Path(config_file_path).parents[1]), str(Path(RAY_SERVE_HAPROXY_CONFIG_FILE_LOC).parent)
    for name, value in vars(cfg).items():
        if isinstance(value, str) and value.startswith(heads):
            setattr(cfg, name, own + value.removeprefix(heads))
    _make_api(self, cfg=cfg, config_file_path=own + config_file_path.removeprefix(heads), **more)


async def _route_once_started(self: HTTPProxy, scope: Scope, receive: Receive, send: Send) -> None:
    if self.proxy_router.sorted_routes or scope["path"].startswith("/-/"):
        await _route(self, scope, receive, send)
    else:
        await Response(_STARTING, 503, {"retry-after": "1"}, "application/json")(scope, receive, send)


def _reuse_address(sock: socket.socket) -> bool:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return True
