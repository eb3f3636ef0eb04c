"""A process's own copy of a file that is on the head, so that hosts need no shared disk."""

import asyncio
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from sayso.errors import ResourceError, SaysoError
from sayso_cluster.head import TOKEN_VARIABLE, Head

POLL_SECONDS = 1.0
_POLL_TIMEOUT = httpx.Timeout(2)
# Requests wait for this one.
_PROBE_TIMEOUT = httpx.Timeout(1, connect=0.25)


def _new_folder() -> Path:
    """The token's folder is private, and is removed when its host stops. A dead process's copies go before that."""
    private = Path(os.environ[TOKEN_VARIABLE]).parent
    for folder in private.glob("copy-[0-9]*-*"):
        if not psutil.pid_exists(int(folder.name.split("-")[1])):
            shutil.rmtree(folder, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"copy-{os.getpid()}-", dir=private))


class Copy:
    """`path` has what `origin` has on the head, about a second later. While the head is silent, it stays as it is."""

    def __init__(self, head: str, origin: Path) -> None:
        self.origin, self._head = origin, Head(head)
        self.path = _new_folder() / origin.name
        self._version, self._writing, self._closed = "", threading.Lock(), threading.Event()
        # This is the version at which the head fell silent, until `catch_up` has heard from it again.
        self._lost_at: str | None = None
        self._is_heard = True
        self._probe: asyncio.Task[None] | None = None
        if not self._fetch(httpx.Timeout(30)):
            raise ResourceError(f"Cannot fetch {origin} from the head, {self._head.address}.")
        threading.Thread(target=self._poll, daemon=True).start()

    async def catch_up(self, apply: Callable[[Path], Awaitable[None]]) -> None:
        """After a silence, applies what has changed before it returns, if the head can be reached by now."""
        # The first probe may have begun before the network was back.
        for _ in range(2):
            if self._lost_at is None:
                return
            if not self._probe or self._probe.done():
                self._probe = asyncio.create_task(self._catch_up(apply))
            await asyncio.shield(self._probe)

    async def _catch_up(self, apply: Callable[[Path], Awaitable[None]]) -> None:
        # On a slow link, only the poll may wait long enough.
        if await asyncio.to_thread(self._fetch, _PROBE_TIMEOUT) or self._is_heard:
            if self._version != self._lost_at:
                # Whoever follows `path` tries it too, and reports a refusal.
                with suppress(SaysoError):
                    await apply(self.path)
            self._lost_at = None

    def _poll(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            was_heard, self._is_heard = self._is_heard, self._fetch(_POLL_TIMEOUT)
            if self._is_heard != was_heard:
                news = "can be reached again" if self._is_heard else "cannot be reached, so its last copy stays in use"
                logging.getLogger("sayso").warning("The head's %s %s.", self.origin, news)
            if not self._is_heard and self._lost_at is None:
                self._lost_at = self._version

    def _fetch(self, timeout: httpx.Timeout) -> bool:
        try:
            reply = self._head.get("/file", timeout, name=str(self.origin), unless=self._version)
            if reply.status_code != httpx.codes.NOT_MODIFIED:
                with self._writing:
                    self._write(reply)
        except (httpx.TransportError, ResourceError, OSError):
            return False
        return True

    def _write(self, reply: httpx.Response) -> None:
        """Changes the copy in the way that the origin was changed, because a keys file is trusted less in place."""
        version = reply.headers.get("etag", "")
        if not reply.is_success:
            self.path.unlink(missing_ok=True)
        elif version.partition("-")[0] != self._version.partition("-")[0]:
            (draft := self.path.with_name(f"{self.path.name}.new")).write_bytes(reply.content)
            draft.replace(self.path)
        elif version != self._version:
            self.path.write_bytes(reply.content)
        self._version = version

    def close(self) -> None:
        self._closed.set()
