"""Systems that take turns on a CPU. A shared machine's speed drifts by a fifth within minutes, so the runs that are
compared must be seconds apart."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

from benchmarks.setup import Setup, log
from benchmarks.systems import Run, System
from sayso.engines import hardware
from sayso.tools.bench.workloads import Item, Shape, generate

SETTLING_SECONDS = 1

Start = Callable[[], AbstractContextManager[System]]


@dataclass(frozen=True, slots=True)
class Load:
    name: str
    items: list[Item]
    concurrency: int


def measure(
    setup: Setup, starts: Sequence[Start], loads: Sequence[Load], engine_cores: Collection[int] = ()
) -> list[list[Run | None]]:
    """Each system's run of each load. Nothing but engines may run on `engine_cores`."""
    # Full batches, so that no heap grows during the first load.
    warm_up = list(generate("unique", Shape(2), "warm-up", 16 * setup.scale))
    results: list[list[Run | None]] = []
    # Each takes a GPU's whole memory, so there they run one after the other.
    for group in [[start] for start in starts] if setup.gpus else [starts]:
        with ExitStack() as stack:
            rivals = [stack.enter_context(s() if setup.gpus else in_turns(s, set(engine_cores))) for s in group]
            for system in rivals:
                system(warm_up, 4 * setup.scale)
            by_load = []
            for load in loads:
                by_load.append(runs := [system(load.items, load.concurrency) for system in rivals])
                log(f"  {load.name}: " + ", ".join(f"{r.questions_per_second:.2f}/s" if r else "refused" for r in runs))
            results += map(list, zip(*by_load, strict=True))
    return results


@contextmanager
def in_turns(start: Start, engine_cores: set[int]) -> Iterator[System]:
    """Starts a system whose processes are suspended except while it is measured."""
    earlier = set(psutil.Process().children(recursive=True))
    with start() as system:
        processes = set(psutil.Process().children(recursive=True)) - earlier
        engines = [process for process in processes if process.is_running() and process.name().startswith("VLLM::")]
        if engine_cores:
            _keep_off(processes, engine_cores)

        def run(items: list[Item], concurrency: int) -> Run | None:
            _each(processes, psutil.Process.resume)
            # Every timer that fell due in the meantime goes off now.
            time.sleep(SETTLING_SECONDS)
            try:
                return system(items, concurrency)
            finally:
                _each(processes, psutil.Process.suspend)

        _each(processes, psutil.Process.suspend)
        try:
            yield run
            if not all(engine.is_running() for engine in engines):
                raise SystemExit("An engine was replaced during the runs, and lost its cache.")
        finally:
            _each(processes, psutil.Process.resume)


def _each(processes: set[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _keep_off(processes: set[psutil.Process], engine_cores: set[int]) -> None:
    """The engine's cores stand for a GPU, so nothing else may run on them. vLLM's scheduler spins while it waits."""
    others = set(hardware.cores()) - engine_cores
    for process in processes:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if others and set(process.cpu_affinity()) - engine_cores:
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, others)
