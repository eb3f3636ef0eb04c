"""A suite: a frozen sample of a user's rows, each a System One request with its label, and a manifest."""

import dataclasses
import hashlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from sayso.core import documents
from sayso.core.decision import Question
from sayso.core.misspelling import STORED
from sayso.core.questions import Query, StateOnly, validate
from sayso.errors import DataError, InvalidRequestError
from sayso.runtime.calibration.file import question_hash

MANIFEST = "manifest.json"
ROWS = "suite.jsonl"
Part = Literal["fit", "test"]


class Source(documents.Record):
    name: str
    sha256: str
    rows: int = Field(ge=1)


class Manifest(documents.Document):
    FORMAT = "sayso-suite"
    LATEST_VERSION = 2

    algorithm: Literal["ascending-sha256(seed:index)"] = "ascending-sha256(seed:index)"
    seed: int
    source: Source
    # Without it, the first `fit_rows` lines are the fit part.
    split_column: str | None = documents.optional()
    fit_rows: int = Field(ge=0)
    test_rows: int = Field(ge=0)
    suite_sha256: str


class _Line(documents.Record):
    """In version 2, a request without questions has those of the line before it."""

    # This is the row's position in the source, from 0. Titles, the header and empty rows do not count.
    index: int
    part: Part
    request: dict[str, Any]
    labels: dict[str, str]


@dataclass(frozen=True, slots=True)
class Case:
    """One line of a suite, with its questions."""

    index: int
    part: Part
    request: dict[str, Any]
    labels: dict[str, str]
    questions: tuple[Question, ...]
    # The hash of each question.
    wordings: tuple[str, ...]

    def without_questions(self) -> dict[str, Any]:
        """Returns the request's state and images."""
        return {name: value for name, value in self.request.items() if name != "questions"}

    def with_one_question(self, at: int) -> "Case":
        name = self.questions[at].name
        request = self.request | {"questions": {name: self.request["questions"][name]}}
        return dataclasses.replace(
            self, request=request, questions=(self.questions[at],), wordings=(self.wordings[at],)
        )


@dataclass(frozen=True, slots=True)
class Suite:
    folder: Path
    manifest: Manifest

    @property
    def size(self) -> int:
        return self.manifest.fit_rows + self.manifest.test_rows

    @property
    def mode(self) -> int:
        """The permissions of a file that is made from this suite."""
        return documents.mode_from(self.folder / ROWS)

    def cases(self) -> Iterator[Case]:
        """Questions are checked and hashed only when they differ from those of the line before."""
        path, last = self.folder / ROWS, None
        with documents.named(path), path.open("rb") as file:
            for number, text in enumerate(file, 1):
                where = f"{path}, line {number}"
                line = _Line.of(documents.parse(text, where, number), where)
                try:
                    last = self._case(line, last)
                except InvalidRequestError as error:
                    raise DataError(f"{where}: {error}.") from None
                yield last

    def _case(self, line: _Line, last: Case | None) -> Case:
        request = line.request
        if last and self.manifest.format_version > 1 and "questions" not in request:
            request = request | {"questions": last.request["questions"]}
        # Two objects are equal whatever the order of their keys, and the model sees that order.
        if last and ((new := request.get("questions")) is (old := last.request["questions"]) or repr(new) == repr(old)):
            validate(StateOnly, request)
            return Case(line.index, line.part, request, line.labels, last.questions, last.wordings)
        questions = validate(Query, request, context=STORED).to_request().questions
        return Case(line.index, line.part, request, line.labels, questions, tuple(map(question_hash, questions)))


def rank(seed: int, index: int) -> bytes:
    return hashlib.sha256(f"{seed}:{index}".encode()).digest()


def part_at(position: int, fit_rows: int) -> Part:
    return "fit" if position < fit_rows else "test"


def open_suite(folder: Path) -> Suite:
    """Opens a suite and verifies its rows and manifest. `verify_source` checks its source."""
    if not (folder / MANIFEST).exists():
        raise DataError(f"{folder} is not a suite's folder: it has no {MANIFEST}. Make one with sayso suite build.")
    suite = Suite(folder, manifest := Manifest.read(folder / MANIFEST))
    indices, parts = [], []
    for number, case in enumerate(suite.cases(), 1):
        indices.append(case.index)
        parts.append(case.part)
        options = {question.name: question.options for question in case.questions}
        if any(label not in options.get(name, ()) for name, label in case.labels.items()):
            raise DataError(f"{folder / ROWS}, line {number}: the label is not among its question's options.")
    if documents.file_digest(folder / ROWS) != manifest.suite_sha256:
        raise DataError(f"{folder / ROWS} has changed: its SHA-256 is not the one in {MANIFEST}.")
    chosen = heapq.nsmallest(suite.size, range(manifest.source.rows), key=lambda index: rank(manifest.seed, index))
    parts = sorted(parts) if manifest.split_column else parts
    if len(indices) != suite.size or (indices, parts) != (
        chosen,
        [part_at(at, manifest.fit_rows) for at in range(suite.size)],
    ):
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
