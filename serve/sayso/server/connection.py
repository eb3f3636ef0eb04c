"""One HTTP connection, wherever uvicorn serves the API: in Ray's proxy, in a gateway, or without Ray."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from sayso.operation.patching import require_names
from sayso.operation.settings import HEADER_SECONDS

# What `Connection` and its subclass override or use. Inside the parser's calls, a missing name would become a 400.
require_names(HttpToolsProtocol, "on_headers_complete", "on_message_complete", "send_400_response")
require_names(HttpToolsProtocol, "_unset_keepalive_if_required", "response_complete", "resume_reading", "scope")
require_names(HttpToolsProtocol, "app", "cycle", "flow", "headers", "loop", "parser", "pipeline", "transport", "url")
require_names(RequestResponseCycle, "transport")


class _JoiningTransport:
    """Holds a response's head back until its body comes. Each write is a system call that wakes the client."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.close, self.is_closing = transport, transport.close, transport.is_closing
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines([self._head, data])
            self._head = b""
        elif self._head is None and not data.startswith(b"HTTP/1.1 100 "):
            self._head = data
        else:
            self._transport.write(data)


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, with a time limit for a request's headers and with offers to upgrade ignored."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                # The parser stops after the headers, and takes the body for the new protocol's first bytes.
                # Java's default client offers HTTP/2 in this way with every request.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
        if self.cycle is None or self.cycle.response_complete:
            self._start_header_timer()

    def on_headers_complete(self) -> None:
        if not self._offers_upgrade():
            self._stop_header_timer()
            super().on_headers_complete()
            # The answer to another method, such as HEAD, may have no body to follow its head.
            if self.scope["method"] == "POST":
                self.cycle.transport = _JoiningTransport(self.transport)  # type: ignore[assignment]

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()

    def _offers_upgrade(self) -> bool:
        if self.parser.get_method() == b"CONNECT":
            # The parser calls this an upgrade too, whatever the headers are. Raising makes it a 400.
            raise ValueError("This server is not a proxy.")
        return self.parser.should_upgrade()

    def _head_without_upgrade(self) -> bytes:
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = (b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade")
        return b"\r\n".join([first, *headers, b"", b""])

    def _start_header_timer(self) -> None:
        self._header_timer = self._header_timer or self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
