"""`pick`, and the table that it returns."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

from sayso.client.base import BaseDecider
from sayso.core import documents
from sayso.core.arguments import argument
from sayso.core.questions import parse_questions
from sayso.data.batch import worded
from sayso.data.jobs import PinnedDecider, Progress
from sayso.data.picking import pool
from sayso.data.picking.choosing import Chooser, is_reserved
from sayso.data.picking.pool import Candidate
from sayso.data.suites.suite import Notes, Suite, as_suite
from sayso.data.tables import cells, picked, writers
from sayso.data.tables.header import fold
from sayso.data.tables.table import Frame, is_folder, is_path, listed, open_table
from sayso.errors import DataError, SettingsError

DEFAULT_RANDOM_SHARE = 0.15
MAX_PICKS = 5000
# Skipping this share of the states could remove many of the errors that a threshold is chosen by.
_MUCH_SKIPPED = 0.01


@dataclass(frozen=True)
class Picks:
    """Rows to label. `save` them for someone to fill in, or fill in the column `label` of `to_frame()`."""

    rows: list[dict[str, Any]] = field(repr=False)
    notes: Notes
    """What was left out, and why."""
    mode: int = field(repr=False)
    # The module that the frame of all rows was from.
    backend: Any = field(default="pyarrow", repr=False)

    @property
    def counts(self) -> Counter[str]:
        """The number of rows that were picked for each reason."""
        return Counter(row[picked.REASON] for row in self.rows)

    def to_frame(self) -> Any:
        """Returns the kind of frame that the rows were picked from, or else an Arrow table."""
        import narwhals
        import pyarrow

        return narwhals.from_arrow(pyarrow.concat_tables(self._tables()), backend=self.backend).to_native()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a new .csv, .jsonl or .parquet file. One that exists may hold labels, so it is never replaced."""
        kind, file = writers.new_format(path := Path(path)), BytesIO()
        if kind == ".jsonl":
            file.writelines(map(documents.line, map(writers.finite, self.rows)))
        elif kind == ".csv":
            writers.write_csv(file, self.rows[0], (list(row.values()) for row in self.rows))
        else:
            writers.write_parquet(file, self._tables())
        documents.write(path, [file.getvalue()], self.mode)

    def _tables(self) -> Iterator[Any]:
        types = dict.fromkeys(self.rows[0], "null")
        for row in self.rows:
            types = {name: writers.widened(kind, row[name]) for name, kind in types.items()}
        return writers.arrow_tables(types, (list(row.values()) for row in self.rows))


def pick(
    data: Any,
    decider: BaseDecider | Callable[[], BaseDecider] | None = None,
    *,
    n: int = 100,
    question: cells.QuestionSource | None = None,
    skip: Any = (),
    random_share: float | None = None,
    seed: int = 0,
    text: str | Sequence[str] = "text",
    ids: str | Sequence[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
    header_line: int | None = None,
    quoting: bool | None = None,
    tenant: str | None = None,
    states: Any = None,
    concurrency: int | None = None,
    progress: Progress | None = None,
) -> Picks:
    """Chooses the `n` rows that are most worth labelling next, as `sayso pick` does.

        first = sayso.pick(tickets, decider, question={"team": team})
        first.save("round-1.csv")

    Args:
        data: A pandas, Polars or Arrow table, a file's path, or a decision log's folder.
        decider: A `Decider` or a `Client`, or a function that opens one once the rows have been read. With a fit for
            the question it gives the least certain rows, and otherwise a spread. A log needs none, and gives a random
            sample of the answers that were acted on.
        question: One question by its name, a question file, or a saved question's name. The default is the only saved
            question, if there is one.
        skip: Rows that are not picked again: earlier `Picks`, a table, a suite, or a list of these.
        random_share: The share of the rows that are drawn at random, for a threshold. The default is 0.15.
        seed: It decides the random draws.
        text, ids, concurrency, progress: As in `decide_table`.
        encoding, sheet, header_line, quoting, tenant, states: As in `build_suite`.
    """
    reading = encoding, sheet, header_line, quoting
    is_log, columns, notes = is_folder(data), listed(text) or ["text"], Notes()
    if not 1 <= n <= MAX_PICKS:
        raise SettingsError(f"The number of rows to pick is {n:,}, and should be from 1 to {MAX_PICKS:,}.")
    if random_share is not None and not 0 < random_share <= 1:
        raise SettingsError(f"{argument('random_share')} should be above 0, and at most 1.")
    if is_log and (ids or random_share is not None):
        raise SettingsError(f"{argument('ids')} and {argument('random_share')} are for a table, and not a log.")
    if not is_log and (tenant or states is not None):
        raise SettingsError(f"{argument('tenant')} and {argument('states')} are for a decision log's folder.")
    if taken := {"guess", "label"}.intersection(map(fold, [*columns, *listed(ids)])):
        raise SettingsError(f"The picked table has its own column {taken.pop()!r}. Rename yours.")
    questions = {} if question is None else cells.named_or_written(question)
    if len(questions) > 1:
        raise SettingsError(f"Rows are picked for one question, and there are {len(questions)}. Give one of them.")
    source = states if is_log else data
    if not is_path(source) and set(reading) != {None}:
        raise SettingsError("An encoding, a sheet, a header's line and quoting are for a file of rows.")
    table = None if is_log and source is None else open_table(source, reading)
    if is_log or not table:
        wanted = next((each.saved or each for each in parse_questions(questions)), None) if questions else None
        found = pool.Audit(Path(data), tenant, wanted, notes).candidates(seed, table, columns)
    else:
        found = pool.sample(pool.of_table(table, columns, listed(ids), notes.rows_left_out), seed)
    skipped = dict(_skipped(skip, columns))
    if not (candidates := [each for each in found if each.key not in skipped]):
        why = [f"All are among those to {argument('skip')}."] if found else notes.lines()
        raise DataError(" ".join([f"{data if is_path(data) else 'The frame'} has no rows to pick from.", *why]))
    if skipped and len(candidates) == len(found):
        notes.warnings.append(f"None of the rows to {argument('skip')} is among these.")
    if len(candidates) < n:
        notes.warnings.append(f"There are only {len(candidates):,} distinct states to pick from.")
    chosen: dict[picked.Reason, list[Candidate]] = {"acted": candidates[:n]}
    if not is_log:
        if not decider:
            raise SettingsError("Picking from a table needs a Decider or a Client.")
        notes.warnings += _lost_to_draws(found, skipped)
        pinned = PinnedDecider.of(decider() if callable(decider) else decider, concurrency, progress)
        chooser = Chooser(pinned, _worded(questions, pinned.decider), seed, notes)
        chosen = chooser.choose(candidates, n, random_share or DEFAULT_RANDOM_SHARE)
    if not (rows := _rows(chosen, columns)):
        raise DataError(" ".join(["No row could be picked.", *notes.lines()]))
    mode = (documents.PRIVATE if is_log else 0o666) & (table.mode if table else 0o666)
    return Picks(rows, notes, mode, table.frame.implementation if isinstance(table, Frame) else "pyarrow")


def _worded(questions: dict[str, Any], decider: BaseDecider) -> dict[str, Any]:
    if not questions and len(names := [each.name for each in decider.questions()]) > 1:
        known = ", ".join(map(repr, names[:20]))
        raise SettingsError(f"Name one of the model's saved questions with {argument('question')}: {known}.")
    found = worded(questions or {name: name for name in names}, decider)
    for question in parse_questions(found) if found else ():
        pool.refuse_set(question.kind)
    return found


def _rows(chosen: dict[picked.Reason, list[Candidate]], text: Sequence[str]) -> list[dict[str, Any]]:
    """Mixes the reasons evenly, so that a table that is only labelled in part has random rows too."""
    mixed = [(at / len(some), reason, each) for reason, some in chosen.items() for at, each in enumerate(some)]
    rows = []
    for _, reason, each in sorted(mixed, key=lambda found: found[0]):
        assert each.state is not None
        shown, exact = picked.written(each.state, text)
        rows.append(each.ids | shown | {"guess": each.guess, "label": None, picked.REASON: reason} | exact)
    # In a table of JSON, one row may have an id that another lacks.
    names = dict.fromkeys(name for row in (*(each.ids for _, _, each in mixed), *rows) for name in row)
    return [names | row for row in rows]


def _lost_to_draws(found: Sequence[Candidate], skipped: dict[str, bool]) -> Iterator[str]:
    """Earlier rounds take only random rows from the reserved states. Labels from elsewhere may take the hard ones."""
    reserved = list(filter(is_reserved, found))
    if (lost := sum(skipped.get(each.key) is False for each in reserved)) > _MUCH_SKIPPED * len(reserved):
        yield (
            f"{lost:,} of the {len(reserved):,} states that random rows come from are skipped, and were not drawn at "
            "random. If they are the hard ones, such as referred cases, a threshold will promise too much. "
            "In that case, pick from newer rows."
        )


def _skipped(skip: Any, text: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yields each state's key, and whether it is known to be a random one."""
    for given in skip if isinstance(skip, list | tuple) else [] if skip is None else [skip]:
        if isinstance(given, Suite) or is_folder(given):
            yield from ((pool.key_of(case.request["state"]), case.part == "test") for case in as_suite(given).cases())
        else:
            table = open_table(given.to_frame() if isinstance(given, Picks) else given)
            yield from ((each.key, each.was_drawn) for each in pool.of_table(table, text, (), Counter()))
