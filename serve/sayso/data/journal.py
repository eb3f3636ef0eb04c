"""The file that a long command appends to."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sayso.core import documents
from sayso.errors import DataError


@contextmanager
def appending(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a file for appending, and locks it against other commands."""
    documents.create(path, mode)
    with documents.named(path), path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(f"Another command is writing {path}.") from None
        yield file
