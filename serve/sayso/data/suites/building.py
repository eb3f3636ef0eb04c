"""Builds a suite from a table of labelled rows, or from logged requests."""

import hashlib
import heapq
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sayso.core import documents
from sayso.core.decision import MAX_OPTIONS
from sayso.core.questions import StateOnly, validate
from sayso.data.suites import labels
from sayso.data.suites.suite import MANIFEST, ROWS, Manifest, Part, Source, Suite, part_at, rank
from sayso.data.tables import cells
from sayso.data.tables.header import fold
from sayso.data.tables.table import Row, Table, Wanted
from sayso.errors import DataError, InvalidRequestError
from sayso.server.dialects.systemone import SystemOneRequest

# What else a logged request may hold that changes its answer.
_IMAGE_FIELDS = ("assets", "images")
_QUESTION_FIELDS = ("type", "instructions", "criteria")
_IGNORED_SHOWN = 12
_DISAGREEMENTS_SHOWN = 5
# A fit is validated on its own rows, so validation rows are fitted on too.
_PARTS: dict[str, Part] = {
    **dict.fromkeys(("fit", "train", "training", "val", "valid", "validation", "dev"), "fit"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class Labelled:
    """How a table's rows become cases."""

    questions: dict[str, Any]
    text: Sequence[str]
    # Each question's column of labels.
    labels: dict[str, str]
    # The column that gives each row's part.
    split: str | None = None

    @property
    def format_version(self) -> int:
        """What version 1 could hold is still written in it, so that the same input gives the same bytes."""
        first, *others = cells.typed(self.questions)
        return 2 if others or self.split or len(first.options) > MAX_OPTIONS else 1


class _Read(NamedTuple):
    """A row that has been checked."""

    place: str
    # None unless a column gives it.
    part: Part | None
    # Its request and its labels.
    case: dict[str, Any]


def build(
    table: Table,
    labelled: Labelled | None,
    folder: Path,
    seed: int,
    most: int | None,
    fit_share: float,
    notes: labels.Notes,
) -> Suite:
    """Writes a suite, and adds to `notes` what the user should know about its rows.

    Without `labelled`, the table holds logged requests. Every row is checked, chosen or not.
    """
    total = 0

    def ranked() -> Iterator[tuple[bytes, int, Part | None, bytes]]:
        nonlocal total
        for index, row in enumerate(_labelled(table, labelled, notes) if labelled else _logged(table, notes)):
            total += 1
            try:
                fields = documents.line(row.case)
            except ValueError as error:
                raise table.refuse(str(error), row.place) from None
            database.executemany("INSERT INTO given VALUES (?, ?, ?)", _given(row))
            yield rank(seed, index), index, row.part, fields

    # With no name, SQLite makes a temporary file, and sorts there what memory could not hold.
    with closing(sqlite3.connect("")) as database:
        try:
            database.execute("CREATE TABLE chosen (rank, place, part, fields)")
            database.execute("CREATE TABLE given (asked, label, place)")
            chosen = heapq.nsmallest(most, ranked()) if most else ranked()
            size = database.executemany("INSERT INTO chosen VALUES (?, ?, ?, ?)", chosen).rowcount
            if not total:
                raise table.refuse(" ".join(["it has no rows.", *notes.lines()]))
            notes.others += _disagreements(database)
            database.execute("CREATE INDEX by_rank ON chosen (rank)")
            fit_rows = round(size * fit_share)
            if labelled and labelled.split:
                [[fit_rows]] = database.execute("SELECT count(*) FROM chosen WHERE part = 'fit'")
                if fit_rows == size:
                    raise table.refuse(f"no chosen row has test in {labelled.split!r}. Validation rows are fitted on")
            manifest = Manifest(
                format_version=labelled.format_version if labelled else 1,
                seed=seed,
                source=Source(name=table.path.name, sha256=table.digest(), rows=total),
                split_column=labelled.split if labelled else None,
                fit_rows=fit_rows,
                test_rows=size - fit_rows,
                suite_sha256="",
            )
            return _write(database, folder, manifest, labelled, documents.mode_from(table.path))
        except sqlite3.OperationalError as error:
            raise DataError(
                f"The rows cannot be sorted in a temporary file: {error}. TMPDIR names its folder."
            ) from None


def _given(row: _Read) -> Iterator[tuple[bytes, str, str]]:
    """Yields each of a row's labels, after a hash of its state and question."""
    request = row.case["request"]
    for name, label in row.case["labels"].items():
        asked = repr(request | {"questions": (name, request.get("questions", {}).get(name))})
        yield hashlib.blake2b(asked.encode(), digest_size=16).digest(), label, row.place


def _disagreements(database: sqlite3.Connection) -> list[str]:
    """People do disagree, and a fit should know how often. So such rows are named, and stay in the suite."""
    found = database.execute(
        "SELECT asked, count(*) OVER () FROM given GROUP BY asked HAVING min(label) < max(label) "
        "ORDER BY min(rowid) LIMIT ?",
        [_DISAGREEMENTS_SHOWN],
    ).fetchall()
    notes = [f"Texts that have different labels in different rows: {found[0][1]:,}. All are kept."] if found else []
    for asked, _ in found:
        rows = database.execute(
            "SELECT place, label, min(rowid) AS first FROM given WHERE asked = ? GROUP BY label ORDER BY first LIMIT 2",
            [asked],
        )
        notes.append(f"One text is {' and '.join(f'{label[:80]!r} in {place}' for place, label, _ in rows)}.")
    return notes


def _write(
    database: sqlite3.Connection, folder: Path, manifest: Manifest, labelled: Labelled | None, mode: int
) -> Suite:
    def lines() -> Iterator[bytes]:
        rows = database.execute("SELECT place, part, fields FROM chosen ORDER BY rank")
        for position, (index, part, fields) in enumerate(rows):
            line = {"index": index, "part": part or part_at(position, manifest.fit_rows), **json.loads(fields)}
            if labelled and (manifest.format_version == 1 or not position):
                line["request"]["questions"] = labelled.questions
            yield documents.line(line)

    digest = hashlib.sha256()
    for text in lines():
        digest.update(text)
    manifest = manifest.model_copy(update={"suite_sha256": digest.hexdigest()})
    for name, expected in ((ROWS, manifest.suite_sha256), (MANIFEST, hashlib.sha256(manifest.text()).hexdigest())):
        if (folder / name).exists() and documents.file_digest(folder / name) != expected:
            raise DataError(f"{folder} holds another {name}, and a suite is frozen. Delete it, or name another folder.")
    # The manifest comes last: without it, there is no suite.
    documents.write(folder / ROWS, lines(), mode)
    documents.write(folder / MANIFEST, [manifest.text()], mode)
    return Suite(folder, manifest)


def _labelled(table: Table, labelled: Labelled, notes: labels.Notes) -> Iterator[_Read]:
    readers = {question.name: labels.reader(question, notes) for question in cells.typed(labelled.questions)}
    for row in labels.rows(
        table, list(labelled.labels.values()), [*labelled.text, *filter(None, [labelled.split])], notes
    ):
        column = None
        try:
            validate(StateOnly, request := {"state": cells.state(row, labelled.text)})
            part, found = _part(row.cells[labelled.split]) if labelled.split else None, {}
            for name, read in readers.items():
                # Of several questions, a row may leave some unlabelled.
                if not labels.is_empty(cell := row.cells[column := labelled.labels[name]]) or len(readers) == 1:
                    found[name] = read(cell)
            if not found:
                raise table.refuse("every label is empty", row.place)
        except (ValueError, InvalidRequestError) as error:
            place = f"{row.place}, column {column!r}" if column and len(readers) > 1 else row.place
            raise table.refuse(str(error), place) from None
        yield _Read(row.place, part, {"request": request, "labels": found})


def _part(cell: Any) -> Part:
    if (name := fold(cells.cell_text(cell))) not in _PARTS:
        raise ValueError(f"the part {name[:80]!r} is none of {', '.join(_PARTS)}")
    return _PARTS[name]


def _logged(table: Table, notes: labels.Notes) -> Iterator[_Read]:
    has_labels = None
    ignored: dict[str, None] = {}
    for row in table.rows(Wanted(whole=True)):
        try:
            case = _logged_case(row, ignored)
            has_labels = bool(case["labels"]) if has_labels is None else has_labels
            if len(case["labels"]) != (len(case["request"]["questions"]) if has_labels else 0):
                raise ValueError("some questions have a label and some have none. Give one to all or to none")
        except (ValueError, InvalidRequestError) as error:
            raise table.refuse(str(error), row.place) from None
        yield _Read(row.place, None, case)
    if ignored:
        keys = ", ".join(map(repr, ignored))
        notes.others.append(f"These keys have no effect: {keys}. A right answer goes in its question, as label.")


def _logged_case(row: Row, ignored: dict[str, None]) -> dict[str, Any]:
    """Returns a logged request, and apart from it the `label` of each question."""
    if row.problem or "questions" not in row.whole:
        raise ValueError(
            row.problem or "this is no System One request. For rows with labels, give --question or --label"
        )
    request = {name: row.whole[name] for name in ("state", "questions", *_IMAGE_FIELDS) if name in row.whole}
    unknown = {key: value for key, value in row.whole.items() if key not in SystemOneRequest.model_fields}
    found, keys = {}, list(unknown)
    for question in validate(SystemOneRequest, unknown | request).to_request().questions:
        written = request["questions"][question.name]
        if (label := written.pop("label", None)) is not None:
            found[question.name] = cells.label_reader(question)(label)
        keys += [key for key in written if key not in _QUESTION_FIELDS]
    for key in keys:
        if len(ignored) < _IGNORED_SHOWN:
            ignored[key[:30]] = None
    return {"request": request, "labels": found}
