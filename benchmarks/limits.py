"""What large inputs cost: a gateway's memory, and the memory for a large file."""

import asyncio
import csv
import json
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from benchmarks import page, systems
from benchmarks.setup import Setup, log
from sayso.server.body.reading import MAX_HELD
from tests.commands import SAYSO, Server, alive, serving

BODIES = 30
BODY_BYTES = 30_000_000
QUESTIONS = {"q": {"type": "noul", "instructions": "Is it late?"}}
FILE_ROWS = (100_000, 1_000_000)


def _body(state: str) -> bytes:
    return json.dumps({"state": state, "questions": QUESTIONS}, ensure_ascii=False).encode()


def _peak_mib(process: psutil.Process) -> int:
    """Returns the most that the process has held since the last call. This needs Linux."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


async def _all_at_once(server: Server, body: bytes) -> Counter[str]:
    async def send(session: aiohttp.ClientSession) -> str:
        try:
            async with session.post(f"{server.url}/v1/systemone", data=body) as response:
                return str(response.status)
        except aiohttp.ClientError:
            return "a broken connection"

    async with aiohttp.ClientSession() as session:
        return Counter(await asyncio.gather(*(send(session) for _ in range(BODIES))))


def _flood(name: str, server: Server) -> list[tuple[str, ...]]:
    titled = [(" ".join(process.cmdline()), process) for process in alive(server.descendants())]
    gateway = next(
        (p for title, p in titled if "ServeReplica:sayso:gateway" in title), psutil.Process(server.process.pid)
    )
    rows = []
    for kind, opening in (("ASCII", ""), ("with an emoji", "📦")):
        _peak_mib(gateway)
        before = _peak_mib(gateway)
        statuses = asyncio.run(_all_at_once(server, _body(opening + "wet box " * (BODY_BYTES // 8))))
        growth = _peak_mib(gateway) - before
        replies = ", ".join(f"{count} × {status}" for status, count in sorted(statuses.items()))
        rows.append((f"{name}; {kind}", f"{growth} MiB", f"{growth * 2**20 / MAX_HELD:.2f}", replies))
        log(f"  {rows[-1]}")
    return rows


def _write_rows(path: Path, count: int) -> None:
    rows = ({"text": f"Ticket {n}: the parcel came late, and its box was wet.", "label": n % 2} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow
        from pyarrow.parquet import write_table

        write_table(pyarrow.Table.from_pylist(list(rows)), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(list(rows)))
    else:
        with path.open("w") as file:
            csv.writer(file).writerows([("text", "label"), *(row.values() for row in rows)])


def _suite_build_mib(path: Path) -> int:
    (question := path.with_name("late.json")).write_text(json.dumps(QUESTIONS["q"]))
    command = [*SAYSO, "suite", "build", str(path), "--question", str(question), "-o", f"{path}.suite"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        peak, process = 0, psutil.Process(child.pid)
        while child.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if child.returncode:
        raise SystemExit(f"sayso suite build failed on {path.name}.")
    return peak // 2**20


def _files() -> str:
    rows = []
    for name, suffix in (("CSV", "csv"), ("a JSON array", "json"), ("Parquet", "parquet")):
        peaks = []
        for count in FILE_ROWS:
            with tempfile.TemporaryDirectory() as folder:
                _write_rows(path := Path(folder, f"rows.{suffix}"), count)
                peaks.append(_suite_build_mib(path))
        rows.append((name, *(f"{peak} MiB" for peak in peaks), f"{peaks[1] / peaks[0]:.2f}"))
        log(f"  {rows[-1]}")
    return page.table(("the peak memory of `sayso suite build`", *(f"{n:,} rows" for n in FILE_ROWS), "ratio"), rows)


def measure(setup: Setup) -> str:
    model, floods = setup.model("hybrid"), []
    for name, haproxy in (("Ray's proxy", False), ("HAProxy", True)):
        with systems.variant("instant", model, replicas=1, haproxy=haproxy) as server:
            server.ask("A box.", QUESTIONS)
            floods += _flood(name, server)
    with serving(model, "--no-cluster", "--engine", "transformers") as server:
        floods += _flood("`--no-cluster`", server)
    headings = (
        f"{BODIES} bodies of {BODY_BYTES // 10**6} MB at once",
        "the gateway grows by",
        "÷ its budget",
        "replies",
    )
    method = setup.describe(method="one run")
    return "\n\n".join([page.table(headings, floods), _files(), method])
