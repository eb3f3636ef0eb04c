"""Runs a watcher beside the command, which waits for signals in its main thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def every(seconds: float, look: Callable[[], None]) -> Iterator[None]:
    """Calls `look` from a thread until the block ends. Nothing waits for that thread, since it may be stuck in Ray."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(seconds):
            look()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
