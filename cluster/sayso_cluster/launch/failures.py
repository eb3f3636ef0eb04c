"""Finds out why a replica did not start, from Serve's status and the replicas' logs."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from sayso.errors import one_line

if TYPE_CHECKING:
    from ray.serve.schema import ApplicationStatusOverview

_OUR_ERROR = re.compile(r"^sayso\.errors\.\w+: (.+)", re.MULTILINE)
_ANY_ERROR = re.compile(r"\b\w*(?:Error|Exception): (.+)")
_NO_MEMORY = re.compile(r"out of memory|OutOfMemory|low on memory|OOM|memory pressure", re.IGNORECASE)


def start_failure(status: "ApplicationStatusOverview", logs: Path | None) -> str | None:
    """Returns the cause of the latest failed start, or None if Serve reports none."""
    messages = [d.message for d in status.deployments.values() if "failed to start" in d.message]
    if not messages and status.status != "DEPLOY_FAILED":
        return None
    message = messages[0] if messages else status.message
    found = cause(message)
    if logs and "root cause above" in found:
        found = f"vLLM did not start: {_logged_error(logs) or 'its process died, perhaps for lack of memory'}"
    if _NO_MEMORY.search(found) or (not _OUR_ERROR.search(message) and _NO_MEMORY.search(message)):
        found = f"Too little memory: {found}"
    return f"{found.rstrip('.')}." + (f" Logs: {logs}" if logs else "")


def cause(traceback: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", traceback)
    found = _OUR_ERROR.findall(text) or _ANY_ERROR.findall(text)
    return one_line(Exception(found[-1] if found else text))


def _logged_error(logs: Path) -> str | None:
    """vLLM's own processes write why they failed to the replica's standard error, and nowhere else."""
    for file in sorted(logs.glob("worker-*.err"), key=lambda file: file.stat().st_mtime, reverse=True):
        with file.open(errors="replace") as lines:
            # Only a replica's file can have the cause, and a gateway's may be gigabytes long.
            if ":actor_name:ServeReplica:sayso:gateway" in lines.read(1024):
                continue
            lines.seek(0)
            for line in lines:
                if " ERROR " in line and (match := _ANY_ERROR.search(line)):
                    return match[1]
    return None
