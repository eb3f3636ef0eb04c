"""Runs a watcher beside the command, which waits for signals in its main thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def watching(watch: Callable[[threading.Event], None]) -> Iterator[None]:
    """`watch` gets an event that is set when the block ends. Nothing waits for it, since it may be stuck in Ray."""
    stopped = threading.Event()
    threading.Thread(target=watch, args=(stopped,), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
