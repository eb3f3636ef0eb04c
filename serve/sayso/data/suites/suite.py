"""A suite: a frozen sample of a user's rows, each a System One request with its label, and a manifest."""

import hashlib
import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from sayso.core import documents
from sayso.core.decision import Question
from sayso.core.misspelling import STORED
from sayso.core.questions import Query, StateOnly, validate
from sayso.data.tables.cells import Label, members
from sayso.errors import DataError, InvalidRequestError

MANIFEST = "manifest.json"
# The name of a folder that goes when its suite does begins with this.
TEMPORARY = "sayso-suite-"
ROWS = "suite.jsonl"
# The labelled requests that were joined from a decision log. They are the suite's source.
JOINED = "labelled-requests.jsonl"
# The questions, if their options were taken from the labels.
QUESTIONS = "questions.json"
Part = Literal["fit", "test"]


class Source(documents.Record):
    name: str
    # A frame has no file to hash.
    sha256: str | None = documents.optional()
    rows: int = Field(ge=1)


class Manifest(documents.Document):
    FORMAT = "sayso-suite"
    LATEST_VERSION = 3

    algorithm: Literal["ascending-sha256(seed:index)"] = "ascending-sha256(seed:index)"
    seed: int
    source: Source
    more_sources: tuple[Source, ...] | None = documents.optional()
    # Without it, Sayso has split the rows.
    split_column: str | None = documents.optional()
    fit_rows: int = Field(ge=0)
    test_rows: int = Field(ge=0)
    suite_sha256: str

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.source, *(self.more_sources or ())

    @property
    def source_rows(self) -> int:
        return sum(source.rows for source in self.sources)


class _Line(documents.Record):
    """From version 2, a request without questions has those of the line before it."""

    # This is the row's position among those of all the sources, from 0. Titles, the header and empty rows do not count.
    index: int
    part: Part
    request: dict[str, Any]
    # From version 3, a set's label is a list.
    labels: dict[str, Label]


@dataclass(frozen=True, slots=True)
class Case:
    """One line of a suite, with its questions."""

    index: int
    part: Part
    request: dict[str, Any]
    labels: dict[str, Label]
    questions: tuple[Question, ...]

    @property
    def state_sha256(self) -> str:
        """Copies of a state have the same one, in any suite."""
        return documents.digest(without_questions(self.request))


@dataclass(slots=True)
class Notes:
    """What `build_suite` has to say about the rows. `lines()` gives it as `sayso suite build` prints it."""

    # By reason, how many of the tables' rows and of the logs' labels could not be used.
    rows_left_out: Counter[str] = field(default_factory=Counter)
    labels_left_out: Counter[str] = field(default_factory=Counter)
    # By question, each label that was read as an option of another name, and that option.
    merged: dict[str, dict[str, str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        counts = [
            f"{what} left out because {reason}: {count:,}."
            for what, left_out in (("Rows", self.rows_left_out), ("Labels", self.labels_left_out))
            for reason, count in left_out.most_common()
        ]
        return counts + self.warnings


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Suite:
    """Frozen rows with their questions and right answers, in a part to fit on and a part to test on.

        suite = sayso.build_suite(frame, label="intent")
        suite.save("suite")
        again = sayso.Suite.open("suite")

    The rows are read from `folder`. For a suite that was just built, it is temporary and goes when the suite does.
    `notes` tell of the build, and are not saved.
    """

    folder: Path
    manifest: Manifest = field(repr=False)
    notes: Notes = field(default_factory=Notes, compare=False)

    @staticmethod
    def open(folder: str | os.PathLike[str]) -> "Suite":
        """Opens the suite that was saved in `folder`. Raises `DataError` if it has been changed since."""
        return open_suite(Path(folder))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the suite into `folder`, which is made if need be. Raises `DataError` if another suite is there."""
        # The manifest comes last: without it, there is no suite.
        files = [self.folder / name for name in (QUESTIONS, JOINED, ROWS, MANIFEST)]
        copies = {path: Path(folder, path.name) for path in files if path.name == ROWS or path.exists()}
        for path, copy in copies.items():
            if path.name != QUESTIONS and copy.exists() and documents.file_digest(copy) != documents.file_digest(path):
                advice = "Delete it, or name another folder"
                raise DataError(f"{folder} holds another {path.name}, and a suite is frozen. {advice}.")
        for path, copy in copies.items():
            with documents.named(path), path.open("rb") as file:
                documents.write(copy, file, documents.mode_from(path))

    def __deepcopy__(self, _: object = None) -> "Suite":
        """A suite never changes, and a copy would outlive a temporary one's folder."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[object, ...]:
        if self.folder.name.startswith(TEMPORARY):
            raise DataError("This suite's rows are in a temporary folder. Save it, and open it where it is needed.")
        return Suite, (self.folder, self.manifest, self.notes)

    @property
    def questions(self) -> dict[str, Any]:
        """The questions by name, as a client sends them. Raises `DataError` if one name has two wordings."""
        found: dict[str, Any] = {}
        for case in self.cases():
            for name, question in case.request["questions"].items():
                if found.setdefault(name, question) != question:
                    raise DataError(f"The question {name!r} has several wordings here. Take one from a case's request.")
        return found

    def label_counts(self) -> dict[str, Counter[str]]:
        """Returns, by question, how many rows have each label. A set's row counts for each of its options."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for case in self.cases():
            for name, label in case.labels.items():
                counts[name].update(members(label))
        return dict(counts)

    @property
    def size(self) -> int:
        return self.manifest.fit_rows + self.manifest.test_rows

    @property
    def has_own_split(self) -> bool:
        """Whether a column of the user's set the test rows apart."""
        return self.manifest.split_column is not None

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

    def states(self) -> Iterator[dict[str, Any]]:
        """Yields each row's request, less its questions."""
        return (without_questions(case.request) for case in self.cases())

    def _case(self, line: _Line, last: Case | None) -> Case:
        request = line.request
        if last and self.manifest.format_version > 1 and "questions" not in request:
            request = request | {"questions": last.request["questions"]}
        # Two objects are equal whatever the order of their keys, and the model sees that order.
        if last and ((new := request.get("questions")) is (old := last.request["questions"]) or repr(new) == repr(old)):
            validate(StateOnly, request)
            return Case(line.index, line.part, request, line.labels, last.questions)
        questions = validate(Query, request, context=STORED).to_request().questions
        return Case(line.index, line.part, request, line.labels, questions)


def without_questions(request: dict[str, Any]) -> dict[str, Any]:
    """Returns the request's state and images."""
    return {name: value for name, value in request.items() if name != "questions"}


def rank(seed: int, key: int | str) -> bytes:
    return hashlib.sha256(f"{seed}:{key}".encode()).digest()


def as_suite(given: object) -> Suite:
    """Takes a suite or its folder."""
    if isinstance(given, str | os.PathLike):
        return open_suite(Path(given))
    if not isinstance(given, Suite):
        raise DataError(f"The suite should be a Suite, and is a {type(given).__name__}. Make one with build_suite.")
    return given


def open_suite(folder: Path) -> Suite:
    """Opens a suite and verifies its rows and manifest. `verify_source` checks its source."""
    if not (folder / MANIFEST).exists():
        raise DataError(f"{folder} is not a suite's folder: it has no {MANIFEST}. Make one with sayso suite build.")
    suite = Suite(folder, manifest := Manifest.read(folder / MANIFEST))
    indices, fit_rows = [], 0
    for number, case in enumerate(suite.cases(), 1):
        indices.append(case.index)
        fit_rows += case.part == "fit"
        asked = {question.name: question for question in case.questions}
        if not all(name in asked and _is_answer(label, asked[name]) for name, label in case.labels.items()):
            raise DataError(f"{folder / ROWS}, line {number}: the label is not among its question's options.")
    if documents.file_digest(folder / ROWS) != manifest.suite_sha256:
        raise DataError(f"{folder / ROWS} has changed: its SHA-256 is not the one in {MANIFEST}.")
    chosen = heapq.nsmallest(suite.size, range(manifest.source_rows), key=lambda index: rank(manifest.seed, index))
    if (indices, len(indices), fit_rows) != (chosen, suite.size, manifest.fit_rows):
        raise DataError(f"{folder / MANIFEST} has changed: its seed and counts do not choose the rows of {ROWS}.")
    return suite


def _is_answer(label: Label, question: Question) -> bool:
    has_shape = isinstance(label, tuple) == (question.kind == "set")
    return has_shape and all(option in question.options for option in members(label))


def verify_sources(suite: Suite, given: Sequence[Path]) -> list[tuple[Source, Path | None]]:
    """Checks that the source files are unchanged. Returns each with its path, if that is given or nearby."""
    sources = [source for source in suite.manifest.sources if source.sha256]
    found: dict[str | None, Path] = {documents.file_digest(path): path for path in given}
    for source in sources:
        nearby = (place / Path(source.name).name for place in (suite.folder, suite.folder.resolve().parent, Path()))
        if source.sha256 not in found and (path := next(filter(Path.is_file, nearby), None)):
            found.setdefault(documents.file_digest(path), path)
    for digest, path in found.items():
        if digest not in (source.sha256 for source in sources):
            raise DataError(f"The source has changed: the SHA-256 of {path} is not in {suite.folder / MANIFEST}.")
    return [(source, found.get(source.sha256)) for source in sources]
