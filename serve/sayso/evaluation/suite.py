"""A suite: a frozen sample of a user's rows, each a System One request with its label, and a manifest."""

import hashlib
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from sayso import documents
from sayso.decision import Question
from sayso.errors import DataError, InvalidRequestError
from sayso.evaluation import cells
from sayso.evaluation.tables import Row, Table
from sayso.questions import Query, validate

MANIFEST = "manifest.json"
ROWS = "suite.jsonl"
Part = Literal["fit", "test"]
# What else a logged request may hold that changes its answer.
_IMAGE_FIELDS = ("assets", "images")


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

    # Among the source's rows, from 0. Titles, the header and empty rows do not count.
    index: int
    part: Part
    request: dict[str, Any]
    labels: dict[str, str]

    def questions(self) -> tuple[Question, ...]:
        return validate(Query, self.request).to_request().questions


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
) -> Suite:
    """Without `labelled`, the table holds logged requests. Every row is checked, chosen or not."""
    total = 0

    def ranked() -> Iterator[tuple[bytes, int, dict[str, Any]]]:
        nonlocal total
        for index, fields in enumerate(_read(table, labelled)):
            total += 1
            yield rank(seed, index), index, fields

    chosen = heapq.nsmallest(most, ranked()) if most else sorted(ranked())
    if not chosen:
        raise table.refuse("it has no rows")
    fit_rows = round(len(chosen) * fit_share)

    def lines() -> Iterator[bytes]:
        for position, (_, index, fields) in enumerate(chosen):
            yield documents.line({"index": index, "part": _part(position, fit_rows), **fields})

    digest = hashlib.sha256()
    for text in lines():
        digest.update(text)
    manifest = Manifest(
        seed=seed,
        source=Source(name=table.path.name, sha256=documents.file_digest(table.path), rows=total),
        fit_rows=fit_rows,
        test_rows=len(chosen) - fit_rows,
        suite_sha256=digest.hexdigest(),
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


def _read(table: Table, labelled: Labelled | None) -> Iterator[dict[str, Any]]:
    if labelled:
        [question] = cells.typed(labelled.questions)
        read_label = cells.label_reader(question)

    def fields(row: Row) -> dict[str, Any]:
        if labelled:
            request = {"state": cells.state(row, labelled.text), "questions": labelled.questions}
            return {"request": request, "labels": {question.name: read_label(row.cells[labelled.label])}}
        if row.problem or "questions" not in row.cells:
            raise ValueError(row.problem or "this is no System One request. For rows with labels, give --question")
        kept = [name for name in ("state", "questions", *_IMAGE_FIELDS) if name in row.cells]
        return {"request": {name: row.cells[name] for name in kept}, "labels": {}}

    for row in table.rows([*labelled.text, labelled.label] if labelled else []):
        try:
            case = fields(row)
            validate(Query, case["request"])
            documents.line(case)
        except (ValueError, InvalidRequestError) as error:
            raise table.refuse(str(error), row.place) from None
        yield case


def open_suite(folder: Path) -> Suite:
    """Verifies all but the source."""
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
    """The source, once it is seen to be unchanged; None if it was not given and is not nearby."""
    source = suite.manifest.source
    nearby = (place / Path(source.name).name for place in (suite.folder, suite.folder.resolve().parent, Path()))
    path = given or next((path for path in nearby if path.is_file()), None)
    if path and documents.file_digest(path) != source.sha256:
        raise DataError(f"The source has changed: the SHA-256 of {path} is not the one in {suite.folder / MANIFEST}.")
    return path
