"""Applies a changed source of fits or routes while a server runs. A change that is refused leaves the old in use."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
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
    """`source` is what `apply` takes, and may be set at any time. If it is a `Path`, that file is watched too."""

    def __init__(self, kind: str, apply: Callable[[Any], Awaitable[None]], record: metrics.Recorder) -> None:
        self._kind, self._apply, self._record = kind, apply, record
        self.source: object = None
        self._tried: tuple[object, object] = (None, None)
        self._tried_at = 0.0
        self._refusal: str | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def is_started(self) -> bool:
        return self._watcher is not None

    async def start(self, source: object, *, strict: bool) -> None:
        """Applies `source` before it returns. With `strict`, there is nothing old to keep, so a refusal is raised."""
        self.source, self._tried = source, await _version(source)
        if strict:
            await self._apply(source)
        else:
            await self._try(self._tried)
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        seen = self._tried
        while True:
            self._record(metrics.CHANGE_REFUSED, int(bool(self._refusal)), self._kind)
            await asyncio.sleep(LOOK_SECONDS)
            seen, earlier = await _version(self.source), seen
            is_due = self._refusal and time.monotonic() - self._tried_at > RETRY_SECONDS
            if seen == earlier and (seen != self._tried or is_due):
                await self._try(seen)
                if not self._refusal:
                    _LOG.warning("The new %s are now in use.", self._kind)

    async def _try(self, version: tuple[object, object]) -> None:
        self._tried, self._tried_at = version, time.monotonic()
        try:
            await self._apply(version[0])
        except Exception as error:
            if one_line(error) != self._refusal:
                message = "The new %s are refused, and the old ones stay in use. %s"
                _LOG.warning(message, self._kind, error, exc_info=not isinstance(error, SaysoError))
            self._refusal = one_line(error)
        else:
            self._refusal = None

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()


async def _version(source: object) -> tuple[object, object]:
    """Returns the source, and a value that changes when its file does."""
    if not isinstance(source, Path):
        return source, None
    try:
        status = await asyncio.to_thread(source.stat)
    except OSError:
        return source, None
    return source, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
