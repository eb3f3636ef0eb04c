"""Times each feature through each way in, beside the engine's own time for the same states."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks import interfaces_tasks as tasks
from benchmarks import interfaces_ways as ways
from benchmarks import page, ratios
from benchmarks.interfaces_tasks import Loaded
from benchmarks.setup import Setup, log
from tests.commands import SAYSO, Server, environment, serving
from tests.tickets import invoke

# The figures of the large table have no interval, and so need only short turns.
BRIEF = ratios.Pace(0.2, ratios.FEWEST_ROUNDS)
TARGET_PACE = ratios.Pace(ratios.RUN_SECONDS, ratios.FEWEST_ROUNDS)
TARGET_STATES = 2048
# A state of a large input joins up to so many requests, each of about 8 words.
MOST_REQUESTS = 6
FEW_ROWS, MANY_ROWS, WIDE_ROWS, TIMED_ROWS = 4 * tasks.OPTIONS, 4000, 4 * tasks.MOST_OPTIONS, 256
COMMAND_SECONDS = 120
MODES = {"no cluster": ["--no-cluster"], "cluster": []}
HEADINGS = ("way in", "small, ms", "the engine's", "large, ms", "the engine's")
TARGET_HEADINGS = ("way in", "states a second", "`Decider.decide_many`'s", "ratio")

ROUTES = ("/v1/systemone", ways.BATCH_ROUTE, "/v1/decisions", "/v1/decide", "/v1/features", *ways.WITHOUT_ENGINE)
CLIENTS = ("Client.decide", "Client.decide_many", "Client.decide_each", ways.SDK)
WIDEST, UNLEARNED = f"{tasks.MOST_OPTIONS:,} options", "SmolLM2"
TARGETS = {
    "`--no-cluster`, 32 in flight": "/v1/systemone",
    "`Client.decide_many`": "Client.decide_many",
    "`sayso batch --url`": "batch",
}
Cells = list[str]


def _duration(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1}f}"


def _way(ask: ways.Ask, count: int, most_requests: int = 1) -> ratios.Way:
    return lambda piece: (count, ratios.timed(partial(ask, tasks.states(count, piece, most_requests))))


def _beside_engine(ask: ways.Ask, loaded: Loaded, name: str = "") -> Cells:
    def engine(count: int, most_requests: int, piece: int) -> tuple[int, float]:
        return count, loaded.engine_seconds(tasks.states(count, piece, most_requests), warm_only=name == "/v1/warm")

    cells = []
    for size in ((1, 1), (loaded.task.many, MOST_REQUESTS)):
        sides = [_way(ask, *size), *([] if name in ways.WITHOUT_ENGINE else [partial(engine, *size)])]
        sides[0](0)
        cells += [*(_duration(size[0] / rate) for rate in ratios.rates(*sides, pace=BRIEF)), "none"][:2]
    return cells


class _Slot:
    """Keeps one thing open, until another is asked for."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._key, self._value = stack.enter_context(ExitStack()), None, None

    def get(self, start: Callable, *arguments: object) -> Any:
        if self._key != (start, arguments):
            self.close()
            self._value, self._key = self._stack.enter_context(start(*arguments)), (start, arguments)
        return self._value

    def close(self) -> None:
        self._stack.close()
        self._key = self._value = None


class Run:
    """It has one model loaded and one server running at a time, because a second one would slow the first."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._runner = folder, stack.enter_context(asyncio.Runner())
        self._model, self._server = _Slot(stack), _Slot(stack)
        self._task = cache(lambda model: tasks.TASKS[model](folder))
        self._start_seconds: dict[tuple[str, str], float] = {}

    def _loaded(self, model: str = "learned") -> Loaded:
        return self._model.get(self._loading, model)

    def _loading(self, model: str) -> AbstractContextManager[Loaded]:
        return self._task(model).loaded()

    @property
    def precision(self) -> str:
        return self._loaded().precision

    @contextmanager
    def _serving(self, model: str, mode: str) -> Iterator[ways.Connected]:
        """The server has what every route needs: a key, the features' route and a decision log."""
        task = self._task(model)
        flags = [*task.flags, *MODES[mode], "--features-route", "--decision-log", self._folder / "log"]
        began = time.perf_counter()
        with serving(task.model, *flags, SAYSO_API_KEYS=ways.KEY) as server:
            self._start_seconds[model, mode] = time.perf_counter() - began
            with ways.connected(server, task) as clients:
                yield clients

    def library(self, model: str, method: str) -> Cells:
        loaded = self._loaded(model)
        return _beside_engine(ways.method(loaded.decider, method, loaded.task, self._runner), loaded)

    def served(self, model: str, mode: str, name: str) -> Cells:
        return _beside_engine(self._server.get(self._serving, model, mode).way(name), self._loaded(model), name)

    def tool(self, name: str) -> Cells:
        return _beside_engine(self._server.get(ways.agent, self._task("learned"))[name], self._loaded())

    def start(self, mode: str | None) -> Cells:
        """The engine's own time is that of a load in a process that has already imported the libraries."""
        cells = []
        for model in ("learned", "unlearned"):
            task = self._task(model)
            if mode and (model, mode) not in self._start_seconds:
                self._server.get(self._serving, model, mode)
            self._server.close()
            script = f"import sayso; sayso.Decider({str(task.model)!r}, calibration={task.fits!r})"
            run = partial(subprocess.run, [sys.executable, "-c", script], env=environment(), check=True)
            seconds = self._start_seconds[model, mode] if mode else ratios.timed(run)
            cells += map(_duration, (seconds, ratios.timed(lambda task=task: task.open().close())))
        return cells

    def command(self, name: str, sizes: Sequence[int] = (FEW_ROWS, MANY_ROWS), options: int = tasks.OPTIONS) -> Cells:
        """Times the whole command, with its start. The engine's time is scaled up from the first rows."""
        self._server.close()
        task, cells = self._task("learned"), []
        for count in sizes:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            texts = tasks.write_rows(folder / "rows.jsonl", count, options)[:TIMED_ROWS]
            (folder / "q.json").write_text(json.dumps(task.questions))
            question = ["--question", folder / "q.json"] if options == tasks.OPTIONS else []
            build = ["suite", "build", folder / "rows.jsonl", *question, "--label", "label", "-o", folder / "suite"]
            line = {
                "suite build": build,
                "batch": ["batch", "rows.jsonl", *question, "-o", "answers.jsonl", "--model", task.model, *task.flags],
                "eval": ["eval", "suite", "--model", task.model, *task.flags],
                "learn": ["learn", "suite", "--model", task.model],
            }[name]
            if name in ("eval", "learn"):
                invoke(" ".join(map(str, build)))
            engine = _duration(self._loaded().engine_seconds(texts) * count / len(texts))
            cells += [_time_command(line, folder), "none" if line is build else engine]
        return ["", "", *cells][-4:]

    def targets(self, names: list[str]) -> list[Cells]:
        """The server has the default settings, and shares the cores with its clients."""
        self._server.close()
        task = self._task("learned")
        with serving(task.model, *task.flags, "--no-cluster") as server, ways.connected(server, task) as clients:
            own = _way(ways.method(self._loaded().decider, "decide_many", task, self._runner), TARGET_STATES)
            batch = partial(self._batch, server)
            others = [
                batch if way == "batch" else _way(clients.way(way), TARGET_STATES) for way in map(TARGETS.get, names)
            ]
            for way in (own, *others):
                way(0)
            found = [ratio.inverse for ratio in ratios.compare(own, *others, pace=TARGET_PACE)]
        return [[f"{ratio.ours:,.0f}", f"{ratio.theirs:,.0f}", str(ratio)] for ratio in found]

    def _batch(self, server: Server, piece: int) -> tuple[int, float]:
        """The command runs in this process, because its start has a figure of its own."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        rows = (json.dumps({"text": text}) for text in tasks.states(TARGET_STATES, piece))
        (folder / "rows.jsonl").write_text("\n".join(rows))
        (folder / "q.json").write_text(json.dumps(tasks.INTENT))
        line = f"batch {folder}/rows.jsonl --question {folder}/q.json -o {folder}/answers.jsonl --url {server.url}"
        began, said = time.perf_counter(), invoke(line)
        if "of which 0 failed" not in said:
            raise SystemExit(said)
        return TARGET_STATES, time.perf_counter() - began


def _time_command(arguments: Sequence[object], folder: Path) -> str:
    command, began = [*SAYSO, *map(str, arguments)], time.perf_counter()
    try:
        done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, timeout=COMMAND_SECONDS)
    except subprocess.TimeoutExpired:
        return f"over {_duration(COMMAND_SECONDS)}"
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return _duration(time.perf_counter() - began)


def _rows(run: Run) -> dict[str, Callable[[], Cells]]:
    rows = {f"`Decider.{name}`": partial(run.library, "learned", name) for name in ways.METHODS}
    for model, label in (("widest", WIDEST), ("unlearned", UNLEARNED)):
        rows[f"`Decider.decide`, {label}"] = partial(run.library, model, "decide")
    for mode in MODES:
        for name in (*CLIENTS, *ROUTES):
            rows[f"{name if name == ways.SDK else f'`{name}`'}, {mode}"] = partial(run.served, "learned", mode, name)
        for name in ("/v1/systemone", "/v1/warm"):
            rows[f"`{name}`, {UNLEARNED}, {mode}"] = partial(run.served, "unlearned", mode, name)
    rows[f"`/v1/systemone`, {WIDEST}, no cluster"] = partial(run.served, "widest", "no cluster", "/v1/systemone")
    rows |= {f"MCP's `{name}`": partial(run.tool, name) for name in ways.TOOLS}
    rows |= {f"`sayso {name}`": partial(run.command, name) for name in ("suite build", "batch", "eval", "learn")}
    rows[f"`sayso learn`, {WIDEST}"] = partial(run.command, "learn", [WIDE_ROWS], tasks.MOST_OPTIONS)
    return rows | {f"the start, {mode or '`Decider`'}": partial(run.start, mode) for mode in (None, *MODES)}


def measure(setup: Setup, chosen: Sequence[str] = ()) -> str:
    """With `chosen`, only the rows whose names have one of those texts are measured."""

    def is_chosen(name: str) -> bool:
        return not chosen or any(text in name.replace("`", "") for text in chosen)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rows = _rows(run := Run(Path(folder), stack))
        names, targets = list(filter(is_chosen, rows)), [name for name in TARGETS if is_chosen(f"target {name}")]
        if not (names or targets):
            known = [*rows, *(f"target {name}" for name in TARGETS)]
            raise SystemExit(f"No row's name has such a text. The rows are: {'; '.join(known).replace('`', '')}.")
        caption = setup.describe(method=f"all-MiniLM-L6-v2 in {run.precision}; {ratios.METHOD}")
        if targets:
            table = page.Rows("interfaces-targets", TARGET_HEADINGS, list(TARGETS))
            for name, cells in zip(targets, run.targets(targets), strict=True):
                table.add(name, cells, caption)
            print(table, end="\n\n", flush=True)
            page.write("interfaces-targets", str(table))
        table = page.Rows("interfaces", HEADINGS, list(rows))
        for name in names:
            table.add(name, cells := rows[name](), caption)
            log(f"  {name}: {', '.join(cells)}")
    return str(table)
