"""Ends an engine's processes when the one that started them is killed. They would keep their GPU for ever."""

import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


class Reaper:
    """A small process that waits for the end of a pipe which only this one holds."""

    def __init__(self, processes: Iterable[psutil.Process]) -> None:
        command = [sys.executable, "-P", __file__, *(str(process.pid) for process in processes)]
        # In a session of its own, where a terminal's Ctrl-C does not end it early.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        assert self._process.stdin
        os.register_at_fork(after_in_child=self._process.stdin.close)

    def close(self) -> None:
        """Kills any of the engine's processes that are still running."""
        self._process.communicate()


def _main() -> None:
    processes = []
    for pid in sys.argv[1:]:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        # psutil refuses if the id has since gone to another process.
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _main()
