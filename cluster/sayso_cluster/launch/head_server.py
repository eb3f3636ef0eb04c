"""The head's side of `sayso_cluster.head`."""

import hmac
import os
import shutil
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qsl

from sayso_cluster.head import Description, token


@contextmanager
def answering(
    listener: socket.socket, description: Description, files: Collection[Path], is_alive: Callable[[str], bool]
) -> Iterator[None]:
    """`files` are all that may be fetched. `is_alive` takes the id of a Ray node."""
    expected = f"Bearer {token()}".encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, _, rest = self.path.partition("?")
            query = dict(parse_qsl(rest))
            # A host that has given up, or has vanished, needs no answer.
            with suppress(OSError):
                if not hmac.compare_digest(self.headers.get("authorization", "").encode(), expected):
                    self._begin(HTTPStatus.UNAUTHORIZED)
                elif path == "/":
                    self._begin(HTTPStatus.OK, len(body := description.model_dump_json().encode()))
                    self.wfile.write(body)
                elif path == "/file" and (file := Path(query.get("name", ""))) in files:
                    self._send(file, query.get("unless"))
                elif path == "/node" and is_alive(query.get("id", "")):
                    self._begin(HTTPStatus.OK)
                else:
                    self._begin(HTTPStatus.NOT_FOUND)

        def _send(self, path: Path, unless: str | None) -> None:
            try:
                file = path.open("rb")
            except OSError:
                self._begin(HTTPStatus.NOT_FOUND)
                return
            with file:
                status = os.fstat(file.fileno())
                version = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
                if version == unless:
                    self._begin(HTTPStatus.NOT_MODIFIED)
                else:
                    self._begin(HTTPStatus.OK, status.st_size, version)
                    shutil.copyfileobj(file, self.wfile)

        def _begin(self, status: HTTPStatus, length: int = 0, version: str = "") -> None:
            self.send_response_only(status)
            self.send_header("content-length", str(length))
            self.send_header("etag", version)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    # Python's HTTPServer would look its own name up.
    with ThreadingTCPServer(listener.getsockname(), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket, server.daemon_threads = listener, True
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
