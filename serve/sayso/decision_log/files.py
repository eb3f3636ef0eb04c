"""One gateway's files in a decision log. Its methods block, so they run on a thread."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from sayso.decision_log.lines import STEMS, private

_FILE_BYTES = 2**26
# A small log has smaller files, so that deleting one loses only a small part of it.
_FEWEST_FILES = 16
# The time and the random part of a file's name. A file without them is somebody else's, and is never deleted.
_STAMP = "????????T??????.??????-????????"


class Files:
    """Appends to a file until it is full, and then begins another and deletes the folder's oldest ones."""

    def __init__(self, folder: Path, stem: str, capacity: int) -> None:
        self._folder, self._stem, self._capacity = folder, stem, capacity
        self._file_bytes = min(_FILE_BYTES, capacity // _FEWEST_FILES)
        self._path: Path | None = None

    def append(self, lines: Sequence[bytes]) -> None:
        """Writes all of the lines. If it raises `OSError`, it has written none of them."""
        if not self._path:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._make_room()
            self._path = (
                self._folder / f"{self._stem}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{secrets.token_hex(4)}.jsonl"
            )
        # It is opened each time, because another gateway or the operator may have removed it.
        path, self._path = self._path, None
        with open(path, "ab", buffering=0, opener=private) as file:
            size, rest = file.tell(), memoryview(b"".join(lines))
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                if size:
                    file.truncate(size)
                else:
                    path.unlink()
                raise
            self._path = path if file.tell() < self._file_bytes else None

    def _make_room(self) -> None:
        """The files of gateways that have ended count too, since nobody else would delete them."""
        found = []
        for path in (path for stem in STEMS.values() for path in self._folder.glob(f"{stem}-{_STAMP}.jsonl")):
            with suppress(FileNotFoundError):
                found.append((path.stat().st_mtime, path.stat().st_size, path))
        total = self._file_bytes
        for _, size, path in sorted(found, reverse=True):
            if (total := total + size) > self._capacity:
                path.unlink(missing_ok=True)
