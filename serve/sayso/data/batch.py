"""Decides every row of a file: in order, in bounded memory, and from where an earlier attempt stopped."""

import dataclasses
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sayso.client import pacing
from sayso.core import documents
from sayso.data import journal, targets
from sayso.data.batch_output import Decided, Output, output_for
from sayso.data.run import Progress
from sayso.data.tables import cells
from sayso.data.tables.table import Row, Table, Wanted
from sayso.data.targets import RowError, Target
from sayso.errors import DataError

DEFAULT_ID = "id"
# A spreadsheet has this many columns.
MAX_COLUMNS = 16_384
_SAVE_SECONDS = 1.0


class SavedProgress(documents.Document):
    """How much of the unfinished output is known to be on disk."""

    FORMAT = "sayso-batch"

    job_sha256: str
    rows: int = 0
    failed: int = 0
    length: int = 0


@dataclass(frozen=True, slots=True)
class Job:
    table: Table
    questions: dict[str, Any]
    text: Sequence[str]
    wanted: Wanted
    # The columns that are passed through.
    kept: Sequence[str]
    path: Path
    output: Output
    size: int

    def rows(self) -> Iterator[Row]:
        for row in self.table.rows(self.wanted):
            # The check follows the read, so no row from a changed file gets through.
            self.table.check_unchanged()
            yield row

    def check_files(self) -> None:
        self.table.check_unchanged()
        if os.path.lexists(self.path):
            raise _appeared(self.path)


def _appeared(path: Path) -> DataError:
    return DataError(f"{path} has appeared since this command started. Move it away, and run the command again.")


def plan(
    table: Table, questions: dict[str, Any], text: Sequence[str], ids: Sequence[str], path: Path, *, keep_all: bool
) -> Job:
    """Reads the whole file once, so that a bad file stops the job before any row is sent."""
    if os.path.lexists(path):
        raise DataError(f"{path} exists. Delete it, or name another file with -o.")
    output_for(path, cells.typed(questions), ids)
    size, has_usable_row = 0, False
    default_ids: list[str] = []
    columns: dict[str, Any] = {}
    problem = table.refuse("it has no rows")
    for row in table.rows(wanted := Wanted([*text, *ids], [DEFAULT_ID], keep_all)):
        if row.problem and not size:
            problem = table.refuse(row.problem, row.place)
        size += 1
        has_usable_row = has_usable_row or not row.problem
        if DEFAULT_ID in row.cells:
            default_ids = [DEFAULT_ID]
        if keep_all:
            columns |= row.whole
            if len(columns) > MAX_COLUMNS:
                raise table.refuse(f"--keep-columns takes at most {MAX_COLUMNS:,} columns", row.place)
    if not has_usable_row:
        raise problem
    kept = list(columns) if keep_all else ids or default_ids
    return Job(table, questions, text, wanted, kept, path, output_for(path, cells.typed(questions), kept), size)


async def decide(job: Job, target: Target, progress: Progress) -> int:
    """Returns the number of rows that failed."""
    identity, questions, table = await target.identify(), cells.typed(job.questions), job.table
    if any(fit.get("threshold") for fit in identity.fits):
        job = dataclasses.replace(job, output=output_for(job.path, questions, job.kept, with_act=True))
    read_as = [table.encoding, table.sheet, table.header_line, table.quoting]
    work = [table.digest(), *read_as, job.questions, job.text, job.output.columns]
    start = SavedProgress(job_sha256=documents.digest([*work, identity.key()]))
    partial, progress_path = (job.path.with_name(f"{job.path.name}.{suffix}") for suffix in ("partial", "progress"))

    async def ask(numbered: tuple[int, Row]) -> Decided:
        number, row = numbered
        kept = {name: (row.whole if job.wanted.whole else row.cells).get(name) for name in job.kept}
        try:
            response = await target.respond({"state": cells.state(row, job.text), "questions": job.questions})
            probabilities = targets.probabilities(response, questions)
            verdicts = targets.verdicts(response, questions)
            return Decided(number, kept, probabilities, verdicts, response.get("x_estimated_options"))
        except (ValueError, RowError) as error:
            return Decided(number, kept, error=f"{row.place}: {error}")

    with journal.appending(partial, documents.mode_from(table.path)) as file:
        if progress_path.exists():
            saved = SavedProgress.read(progress_path)
            if saved.job_sha256 not in (start.job_sha256, documents.digest([*work, identity.key(with_weights=False)])):
                raise DataError(
                    f"{partial} is of another input, question or model. Delete {progress_path} to start anew."
                )
            start = saved if file.tell() >= saved.length else start
        file.truncate(start.length)
        rows, failed, length, saved_at = start.rows, start.failed, start.length, time.monotonic()
        length = length or file.write(job.output.heading())
        tick = progress(job.size, rows)

        def save() -> None:
            file.flush()
            os.fsync(file.fileno())
            now = SavedProgress(job_sha256=start.job_sha256, rows=rows, failed=failed, length=length)
            documents.write(progress_path, [now.text()])

        def keep(decided: Decided) -> None:
            nonlocal rows, failed, length, saved_at
            written = file.write(job.output.line(decided))
            rows, length = rows + 1, length + written
            if decided.error:
                failed += 1
            tick()
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                save()
                saved_at = time.monotonic()
                job.check_files()

        try:
            await pacing.in_order(itertools.islice(enumerate(job.rows(), 1), rows, None), ask, keep, target.pace)
        finally:
            save()
        if (await target.identify()).key() != identity.key():
            documents.write(progress_path, [start.text()])
            raise DataError("The server's model changed during the job, so this attempt's rows are dropped.")
        finished = job.output.finish(partial, table)
        try:
            job.check_files()
            _move_to_new(finished, job.path)
        finally:
            if finished != partial:
                finished.unlink(missing_ok=True)
        partial.unlink(missing_ok=True)
        progress_path.unlink()
    return failed


def _move_to_new(source: Path, path: Path) -> None:
    """Takes the name first, which fails if a file has it. A rename alone would replace that file."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise _appeared(path) from None
    source.replace(path)
