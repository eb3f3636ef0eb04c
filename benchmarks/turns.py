"""Systems that take turns on one machine. Its speed drifts within minutes, so all of them stay loaded."""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import psutil

from benchmarks.setup import Setup
from benchmarks.systems import Run, System
from sayso.bench.workloads import Shape, generate
from sayso.runtime.engines import hardware

SETTLING_SECONDS = 1


class Turns:
    """Keeps every system suspended but the one that was asked last. Nothing but engines may run on `engine_cores`."""

    def __init__(self, setup: Setup, engine_cores: Collection[int] = ()) -> None:
        self._setup, self._engine_cores = setup, set(engine_cores)
        self._awake: set[psutil.Process] = set()

    @contextmanager
    def start(self, starting: AbstractContextManager[System]) -> Iterator[System]:
        self._wake(set())
        earlier = set(psutil.Process().children(recursive=True))
        with starting as system:
            self._awake = processes = set(psutil.Process().children(recursive=True)) - earlier
            engines = [process for process in processes if process.is_running() and process.name().startswith("VLLM::")]
            if self._engine_cores:
                _keep_off(processes, self._engine_cores)
            # These fill a batch, so that no heap grows during the first run.
            count = 4 * self._setup.scale
            system(list(generate("unique", Shape(2, min_words=1000, max_words=1000), "warm-up", count)), count)

            def run(*arguments: Any, **options: Any) -> Run | None:
                self._wake(processes)
                return system(*arguments, **options)

            try:
                yield run
                if not all(engine.is_running() for engine in engines):
                    raise SystemExit("An engine was replaced during the runs, and lost its cache.")
            finally:
                self._wake(processes)

    def _wake(self, processes: set[psutil.Process]) -> None:
        if processes is not self._awake:
            _each(self._awake, psutil.Process.suspend)
            _each(processes, psutil.Process.resume)
            self._awake = processes
            # Every timer that fell due in the meantime goes off now.
            time.sleep(SETTLING_SECONDS)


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
