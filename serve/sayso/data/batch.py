"""Decides every row of a file: in order, in bounded memory, and from where an earlier attempt stopped."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from sayso.client.base import BaseDecider
from sayso.core import documents
from sayso.core.answers import Decision
from sayso.core.questions import parse_questions
from sayso.data.columns import Columns, Decided
from sayso.data.jobs import Body, PinnedDecider, decide_rows
from sayso.data.store import Store, open_store
from sayso.data.tables import cells, writers
from sayso.data.tables.table import BaseTable, Table, Wanted
from sayso.errors import DataError, ModelChangedError, SaysoError

DEFAULT_ID = "id"
# A spreadsheet has this many columns.
MAX_COLUMNS = 16_384
_CHECK_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Batch:
    """A table's rows, with what to ask of each."""

    table: BaseTable
    questions: dict[str, Any]
    text: Sequence[str]
    wanted: Wanted
    # The columns that are passed through.
    kept: writers.Types
    size: int

    def columns(self, pinned: PinnedDecider | None = None) -> Columns:
        """Nothing says beforehand whether a route's models have thresholds, so its answers always get room for them."""
        is_route = bool(pinned and not pinned.origin)
        has_threshold = bool(pinned and any(fit.get("threshold") for fit in pinned.identity.fits))
        return Columns(parse_questions(self.questions), self.kept, is_route or has_threshold, is_route)

    def decide(self, pinned: PinnedDecider, store: Store) -> Iterator[Decided]:
        for number, ((place, kept), result) in enumerate(decide_rows(pinned, self._rows(), self.size, store), 1):
            if isinstance(result, Decision):
                yield Decided(number, kept, decision=result)
            else:
                yield Decided(number, kept, error=f"{place}: {result}")

    def _rows(self) -> Iterator[tuple[tuple[str, dict[str, Any]], Body | SaysoError]]:
        for row in self.table.rows(self.wanted):
            # The check follows the read, so no row from a changed file gets through.
            self.table.check_unchanged()
            kept = {name: (row.whole if self.wanted.whole else row.cells).get(name) for name in self.kept}
            try:
                body: Body | SaysoError = {"state": cells.state(row, self.text), "questions": self.questions}
            except ValueError as error:
                body = DataError(str(error))
            yield (row.place, kept), body


def worded(questions: dict[str, Any], decider: BaseDecider) -> dict[str, Any]:
    """Puts each saved question's newest wording in place of its name, so that every row is asked the same."""
    names = {key: name for key, name in questions.items() if isinstance(name, str)}
    saved = {each.name: each for each in decider.questions()} if names else {}
    for key, name in names.items():
        if name not in saved:
            known = ", ".join(map(repr, list(saved)[:20])) or "none"
            raise DataError(f"Question {key!r}: there is no saved question named {name!r}. The model has {known}.")
    return questions | {key: saved[name].question(key).written() for key, name in names.items()}


def survey(
    table: BaseTable, questions: dict[str, Any], text: Sequence[str], ids: Sequence[str], *, keep_all: bool
) -> Batch:
    """Reads the whole table once, so that a bad one stops the job before any row is sent."""
    size, has_usable_row, kept = 0, False, dict.fromkeys(() if keep_all else ids, "null")
    problem = table.refuse("it has no rows")
    for row in table.rows(wanted := Wanted([*text, *ids], [DEFAULT_ID], keep_all)):
        if row.problem and not size:
            problem = table.refuse(row.problem, row.place)
        size += 1
        has_usable_row = has_usable_row or not row.problem
        for name, cell in (row.whole if keep_all else row.cells).items():
            if (keep_all or name in (ids or [DEFAULT_ID])) and kept.get(name) != "string":
                kept[name] = writers.widened(kept.get(name, "null"), cell)
        if len(kept) > MAX_COLUMNS:
            raise table.refuse(f"--keep-columns takes at most {MAX_COLUMNS:,} columns", row.place)
    if not has_usable_row:
        raise problem
    return Batch(table, questions, text, wanted, kept, size)


def prepare(
    table: Table, questions: dict[str, Any], text: Sequence[str], ids: Sequence[str], path: Path, *, keep_all: bool
) -> Batch:
    """Checks all that needs no model: the output's name, the table, and the names of the columns."""
    as_lines = writers.new_format(path) == ".jsonl"
    batch = survey(table, questions, text, ids, keep_all=keep_all)
    batch.columns().types(as_lines=as_lines)
    return batch


def write(batch: Batch, pinned: PinnedDecider, path: Path) -> int:
    """Decides a file's rows into a new file at `path`. Returns the number of rows that failed."""
    batch = replace(batch, questions=worded(batch.questions, pinned.decider))
    table, columns, failed = batch.table, batch.columns(pinned), 0
    assert isinstance(table, Table)

    def rows() -> Iterator[Decided]:
        nonlocal failed
        checked_at = time.monotonic()
        for decided in batch.decide(pinned, store):
            yield decided
            failed += bool(decided.error)
            if time.monotonic() - checked_at > _CHECK_SECONDS:
                checked_at = time.monotonic()
                file.flush()
                _check_files(table, path)

    # Only the store says what is done. Each attempt writes the draft from its first row.
    draft, store_path = (path.with_name(f"{path.name}.{suffix}") for suffix in ("partial", "answers"))
    with open_store(store_path, "answers", table.mode) as store:
        with documents.named(draft), _rewriting(draft, table.mode) as file:
            if (kind := path.suffix.lower()) == ".jsonl":
                file.writelines(map(columns.line, rows()))
            elif kind == ".csv":
                writers.write_csv(file, columns.types(), map(columns.cells, rows()))
            else:
                typed = table.typed_columns(list(batch.kept))
                writers.write_parquet(file, writers.arrow_tables(columns.types(), map(columns.cells, rows()), typed))
            file.flush()
            os.fsync(file.fileno())
        _check_files(table, path)
        _move_to_new(draft, path)
        store.discard()
    return failed


@contextmanager
def _rewriting(draft: Path, mode: int) -> Iterator[BinaryIO]:
    """Begins the draft anew. If the model has changed, a longer earlier draft is put back: no attempt can remake it."""
    documents.create(draft, mode)
    with draft.open("rb") as earlier:
        draft.unlink()
        documents.create(draft, mode)
        with draft.open("wb") as file:
            try:
                yield file
            except ModelChangedError:
                if os.fstat(earlier.fileno()).st_size > file.tell():
                    file.seek(0)
                    shutil.copyfileobj(earlier, file)
                raise


def _check_files(table: BaseTable, path: Path) -> None:
    table.check_unchanged()
    if os.path.lexists(path):
        raise _appeared(path)


def _appeared(path: Path) -> DataError:
    return DataError(f"{path} has appeared since this command started. Move it away, and run the command again.")


def _move_to_new(source: Path, path: Path) -> None:
    """Takes the name first, which fails if a file has it. A rename alone would replace that file."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise _appeared(path) from None
    source.replace(path)
