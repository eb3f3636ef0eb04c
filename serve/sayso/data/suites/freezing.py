"""Chooses a suite's rows and writes them in their order, in bounded memory."""

import functools
import heapq
import json
import operator
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from sayso.core import documents
from sayso.data.suites import reading, splitting
from sayso.data.suites.reading import Labelled
from sayso.data.suites.suite import MANIFEST, ROWS, Manifest, Notes, Source, Suite, rank, without_questions
from sayso.data.tables import cells, picked
from sayso.data.tables.table import BaseTable, Table
from sayso.errors import DataError

_DISAGREEMENTS_SHOWN = 5


def freeze(
    tables: Mapping[BaseTable, Labelled | None],
    folder: Path,
    seed: int,
    most: int | None,
    share: float | None,
    notes: Notes,
) -> Suite:
    """Writes a suite into an empty folder. Every row is checked, chosen or not.

    A table without a `Labelled` holds logged requests. The others all have the same one, and come first.
    """
    (first, labelled), last = next(iter(tables.items())), list(tables)[-1]
    split = labelled.split if labelled else None
    mode = functools.reduce(operator.and_, (table.mode for table in tables))
    sources: list[Source] = []

    def ranked() -> Iterator[tuple[bytes, int, str | None, bytes, str, bytes, str, str]]:
        index, has_labels = 0, None
        for table, how in tables.items():
            start, left_out = index, notes.rows_left_out.total()
            for row in reading.labelled_rows(table, how, notes) if how else reading.logged_rows(table, notes):
                has_labels = bool(row.labels) if has_labels is None else has_labels
                if not how and len(row.labels) != (len(row.request["questions"]) if has_labels else 0):
                    reason = "some questions have a label and some have none. Give one to all or to none"
                    raise table.refuse(reason, row.place)
                try:
                    fields = documents.line({"request": row.request, "labels": row.labels})
                except ValueError as error:
                    raise table.refuse(str(error), row.place) from None
                place = f"{table.name}, {row.place}" if len(tables) > 1 else row.place
                state = rank(seed, documents.digest(without_questions(row.request)))
                given = json.dumps({f"{q} {row.wordings[q]}": cells.shown(label) for q, label in row.labels.items()})
                labels = json.dumps(row.labels, sort_keys=True)
                yield rank(seed, index), index, row.part, state, labels, fields, given, place
                index += 1
            if index == start:
                # One round's table may have no labels yet, while others have.
                if notes.rows_left_out.total() > left_out and (sources or table is not last):
                    continue
                raise table.refuse(" ".join(["it has no rows.", *notes.lines()]))
            name, digest = (table.path.name, table.digest()) if isinstance(table, Table) else (table.name, None)
            if digest and digest in (source.sha256 for source in sources):
                raise table.refuse("an earlier file is the same, so each row would count twice. Give it once")
            sources.append(Source(name=name, sha256=digest, rows=index - start))

    # With no name, SQLite makes a temporary file, and sorts there what memory could not hold.
    with closing(sqlite3.connect("")) as database:
        try:
            database.execute("CREATE TABLE chosen (rank, place, part, state, labels, fields, given, line)")
            chosen = heapq.nsmallest(most, ranked()) if most else ranked()
            size = database.executemany("INSERT INTO chosen VALUES (?, ?, ?, ?, ?, ?, ?, ?)", chosen).rowcount
            notes.warnings += _disagreements(database)
            database.execute("CREATE INDEX by_rank ON chosen (rank)")
            is_picked = splitting.split(database, share, notes)
            [[fit_rows]] = database.execute("SELECT count(*) FROM chosen WHERE state NOT IN tested")
            if split and fit_rows == size:
                raise first.refuse(
                    f"no chosen row has test in {split!r}, and a state that no fit row has. "
                    "Validation rows are fitted on"
                )
            if is_picked and fit_rows == size:
                advice = f"Label some whose {picked.REASON!r} is 'random', because only those can test a fit"
                raise first.refuse(f"no row that was drawn at random has a label. {advice}")
            documents.write(folder / ROWS, _lines(database, labelled.questions if labelled else None), mode)
        except sqlite3.OperationalError as error:
            raise DataError(
                f"The rows cannot be sorted in a temporary file: {error}. TMPDIR names its folder."
            ) from None
    manifest = Manifest(
        format_version=Manifest.LATEST_VERSION,
        seed=seed,
        source=sources[0],
        more_sources=tuple(sources[1:]) or None,
        split_column=split or (picked.REASON if is_picked else None),
        fit_rows=fit_rows,
        test_rows=size - fit_rows,
        suite_sha256=documents.file_digest(folder / ROWS),
    )
    documents.write(folder / MANIFEST, [manifest.text()], mode)
    return Suite(folder, manifest, notes)


def _lines(database: sqlite3.Connection, questions: dict[str, Any] | None) -> Iterator[bytes]:
    """`questions` are those of the labelled rows. A line leaves them out if the line before it has them too."""
    follows_labelled = False
    for index, is_tested, fields in database.execute("SELECT place, state IN tested, fields FROM chosen ORDER BY rank"):
        line = {"index": index, "part": "test" if is_tested else "fit", **json.loads(fields)}
        is_labelled = "questions" not in line["request"]
        if is_labelled and not follows_labelled:
            line["request"]["questions"] = questions
        follows_labelled = is_labelled
        yield documents.line(line)


def _disagreements(database: sqlite3.Connection) -> list[str]:
    """People do disagree, and a fit should know how often. So such rows are named, and stay in the suite."""
    found = database.execute(
        "SELECT count(*) OVER (), json_group_array(json_array(first, value, line)) FROM ("
        "SELECT state, key, value, line, min(place) AS first FROM chosen, json_each(given) GROUP BY state, key, value"
        ") GROUP BY state, key HAVING count(*) > 1 ORDER BY min(first) LIMIT ?",
        [_DISAGREEMENTS_SHOWN],
    ).fetchall()
    notes = [f"Texts that have different labels in different rows: {found[0][0]:,}. All are kept."] if found else []
    for _, rows in found:
        first, second, *_ = (f"{label[:80]!r} in {line}" for _, label, line in sorted(json.loads(rows)))
        notes.append(f"One text is {first} and {second}.")
    return notes
