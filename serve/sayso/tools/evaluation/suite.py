"""A suite: a frozen sample of a user's rows, each a System One request with its label, and a manifest."""

import hashlib
import heapq
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from sayso.api.dialects.systemone import SystemOneRequest
from sayso.core import documents
from sayso.core.decision import Question
from sayso.core.misspelling import STORED
from sayso.core.questions import Query, validate
from sayso.errors import DataError, InvalidRequestError
from sayso.tools.evaluation import cells
from sayso.tools.evaluation.tables import Row, Table, Wanted

MANIFEST = "manifest.json"
ROWS = "suite.jsonl"
Part = Literal["fit", "test"]
# What else a logged request may hold that changes its answer.
_IMAGE_FIELDS = ("assets", "images")
_QUESTION_FIELDS = ("type", "instructions", "criteria")
_IGNORED_SHOWN = 12


class Source(documents.Record):
    name: str
    sha256: str
    rows: int = Field(ge=1)


class Manifest(documents.Document):
    FORMAT = "sayso-suite"

    algorithm: Literal["ascending-sha256(seed:index)"] = "ascending-sha256(seed:index)"
    seed: int
    source: Source
    fit_rows: int = Field(ge=0)
    test_rows: int = Field(ge=0)
    suite_sha256: str


class Case(documents.Record):
    """One line of a suite."""

    # This is the row's position in the source, from 0. Titles, the header and empty rows do not count.
    index: int
    part: Part
    request: dict[str, Any]
    labels: dict[str, str]

    def questions(self) -> tuple[Question, ...]:
        return validate(Query, self.request, context=STORED).to_request().questions


@dataclass(frozen=True, slots=True)
class Suite:
    folder: Path
    manifest: Manifest

    @property
    def size(self) -> int:
        return self.manifest.fit_rows + self.manifest.test_rows

    def cases(self) -> Iterator[Case]:
        path = self.folder / ROWS
        with documents.named(path), path.open("rb") as file:
            for number, text in enumerate(file, 1):
                where = f"{path}, line {number}"
                yield Case.of(documents.parse(text, where, number), where)


@dataclass(frozen=True, slots=True)
class Labelled:
    """How a table's rows become cases."""

    questions: dict[str, Any]
    text: Sequence[str]
    label: str


def rank(seed: int, index: int) -> bytes:
    return hashlib.sha256(f"{seed}:{index}".encode()).digest()


def build(
    table: Table, labelled: Labelled | None, folder: Path, seed: int, most: int | None, fit_share: float
) -> tuple[Suite, list[str]]:
    """Writes a suite, and returns it with the first few keys of logged requests that were ignored.

    Without `labelled`, the table holds logged requests. Every row is checked, chosen or not.
    """
    total = 0
    ignored: dict[str, None] = {}

    def ranked() -> Iterator[tuple[bytes, int, bytes]]:
        nonlocal total
        for index, fields in enumerate(_read(table, labelled, ignored)):
            total += 1
            yield rank(seed, index), index, fields

    # With no name, SQLite makes a temporary file, and sorts there what memory could not hold.
    with closing(sqlite3.connect("")) as database:
        try:
            database.execute("CREATE TABLE chosen (rank, place, fields)")
            chosen = heapq.nsmallest(most, ranked()) if most else ranked()
            size = database.executemany("INSERT INTO chosen VALUES (?, ?, ?)", chosen).rowcount
            if not total:
                raise table.refuse("it has no rows")
            database.execute("CREATE INDEX by_rank ON chosen (rank)")
            source = Source(name=table.path.name, sha256=table.digest(), rows=total)
            return _write(database, folder, seed, source, size, round(size * fit_share)), list(ignored)
        except sqlite3.OperationalError as error:
            raise DataError(
                f"The rows cannot be sorted in a temporary file: {error}. TMPDIR names its folder."
            ) from None


def _write(database: sqlite3.Connection, folder: Path, seed: int, source: Source, size: int, fit_rows: int) -> Suite:
    def lines() -> Iterator[bytes]:
        for position, (index, fields) in enumerate(database.execute("SELECT place, fields FROM chosen ORDER BY rank")):
            yield documents.line({"index": index, "part": _part(position, fit_rows), **json.loads(fields)})

    digest = hashlib.sha256()
    for text in lines():
        digest.update(text)
    manifest = Manifest(
        seed=seed, source=source, fit_rows=fit_rows, test_rows=size - fit_rows, suite_sha256=digest.hexdigest()
    )
    for name, expected in ((ROWS, manifest.suite_sha256), (MANIFEST, hashlib.sha256(manifest.text()).hexdigest())):
        if (folder / name).exists() and documents.file_digest(folder / name) != expected:
            raise DataError(f"{folder} holds another {name}, and a suite is frozen. Delete it, or name another folder.")
    # The manifest comes last: without it, there is no suite.
    documents.write(folder / ROWS, lines())
    documents.write(folder / MANIFEST, [manifest.text()])
    return Suite(folder, manifest)


def _part(position: int, fit_rows: int) -> Part:
    return "fit" if position < fit_rows else "test"


def _read(table: Table, labelled: Labelled | None, ignored: dict[str, None]) -> Iterator[bytes]:
    """Yields each row's request and labels, as JSON."""
    if labelled:
        [question] = cells.typed(labelled.questions)
        read_label = cells.label_reader(question)
    has_labels = None
    case: dict[str, Any]
    for row in table.rows(Wanted([*labelled.text, labelled.label]) if labelled else Wanted(whole=True)):
        try:
            if labelled:
                request = {"state": cells.state(row, labelled.text), "questions": labelled.questions}
                case = {"request": request, "labels": {question.name: read_label(row.cells[labelled.label])}}
                validate(Query, request)
            else:
                case = _logged(row, ignored)
            text = documents.line(case)
            has_labels = bool(case["labels"]) if has_labels is None else has_labels
            if len(case["labels"]) != (len(case["request"]["questions"]) if has_labels else 0):
                raise ValueError("some questions have a label and some have none. Give one to all or to none")
        except (ValueError, InvalidRequestError) as error:
            raise table.refuse(str(error), row.place) from None
        yield text


def _logged(row: Row, ignored: dict[str, None]) -> dict[str, Any]:
    """Returns a logged request, and apart from it the `label` of each question."""
    if row.problem or "questions" not in row.whole:
        raise ValueError(row.problem or "this is no System One request. For rows with labels, give --question")
    request = {name: row.whole[name] for name in ("state", "questions", *_IMAGE_FIELDS) if name in row.whole}
    unknown = {key: value for key, value in row.whole.items() if key not in SystemOneRequest.model_fields}
    labels, keys = {}, list(unknown)
    for question in validate(SystemOneRequest, unknown | request).to_request().questions:
        written = request["questions"][question.name]
        if (label := written.pop("label", None)) is not None:
            labels[question.name] = cells.label_reader(question)(label)
        keys += [key for key in written if key not in _QUESTION_FIELDS]
    for key in keys:
        if len(ignored) < _IGNORED_SHOWN:
            ignored[key[:30]] = None
    return {"request": request, "labels": labels}


def open_suite(folder: Path) -> Suite:
    """Opens a suite and verifies its rows and manifest. `verify_source` checks its source."""
    if not (folder / MANIFEST).exists():
        raise DataError(f"{folder} is not a suite's folder: it has no {MANIFEST}. Make one with sayso suite build.")
    suite = Suite(folder, manifest := Manifest.read(folder / MANIFEST))
    places = []
    for number, case in enumerate(suite.cases(), 1):
        places.append((case.index, case.part))
        try:
            options = {question.name: question.options for question in case.questions()}
        except InvalidRequestError as error:
            raise DataError(f"{folder / ROWS}, line {number}: {error}.") from None
        if any(label not in options.get(name, ()) for name, label in case.labels.items()):
            raise DataError(f"{folder / ROWS}, line {number}: the label is not among its question's options.")
    if documents.file_digest(folder / ROWS) != manifest.suite_sha256:
        raise DataError(f"{folder / ROWS} has changed: its SHA-256 is not the one in {MANIFEST}.")
    chosen = heapq.nsmallest(suite.size, range(manifest.source.rows), key=lambda index: rank(manifest.seed, index))
    if len(places) != suite.size or places != [(i, _part(at, manifest.fit_rows)) for at, i in enumerate(chosen)]:
        raise DataError(f"{folder / MANIFEST} has changed: its seed and counts do not choose the rows of {ROWS}.")
    return suite


def verify_source(suite: Suite, given: Path | None) -> Path | None:
    """Checks that the source is unchanged, and returns its path. Returns None if it is neither given nor nearby."""
    source = suite.manifest.source
    nearby = (place / Path(source.name).name for place in (suite.folder, suite.folder.resolve().parent, Path()))
    path = given or next((path for path in nearby if path.is_file()), None)
    if path and documents.file_digest(path) != source.sha256:
        raise DataError(f"The source has changed: the SHA-256 of {path} is not the one in {suite.folder / MANIFEST}.")
    return path
