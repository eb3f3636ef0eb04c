"""`pick`, and the table that it returns."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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
from sayso.data.picking.choosing import Chooser
from sayso.data.picking.pool import Candidate
from sayso.data.suites.suite import Notes, Suite, as_suite
from sayso.data.tables import cells, picked, writers
from sayso.data.tables.header import fold
from sayso.data.tables.table import BaseTable, Frame, is_folder, is_path, listed, open_table
from sayso.errors import DataError, SettingsError

DEFAULT_RANDOM_SHARE = 0.15
MAX_PICKS = 5000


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
    decider: BaseDecider | None = None,
    *,
    n: int = 100,
    question: str | os.PathLike[str] | Mapping[str, Any] | None = None,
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
        decider: A `Decider` or a `Client`. With a fit for the question it gives the least certain rows, and otherwise
            a spread. A log needs none, and gives a random sample of the answers that were acted on.
        question: One question by its name, a question file, or a saved question's name. The default is the only saved
            question, if there is one.
        skip: Rows that are not picked again: earlier `Picks`, a table, a suite, or a list of these.
        random_share: The share of the rows that are drawn at random, for a threshold. The default is 0.15.
        seed: It decides the random draws.
        text, ids, concurrency, progress: As in `decide_table`.
        encoding, sheet, header_line, quoting, tenant, states: As in `build_suite`.
    """
    reading = encoding, sheet, header_line, quoting
    found = Round.of(data, n, question, skip, random_share, seed, text, ids, reading, tenant, states)
    return found.picks(PinnedDecider.of(decider, concurrency, progress) if decider else None)


@dataclass(frozen=True, slots=True)
class Round:
    """The rows to pick from. Reading them needs no model, so a mistake in them is reported before one is loaded."""

    candidates: list[Candidate]
    # It is None for a log.
    table: BaseTable | None
    text: list[str]
    questions: dict[str, Any]
    count: int
    random_share: float
    seed: int
    notes: Notes
    mode: int

    @classmethod
    def of(
        cls,
        data: Any,
        n: int,
        question: str | os.PathLike[str] | Mapping[str, Any] | None,
        skip: Any,
        random_share: float | None,
        seed: int,
        text: str | Sequence[str] | None,
        ids: str | Sequence[str] | None,
        reading: tuple[str | None, str | None, int | None, bool | None],
        tenant: str | None,
        states: Any,
    ) -> "Round":
        """It takes the arguments of `pick`, and `reading` is those of a `Table`."""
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
        skipped = {each.key for given in _as_list(skip) for each in _skipped(given, columns)}
        if not (candidates := [each for each in found if each.key not in skipped]):
            why = [f"All are among those to {argument('skip')}."] if found else notes.lines()
            raise DataError(" ".join([f"{data if is_path(data) else 'The frame'} has no rows to pick from.", *why]))
        if skipped and len(candidates) == len(found):
            notes.warnings.append(f"None of the rows to {argument('skip')} is among these.")
        mode = (documents.PRIVATE if is_log else 0o666) & (table.mode if table else 0o666)
        share = random_share or DEFAULT_RANDOM_SHARE
        return cls(candidates, None if is_log else table, columns, questions, n, share, seed, notes, mode)

    def picks(self, pinned: PinnedDecider | None) -> Picks:
        chosen: dict[picked.Reason, list[Candidate]] = {"acted": self.candidates[: self.count]}
        if self.table:
            if not pinned:
                raise SettingsError("Picking from a table needs a Decider or a Client.")
            chooser = Chooser(pinned, self._worded(pinned.decider), self.seed, self.notes)
            chosen = chooser.choose(self.candidates, self.count, self.random_share)
        # The kinds are mixed evenly, so that a table that is only labelled in part has random rows too.
        mixed = sorted(
            ((at / len(rows), reason, each) for reason, rows in chosen.items() for at, each in enumerate(rows)),
            key=lambda found: found[0],
        )
        if not mixed:
            raise DataError(" ".join(["No row could be picked.", *self.notes.lines()]))
        if len(self.candidates) < self.count:
            self.notes.warnings.append(f"There are only {len(self.candidates):,} distinct states to pick from.")
        rows = [self._row(each, reason) for _, reason, each in mixed]
        # In a table of JSON, one row may have an id that another lacks.
        ids = dict.fromkeys(name for _, _, each in mixed for name in each.ids)
        names = ids | dict.fromkeys(name for row in rows for name in row)
        backend = self.table.frame.implementation if isinstance(self.table, Frame) else "pyarrow"
        return Picks([names | row for row in rows], self.notes, self.mode, backend)

    def _worded(self, decider: BaseDecider) -> dict[str, Any]:
        if not self.questions and len(names := [each.name for each in decider.questions()]) > 1:
            known = ", ".join(map(repr, names[:20]))
            raise SettingsError(f"Name one of the model's saved questions with {argument('question')}: {known}.")
        return worded(self.questions or {name: name for name in names}, decider)

    def _row(self, each: Candidate, reason: str) -> dict[str, Any]:
        assert each.state is not None
        shown = picked.written(each.state, self.text)
        exact = {picked.EXACT: found} if (found := shown.pop(picked.EXACT)) else {}
        return each.ids | shown | {"guess": each.guess, "label": None, picked.REASON: reason} | exact


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _skipped(given: Any, text: Sequence[str]) -> Iterator[Candidate]:
    if isinstance(given, Suite) or is_folder(given):
        return pool.of_suite(as_suite(given))
    source = given.to_frame() if isinstance(given, Picks) else given
    return pool.of_table(open_table(source), text, (), Counter())
