"""The SQLite file from which a job resumes. Its keys are hashes, so it holds no state's text."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from sayso.core import documents
from sayso.errors import DataError

Kind = Literal["answers", "features"]
_SAVE_SECONDS = 1.0


class Store:
    """A map from keys to bytes, which is saved once a second."""

    def __init__(self, path: Path | None, database: sqlite3.Connection, kind: Kind) -> None:
        self._path, self._database, self._kind, self._saved_at = path, database, kind, time.monotonic()

    def get(self, key: str) -> bytes | None:
        row = self._database.execute(f"SELECT * FROM {self._kind} WHERE key = ?", (key,)).fetchone()
        return row[1] if row else None

    def put(self, key: str, value: bytes) -> None:
        self._database.execute(f"REPLACE INTO {self._kind} VALUES (?, ?)", (key, value))
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._database.commit()
            self._saved_at = time.monotonic()

    def count(self, prefix: str) -> int:
        [[count]] = self._database.execute(f"SELECT count(*) FROM {self._kind} WHERE key GLOB ?", (f"{prefix}*",))
        return int(count)

    def delete(self, prefix: str) -> None:
        self._database.execute(f"DELETE FROM {self._kind} WHERE key GLOB ?", (f"{prefix}*",))

    def discard(self) -> None:
        """Deletes the file, once the job's own output has all that it holds."""
        self._database.commit()
        if self._path:
            self._path.unlink()


@contextmanager
def open_store(path: Path | None, kind: Kind, mode: int = documents.PRIVATE) -> Iterator[Store]:
    """Locks the file against other jobs. What was put is kept, also if the job stops. Without `path`, nothing is."""
    if path:
        # SQLite gives its journal the same permissions.
        documents.create(path, mode)
    try:
        with closing(sqlite3.connect(path or "", timeout=0)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                f"CREATE TABLE IF NOT EXISTS {kind} (key TEXT PRIMARY KEY, value BLOB); COMMIT"
            )
            store = Store(path, database, kind)
            try:
                yield store
            finally:
                database.commit()
                if path and path.exists() and not store.count(""):
                    store.discard()
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise DataError(f"Another command is writing {path}.") from None
        name = path or "A temporary file"
        raise DataError(f"{name}, which holds the rows' {kind}, cannot be used: {error}.") from None
