"""Reads each state's features once. They are kept in an SQLite file, so a command that was stopped can resume."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy

from sayso.client import pacing
from sayso.core import documents
from sayso.data.run import Progress
from sayso.data.suites.suite import Case, Suite
from sayso.data.targets import Identity, RowError, Target
from sayso.errors import DataError
from sayso.runtime.calibration.file import Matrix

_FLOAT = numpy.dtype("<f4")
_SAVE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Features:
    # It has a row for each line of the suite. That of a line that failed holds zeros.
    matrix: Matrix
    # Why a line failed, by its position in the suite.
    failures: dict[int, str]


async def read(suite: Suite, target: Target, identity: Identity, path: Path, progress: Progress) -> Features:
    """Asks for the states that the file lacks. A state's key is a hash of it and of the model, so no text is kept."""
    model, errors = identity.key(with_fits=False), dict[str, str]()
    keys = [documents.digest([model, case.without_questions()]) for case in suite.cases()]
    with _database(path, suite.mode) as database:
        missing = set(keys) - {key for (key,) in database.execute("SELECT key FROM features")}
        [[last_row]] = database.execute("SELECT ifnull(max(rowid), 0) FROM features")
        tick, saved_at = progress(len(set(keys)), len(set(keys)) - len(missing)), time.monotonic()

        def waiting() -> Iterator[tuple[str, Case]]:
            for key, case in zip(keys, suite.cases(), strict=True) if missing else ():
                if key in missing:
                    missing.remove(key)
                    yield key, case

        async def ask(row: tuple[str, Case]) -> tuple[str, Sequence[float] | RowError]:
            try:
                return row[0], await target.features(row[1].without_questions())
            except RowError as error:
                return row[0], error

        def keep(found: tuple[str, Sequence[float] | RowError]) -> None:
            nonlocal saved_at
            key, vector = found
            if isinstance(vector, RowError):
                errors[key] = str(vector)
            else:
                database.execute("REPLACE INTO features VALUES (?, ?)", (key, numpy.array(vector, _FLOAT).tobytes()))
            tick()
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                database.commit()
                saved_at = time.monotonic()

        await pacing.in_order(waiting(), ask, keep, target.pace)
        if (await target.identify()).key(with_fits=False) != model:
            database.execute("DELETE FROM features WHERE rowid > ?", (last_row,))
            raise DataError("The server's model changed while its features were read, so those are dropped.")
        failures = {at: errors[key] for at, key in enumerate(keys) if key in errors}
        if len(failures) == len(keys):
            raise DataError(f"Every row failed. The first did so: {failures[0]}")
        return Features(_matrix(database, keys), failures)


def _matrix(database: sqlite3.Connection, keys: Sequence[str]) -> Matrix:
    matrix = None
    for at, key in enumerate(keys):
        for (stored,) in database.execute("SELECT vector FROM features WHERE key = ?", (key,)):
            vector = numpy.frombuffer(stored, _FLOAT)
            matrix = numpy.zeros((len(keys), len(vector)), numpy.float32) if matrix is None else matrix
            matrix[at] = vector
    assert matrix is not None
    return matrix


@contextmanager
def _database(path: Path, mode: int) -> Iterator[sqlite3.Connection]:
    """Whatever was written is kept, also if the command is stopped."""
    # SQLite gives its journal the same permissions.
    documents.create(path, mode)
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, vector BLOB)")
            try:
                yield database
            finally:
                database.commit()
    except sqlite3.Error as error:
        raise DataError(f"{path}, which holds the rows' features, cannot be used: {error}.") from None
