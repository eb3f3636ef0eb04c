"""Systems that take turns on a CPU. A shared machine's speed drifts by a fifth within minutes, so the runs that are
compared must be seconds apart."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil

from benchmarks.setup import Setup
from benchmarks.systems import Run, System
from sayso import hardware
from sayso.bench.workloads import Item


@contextmanager
def in_turns(setup: Setup, start: Callable[[], AbstractContextManager[System]]) -> Iterator[System]:
    """Starts a system whose processes are suspended except while it is measured."""
    earlier = set(psutil.Process().children(recursive=True))
    with start() as system:
        processes = set(psutil.Process().children(recursive=True)) - earlier
        _keep_off(processes, set(setup.engine_cores))

        def run(items: list[Item], concurrency: int) -> Run | None:
            _each(processes, psutil.Process.resume)
            try:
                return system(items, concurrency)
            finally:
                _each(processes, psutil.Process.suspend)

        _each(processes, psutil.Process.suspend)
        try:
            yield run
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
