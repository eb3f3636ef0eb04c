"""Runs a watcher beside the command, which waits for signals in its main thread."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sayso.errors import one_line


@contextmanager
def every(seconds: float, look: Callable[[], None]) -> Iterator[None]:
    """Calls `look` from a thread until the block ends. Nothing waits for that thread, since it may be stuck in Ray."""
    stopped = threading.Event()

    def repeat() -> None:
        said = None
        while not stopped.wait(seconds):
            try:
                look()
            except Exception as error:
                if one_line(error) != said and not stopped.is_set():
                    said = one_line(error)
                    logging.getLogger("sayso").warning("A check of the cluster failed, and will be repeated: %s", said)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
