"""Talking to a System One server."""

import ipaddress
import json
from typing import TYPE_CHECKING, Any

import httpx

from sayso.errors import SaysoError, one_line

if TYPE_CHECKING:
    import aiohttp

KEY_VARIABLE = "TYPESAFE_API_KEY"
# The statuses that blame one request, and those that ask for it again later.
REQUEST_AT_FAULT = (400, 413, 422)
BUSY = (429, 503, 529)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def endpoint(url: str) -> httpx.URL:
    """Returns a server's System One route. `url` may be its root, its `/v1` or that route itself."""
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/systemone").removesuffix("/v1")
    try:
        route = httpx.URL(f"{root}/v1/systemone")
    except httpx.InvalidURL as error:
        raise SaysoError(f"{url} is not a URL: {one_line(error)}") from None
    if route.scheme not in ("http", "https") or not route.host:
        raise SaysoError(f"{url} is not an http or https URL with a host.")
    if route.port is not None and not 0 < route.port < 2**16:
        raise SaysoError(f"{url} is not a URL: a port is from 1 to 65535.")
    return route


def options(url: httpx.URL, timeout: float | None, key: str | None) -> dict[str, Any]:
    """Returns the arguments for an HTTP client of `url`."""
    headers = {"content-type": "application/json"}
    if key := (key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise SaysoError(f"A key, such as the one in {KEY_VARIABLE}, should be one line of ASCII.")
        headers["authorization"] = f"Bearer {key}"
    # A proxy named in the environment cannot reach this machine's loopback.
    return {"timeout": timeout, "trust_env": not is_loopback(url.host), "headers": headers}


def session(url: httpx.URL, timeout: float | None, key: str | None) -> "aiohttp.ClientSession":
    """Returns a client for many requests at once. httpx's pool would take more time than a fast server does."""
    import aiohttp

    shared: dict[str, Any] = options(url, timeout, key) | {"timeout": aiohttp.ClientTimeout(total=timeout)}
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), **shared)


def unreachable(url: httpx.URL, error: Exception) -> str:
    """The message leaves out any password in the URL."""
    return f"Cannot reach {url.copy_with(userinfo=b'')} ({one_line(error)})."


def refusal(status: int, text: str) -> str:
    """Returns the message of an error response, in one line."""
    try:
        detail = json.loads(text)["detail"]
        if isinstance(detail, list):
            reason = "; ".join(f"{'.'.join(map(str, p['loc'][1:])) or 'request'}: {p['msg']}" for p in detail)
        else:
            reason = str(detail["message"])
    except (ValueError, KeyError, TypeError):
        reason = " ".join(text.split())[:200]
    return f"The server answered {status}: {reason}"
