"""The folders of a Ray that Sayso starts, and their removal.

A running server holds a lock on a file in each of its folders. The system drops the lock however the server ends.
"""

import fcntl
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# How many earlier starts keep their logs.
KEPT_LOGS = 3
_LOCK = "sayso.lock"


@contextmanager
def private_folder() -> Iterator[Path]:
    """Makes a folder for Ray's token. It is removed when this process ends, even if it is killed."""
    _remove_unused(Path(tempfile.gettempdir()).glob("sayso-*"), keep=0)
    folder = Path(tempfile.mkdtemp(prefix="sayso-"))
    # In a session of its own, this program outlives Ctrl-C.
    command = [sys.executable, "-P", str(Path(__file__).with_name("clean_up.py")), str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True), _in_use(folder):
        yield folder


@contextmanager
def session_folder(folder: Path) -> Iterator[None]:
    """Marks Ray's folder for this start as Sayso's, and removes the older ones that have the mark."""
    with _in_use(folder):
        # Their names start with the date and time.
        _remove_unused(sorted(folder.parent.glob("session_[0-9]*"), reverse=True), keep=KEPT_LOGS)
        yield


@contextmanager
def _in_use(folder: Path) -> Iterator[None]:
    # The file gets its name only once it is locked, so that no other server sees the folder as unused.
    with (draft := folder / f"{_LOCK}.new").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.rename(folder / _LOCK)
        yield


def _remove_unused(folders: Iterable[Path], keep: int) -> None:
    for folder in list(filter(_is_unused, folders))[keep:]:
        shutil.rmtree(folder, ignore_errors=True)


def _is_unused(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        # It is in use, or it belongs to another program or another user.
        return False
    return True
