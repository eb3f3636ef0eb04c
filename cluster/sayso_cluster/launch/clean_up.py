"""A program that waits for a server to end, however it ends, and then removes what its Ray would leave behind.

Its argument is the server's private folder. Its standard input is a pipe that only the server holds.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str) -> None:
    sys.stdin.read()
    # The folder goes first, because no new HAProxy can start without its configuration.
    shutil.rmtree(folder, ignore_errors=True)
    # After a server is killed, Ray's manager may die before it has stopped HAProxy, which would then keep the port.
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "haproxy" and any(word.startswith(f"{folder}/") for word in process.cmdline()):
                process.kill()


if __name__ == "__main__":
    main(sys.argv[1])
