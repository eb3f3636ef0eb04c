"""Sends one HTTP request to a System One server, once. Every tool's requests go through here."""

import asyncio
import email.utils
import ipaddress
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from pydantic_core import from_json
from yarl import URL

from sayso import errors
from sayso.errors import SaysoError, one_line

KEY_VARIABLE = "TYPESAFE_API_KEY"
# The statuses that blame one request, and those that ask for it again later.
REQUEST_AT_FAULT = (400, 413, 422)
BUSY = (429, 503, 529)
# These stand for a status where no usable reply came.
REFUSED, BROKEN, TIMED_OUT, MALFORMED = -1, -2, -3, -4
NOT_SYSTEM_ONE = "The server's reply is not a System One response."
_KINDS = {error_type: kind for kind, (_, error_type) in errors.STATUSES.items()}
# These are for a reply that is not in Sayso's shape, such as a proxy's.
_KINDS_BY_STATUS: dict[int, type[SaysoError]] = {
    **dict.fromkeys((400, 422), errors.UnsupportedRequestError),
    **dict.fromkeys((401, 403), errors.RequestError),
    **dict.fromkeys((*BUSY, 502, 504, BROKEN), errors.UnavailableError),
    413: errors.BodyTooLargeError,
    REFUSED: errors.UnreachableError,
    TIMED_OUT: errors.DeadlineError,
}


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    # This is the reply's JSON object. It is empty if there was none.
    body: dict[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    # For a failure, this is its message in one line.
    reason: str = ""

    @property
    def retry_after(self) -> float:
        """The seconds that the server asks a client to wait. The header holds a number or a date."""
        text = self.headers.get("retry-after", "")
        with suppress(ValueError):
            return max(0, float(text))
        with suppress(ValueError, OverflowError):
            return max(0, email.utils.parsedate_to_datetime(text).timestamp() - time.time())
        return 0

    def error(self) -> SaysoError:
        """Returns the error that a Sayso server had raised, or else the nearest one."""
        with suppress(LookupError, TypeError):
            if isinstance(detail := self.body["detail"], list):
                problems = [errors.Problem(loc=p["loc"][1:], msg=p["msg"], type=p["type"]) for p in detail]
                return errors.InvalidRequestError(problems)
            return _KINDS[detail["error_type"]](detail["message"])
        return _KINDS_BY_STATUS.get(self.status, SaysoError)(self.reason)


class Transport:
    """`url` may be a server's root, its `/v1` or its System One route. `timeout` limits each request, in seconds.

    It uses aiohttp, because httpx's pool would take more time than a fast server does.
    """

    def __init__(self, url: str, key: str | None, timeout: float | None) -> None:
        self._root, self._timeout = _root(url), timeout
        self._headers = {"content-type": "application/json"}
        if key := (key or os.environ.get(KEY_VARIABLE, "")).strip():
            if not (key.isascii() and key.isprintable()):
                raise SaysoError(f"A key, such as the one in {KEY_VARIABLE}, should be one line of ASCII.")
            # A user and a password in the URL go into the same header.
            if self._root == self._root.with_user(None):
                self._headers["authorization"] = f"Bearer {key}"
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    @property
    def url(self) -> str:
        """The server's System One route, without any password."""
        return f"{self._root.with_user(None)}/systemone"

    def _session(self) -> aiohttp.ClientSession:
        """A forked process has a loop of its own, and must not use its parent's connections."""
        if (loop := asyncio.get_running_loop()) not in self._sessions:
            self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                # aiohttp's own timer would swallow a cancellation that comes at the same moment.
                timeout=aiohttp.ClientTimeout(total=None),
                headers=self._headers,
                # A proxy named in the environment cannot reach this machine's loopback.
                trust_env=not is_loopback(self._root.host or ""),
            )
        return self._sessions[loop]

    async def send(self, route: str, body: bytes | None, expected: str) -> Reply:
        """Posts `body`, or gets the route if there is none. A reply without the field `expected` is malformed."""
        method, url = "GET" if body is None else "POST", f"{self._root}/{route}"
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session().request(method, url, data=body, allow_redirects=False) as reply,
            ):
                content = await reply.read()
        except TimeoutError:
            return Reply(TIMED_OUT, reason=f"The server did not answer in {self._timeout or 0:g} s. Raise the timeout.")
        except aiohttp.ClientError as error:
            status = REFUSED if isinstance(error, aiohttp.ClientConnectorError) else BROKEN
            return Reply(status, reason=f"Cannot reach {self.url} ({one_line(error)}).")
        found = {}
        with suppress(ValueError):
            found = value if isinstance(value := from_json(content), dict) else {}
        if reply.status != 200:
            reason = f"The server answered {reply.status}: {_message(found, content)}"
            return Reply(reply.status, found, reply.headers, reason)
        return Reply(200, found, reply.headers) if expected in found else Reply(MALFORMED, reason=NOT_SYSTEM_ONE)

    async def close(self) -> None:
        await self._session().close()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _root(url: str) -> URL:
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/systemone").removesuffix("/v1")
    try:
        found = URL(f"{root}/v1")
        if found.port == 0:
            raise ValueError("Port 0")
    except ValueError as error:
        reason = "a port is from 1 to 65535." if "port" in str(error).lower() else one_line(error)
        raise SaysoError(f"{url} is not a URL: {reason}") from None
    if found.scheme not in ("http", "https") or not found.host:
        raise SaysoError(f"{url} is not an http or https URL with a host.")
    return found


def _message(body: dict[str, Any], content: bytes) -> str:
    try:
        if isinstance(detail := body["detail"], list):
            return "; ".join(f"{'.'.join(map(str, p['loc'][1:])) or 'request'}: {p['msg']}" for p in detail)
        return str(detail["message"])
    except (KeyError, TypeError):
        return " ".join(content.decode(errors="replace").split())[:200]
