"""Decides every row of a file: in order, in bounded memory, and from where an earlier attempt stopped."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from sayso.client.base import BaseDecider
from sayso.core import documents
from sayso.core.answers import Decision
from sayso.data.columns import Columns
from sayso.data.jobs import Body, PinnedDecider, T, decide_rows
from sayso.data.store import Store, open_store
from sayso.data.tables import cells, writers
from sayso.data.tables.table import BaseTable, Table, Wanted
from sayso.errors import DataError, ModelChangedError, SaysoError

DEFAULT_ID = "id"
# A spreadsheet has this many columns.
MAX_COLUMNS = 16_384
# The cells that a row passes through, and its decision or its error.
Decided = tuple[dict[str, Any], Decision | str]


class Batch:
    """A table's rows, with what to ask of each."""

    def __init__(
        self,
        table: BaseTable,
        questions: dict[str, Any],
        text: Sequence[str],
        ids: Sequence[str],
        *,
        keep_all: bool = False,
    ) -> None:
        """Reads the whole table once, so that a bad one stops the job before a model is loaded."""
        self.table, self.questions, self.text = table, questions, text
        self.wanted, self.size = Wanted([*text, *ids], [DEFAULT_ID], keep_all), 0
        # The type of each column that is passed through.
        self.kept = dict.fromkeys(() if keep_all else ids, "null")
        problem: DataError | None = table.refuse("it has no rows")
        for row in table.rows(self.wanted):
            self.size += 1
            if self.size == 1 or not row.problem:
                problem = table.refuse(row.problem, row.place) if row.problem else None
            for name, cell in (row.whole if keep_all else row.cells).items():
                if (keep_all or name in (ids or [DEFAULT_ID])) and self.kept.get(name) != "string":
                    self.kept[name] = writers.widened(self.kept.get(name, "null"), cell)
            if len(self.kept) > MAX_COLUMNS:
                raise table.refuse(f"--keep-columns takes at most {MAX_COLUMNS:,} columns", row.place)
        if problem:
            raise problem

    def decide(self, pinned: PinnedDecider, store: Store | None = None) -> Iterator[Decided]:
        for (place, kept), result in decide_rows(pinned, self._rows(), self.size, store):
            yield kept, result if isinstance(result, Decision) else f"{place}: {result}"

    def _rows(self) -> Iterator[tuple[tuple[str, dict[str, Any]], Body | SaysoError]]:
        for number, row in enumerate(self.table.rows(self.wanted), 1):
            # The check follows the read, so no row from a changed file gets through.
            self.table.check_unchanged()
            kept = {name: (row.whole if self.wanted.whole else row.cells).get(name) for name in self.kept}
            try:
                body: Body | SaysoError = {"state": cells.state(row, self.text), "questions": self.questions}
            except ValueError as error:
                body = DataError(str(error))
            yield (row.place, kept or {"row": number}), body


def worded(questions: dict[str, Any], decider: BaseDecider) -> dict[str, Any]:
    """Puts each saved question's newest wording in place of its name, so that every row is asked the same."""
    names = {key: name for key, name in questions.items() if isinstance(name, str)}
    saved = {each.name: each for each in decider.questions()} if names else {}
    for key, name in names.items():
        if name not in saved:
            known = ", ".join(map(repr, list(saved)[:20])) or "none"
            raise DataError(f"Question {key!r}: there is no saved question named {name!r}. The model has {known}.")
    return questions | {key: saved[name].question(key).written() for key, name in names.items()}


def write(batch: Batch, pinned: PinnedDecider, path: Path) -> int:
    """Decides a file's rows into a new file at `path`. Returns the number of rows that failed."""
    batch.questions = worded(batch.questions, pinned.decider)
    table, columns, failed = batch.table, Columns(batch.questions, batch.kept, pinned), 0
    assert isinstance(table, Table)

    def rows(form: Callable[[dict[str, Any], Decision | str], T]) -> Iterator[T]:
        nonlocal failed
        for kept, result in batch.decide(pinned, store):
            yield form(kept, result)
            failed += isinstance(result, str)
            file.flush()

    # Only the store says what is done. Each attempt writes the draft from its first row.
    draft, store_path = (path.with_name(f"{path.name}.{suffix}") for suffix in ("partial", "answers"))
    with open_store(store_path, "answers", table.mode) as store:
        with documents.named(draft), _rewriting(draft, table.mode) as file:
            if (kind := path.suffix.lower()) == ".jsonl":
                file.writelines(rows(columns.line))
            elif kind == ".csv":
                writers.write_csv(file, columns.types(), rows(columns.cells))
            else:
                typed = table.typed_columns(list(batch.kept))
                writers.write_parquet(file, writers.arrow_tables(columns.types(), rows(columns.cells), typed))
            file.flush()
            os.fsync(file.fileno())
        table.check_unchanged()
        try:
            # This fails if a file has the name. A rename alone would replace that file.
            path.touch(exist_ok=False)
        except FileExistsError:
            raise DataError(f"{path} has appeared meanwhile. Move it away, and run the command again.") from None
        draft.replace(path)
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
