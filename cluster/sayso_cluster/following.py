"""Lets a process that starts while a file is refused use the version that the running ones use.

The last version that any of them accepted is kept in Ray's own store, which outlives them all.
"""

import asyncio
import logging
import tempfile
from pathlib import Path

import ray
from ray import serve
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from sayso.errors import SaysoError
from sayso.operation.reloading import Reloader
from sayso_cluster.copies import Copy


async def follow(reloader: Reloader, source: object, *, has_fallback: bool = False) -> None:
    """The first call applies `source` before it returns. It raises only if that leaves nothing to serve."""
    # Each process has its copy of the head's file at another path.
    origin, source = (source.origin, source.path) if isinstance(source, Copy) else (None, source)
    if reloader.is_started:
        # Ray sends a process no requests while it is reconfigured, so the new source is read afterwards.
        reloader.source = source
        return
    reloader.on_file = lambda file, content: _internal_kv_put(_key(reloader.kind, origin or file), content)
    if kept := await last_good(reloader.kind, origin or source):
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, Path(str(source)).name)).write_bytes(kept)
            try:
                await reloader.apply(copy)
                has_fallback = True
            except SaysoError as error:
                logging.getLogger("sayso").warning("The last good %s no longer apply. %s", reloader.kind, error)
    await reloader.start(source, strict=not has_fallback)


async def last_good(kind: str, source: object) -> bytes | None:
    """Returns the version of a file that a process accepted last."""
    return await asyncio.to_thread(_internal_kv_get, _key(kind, source)) if isinstance(source, Path) else None


def _key(kind: str, file: Path) -> str:
    # The job's id keeps out what an earlier `sayso serve` left on the same Ray cluster.
    return f"sayso {ray.get_runtime_context().get_job_id()} {serve.get_replica_context().app_name} {kind} {file}"
