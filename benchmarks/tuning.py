"""`sayso learn --tune` beside SetFit, with the same encoder and CLINC150's training rows."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import page
from benchmarks.learning import rows_of
from benchmarks.setup import Setup, log
from sayso.runtime.engines import hardware
from tests import commands, releases
from tests.commands import ROOT, SAYSO, environment


def measure(setup: Setup, package: Path | None) -> str:
    """`package` is the folder that holds SetFit and what it needs beyond the tests' packages."""
    if not package:
        raise SystemExit("This part needs --setfit.")
    model, folder = releases.download(releases.MINILM), tempfile.TemporaryDirectory()
    dtype = "bfloat16" if hardware.cpu_has_bfloat16() else "float32"
    parts = {part: rows_of(setup, part) for part in ("train", "test")}
    with folder as name:
        for part, rows in parts.items():
            Path(name, f"{part}.jsonl").write_text("\n".join(json.dumps(row | {"part": part}) for row in rows))
        files = [Path(name, f"{part}.jsonl") for part in parts]
        path = os.pathsep.join(map(str, (package.absolute(), ROOT / ".cache/scikit-learn")))
        peer = [sys.executable, "-P", ROOT / "benchmarks/setfit_peer.py", model, dtype, *files]
        printed, theirs = _run("SetFit", peer, name, PYTHONPATH=path)
        rows = [("SetFit, one epoch with `num_iterations=5`", f"{float(printed.split()[-1]):.1%}", *theirs)]
        log(str(rows[0]))
        commands.sayso("suite", "build", *files, "--label", "label", "--split", "part", "-o", Path(name, "suite"))
        for what, flags in (("`sayso learn --tune`", ["--tune", "tuned"]), ("`sayso learn`", [])):
            command = [*SAYSO, "learn", "suite", "--model", model, "-o", f"{len(flags)}.json", "--json", *flags]
            printed, ours = _run(what, command, name)
            rows.insert(0, (what, f"{json.loads(printed)[0]['test']['accuracy']:.1%}", *ours))
    table = page.table((f"on {len(parts['train']):,} rows", "accuracy", "processor time", "peak memory"), rows)
    method = f"all-MiniLM-L6-v2, which both train in {dtype}; each whole program, on one thread; one run"
    return f"{table}\n\n{setup.describe(method=method)}"


def _run(what: str, command: list[object], folder: str, **more: str) -> tuple[str, tuple[str, str]]:
    """Returns what the command printed, and its processor time and memory."""
    log(what)
    variables = environment(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", **more)
    with subprocess.Popen(list(map(str, command)), cwd=folder, env=variables, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{what} failed.")
    return printed, (f"{usage.ru_utime + usage.ru_stime:,.0f} s", f"{usage.ru_maxrss * 1024 / 1e9:.1f} GB")
