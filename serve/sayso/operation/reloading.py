"""Applies changed fits, routes or keys while a server runs. A change that is refused leaves the old in use."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sayso.errors import SaysoError, one_line
from sayso.operation import metrics

# A file is read once it has been the same at two looks, because it may be only half written before that.
LOOK_SECONDS = 0.5
# A refused source is tried again this often, in case its bucket or its disk was only away.
RETRY_SECONDS = 30.0

_LOG = logging.getLogger("sayso")


class Reloader:
    """`source` is what `apply` takes, and may be set at any time. If it is a `Path`, that file is watched too.

    A `source` that is given here is one that the caller is about to apply by itself.
    """

    def __init__(
        self, kind: str, apply: Callable[[Any], Awaitable[None]], record: metrics.Recorder, source: object = None
    ) -> None:
        self.kind, self.apply, self._record = kind, apply, record
        self.source, self._tried = source, _version(source)
        # If this is set, it is called with each file that has been applied, and with the bytes that were applied.
        self.on_file: Callable[[Path, bytes], object] | None = None
        self._tried_at = 0.0
        self._refusal: str | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def is_started(self) -> bool:
        return self._watcher is not None

    async def start(self, source: object, *, strict: bool) -> None:
        """Applies `source` before it returns. With `strict`, there is nothing old to keep, so a refusal is raised."""
        self.source = source
        await self._try(_version(source), strict=strict)
        self.watch()

    def watch(self) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        # The loop's own threads may all be tokenizing, and a removed key must not wait for them.
        seen, loop, thread = self._tried, asyncio.get_running_loop(), ThreadPoolExecutor(1)
        while True:
            self._record(metrics.CHANGE_REFUSED, int(bool(self._refusal)), self.kind)
            await asyncio.sleep(LOOK_SECONDS)
            seen, earlier = await loop.run_in_executor(thread, _version, self.source), seen
            is_due = self._refusal and time.monotonic() - self._tried_at > RETRY_SECONDS
            # Another source may have been given while this one was looked at.
            if seen == earlier and seen[0] == self.source and (seen != self._tried or is_due):
                await self._try(seen)
                if not self._refusal:
                    _LOG.warning("The new %s are now in use.", self.kind)

    async def _try(self, version: tuple[object, object], *, strict: bool = False) -> None:
        self._tried, self._tried_at = version, time.monotonic()
        try:
            await self.apply(source := version[0])
        except Exception as error:
            if strict:
                raise
            if one_line(error) != self._refusal:
                message = "The new %s are refused, and the old ones stay in use. %s"
                _LOG.warning(message, self.kind, error, exc_info=not isinstance(error, SaysoError))
            self._refusal = one_line(error)
        else:
            self._refusal = None
            if isinstance(source, Path) and self.on_file:
                await asyncio.to_thread(self._pass_on, self.on_file, source, version)

    def _pass_on(self, on_file: Callable[[Path, bytes], object], file: Path, version: object) -> None:
        try:
            content = file.read_bytes()
            if _version(file) == version:
                on_file(file, content)
        except Exception as error:
            _LOG.warning("The new %s are in use, but no copy of them is kept: %s", self.kind, one_line(error))

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()


def _version(source: object) -> tuple[object, object]:
    """Returns the source, and a value that changes when its file does."""
    if not isinstance(source, Path):
        return source, None
    try:
        status = source.stat()
    except OSError:
        return source, None
    return source, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
