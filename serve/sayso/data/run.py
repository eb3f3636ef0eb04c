"""A run: one model's answers to a suite. It holds no state's text."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

from sayso.core import documents
from sayso.core.answers import Decision
from sayso.core.arguments import argument
from sayso.core.decision import Kind, Question
from sayso.data.identity import Identity
from sayso.data.jobs import Body, PinnedDecider, decide_rows, probabilities
from sayso.data.store import open_store
from sayso.data.suites.suite import Case, Part, Suite
from sayso.data.tables.cells import Label
from sayso.errors import DataError, SaysoError
from sayso.runtime.calibration.file import Asked

HEADER = "run.json"
ROWS = "rows.jsonl"
# The run resumes from this file, which goes once every row has an answer.
STORE = "unfinished.answers"
# A fit needs so many rows.
FEWEST_ROWS = 20


class Header(documents.Document):
    FORMAT = "sayso-run"
    LATEST_VERSION = 3

    suite_sha256: str
    rows: int
    target: Identity
    finished: bool = False
    # By its hash, the text of each question that has enough labelled rows for a fit. Version 1 has none.
    questions: dict[str, Asked] | None = documents.optional()
    # Whether a column of the user's set the test rows apart. Versions 1 and 2 do not say.
    has_own_split: bool | None = documents.optional()


class AnswerRecord(documents.Record):
    question: str
    question_sha256: str
    type: Kind
    # From version 3, a set's is a list.
    label: Label | None
    # They are in the order of the options, or None if the row failed.
    probabilities: dict[str, float] | None
    # llama-server left some of its labels out.
    estimated: bool = False
    # The answer's `x_fit`, `x_act` and `x_refer`.
    fit: str | None = None
    act: bool | None = None
    refer: str | None = None


class RowRecord(documents.Record):
    """One line of a run."""

    index: int
    part: Part
    # Copies of a state have the same one. Versions 1 and 2 have none.
    state_sha256: str | None = None
    answers: list[AnswerRecord]
    error: str | None = None

    def line(self, header: Header) -> bytes:
        # Writing the probabilities is most of a run's own cost, so the check is taken of that same text.
        text = documents.line(self.model_dump(exclude_defaults=True)).rstrip()
        check = hashlib.sha256(b'["%b", %b]\n' % (header.suite_sha256.encode(), text)).hexdigest()[:16]
        return b'%b, "check": "%b"}\n' % (text.removesuffix(b"}"), check.encode())


@dataclass(frozen=True, slots=True)
class Run:
    # It is None for a run that was not saved.
    folder: Path | None
    header: Header
    outcomes: list[RowRecord]
    # The permissions of a file that is made from this run.
    mode: int = documents.PRIVATE


def open_run(folder: Path) -> Run:
    if not (folder / HEADER).exists():
        raise DataError(f"{folder} is not a run's folder: it has no {HEADER}. Make one with sayso eval.")
    header = Header.read(folder / HEADER)
    outcomes = _read(folder / ROWS, header)
    if not header.finished or len(outcomes) != header.rows:
        raise DataError(f"{folder} is not finished. Run the same sayso eval again.")
    return Run(folder, header, list(outcomes.values()), documents.mode_from(folder / HEADER, folder / ROWS))


def _read(path: Path, header: Header) -> dict[int, RowRecord]:
    """Returns the rows by index. An earlier release appended to the file, so an answer may follow a row's failure."""
    outcomes: dict[int, RowRecord] = {}
    with documents.named(path), path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):
                # The command was stopped while it wrote this.
                break
            where = f"{path}, line {number}"
            value = documents.parse(text, where, number)
            check = value.pop("check", None) if isinstance(value, dict) else None
            outcome = RowRecord.of(value, where)
            if check != documents.digest([header.suite_sha256, value])[:16]:
                raise DataError(
                    f"{where} has changed, or is of another suite. Delete the line, and run sayso eval again."
                )
            if outcome.index in outcomes and not outcomes[outcome.index].error:
                raise DataError(f"{where} repeats row {outcome.index}. Delete the line.")
            outcomes[outcome.index] = outcome
    return outcomes


def run_suite(pinned: PinnedDecider, suite: Suite, folder: Path | None = None) -> Run:
    """Asks a suite's rows. With a `folder`, it saves the run there, and asks only rows that have no answer in it."""
    fields = {"format_version": Header.LATEST_VERSION, "suite_sha256": suite.manifest.suite_sha256, "rows": suite.size}
    header = Header.of(fields | {"target": pinned.identity, "has_own_split": suite.has_own_split}, folder)
    with open_store(folder and folder / STORE, "answers", suite.mode) as store:
        earlier = _begin(folder, header, suite.mode) if folder else {}
        # A row in the run does not say which of a route's models made it, or with which fits. The store does.
        done = {index: row for index, row in earlier.items() if pinned.origin and not row.error}
        indexes, counts, common = list[int](), Counter[str](), dict[str, Asked]()

        def waiting() -> Iterator[tuple[Case, Body]]:
            for case in suite.cases():
                indexes.append(case.index)
                for question in case.questions if case.labels else ():
                    counts[question.sha256] += 1
                    if counts[question.sha256] == FEWEST_ROWS:
                        common[question.sha256] = Asked(instructions=question.instructions, options=question.options)
                if case.index not in done:
                    yield case, case.request
                else:
                    # The rows of an earlier version gain their hashes here.
                    done[case.index] = done[case.index].model_copy(update={"state_sha256": case.state_sha256})

        for case, result in decide_rows(pinned, waiting(), suite.size, store, finished=len(done)):
            done[case.index] = _record(case, result)
        outcomes = [done[index] for index in indexes]
        header = header.model_copy(update={"finished": True, "questions": common})
        if not folder:
            return Run(None, header, outcomes, suite.mode)
        documents.write(folder / ROWS, (outcome.line(header) for outcome in outcomes), suite.mode)
        documents.write(folder / HEADER, [header.text()], suite.mode)
        if pinned.origin or not any(outcome.error for outcome in outcomes):
            store.discard()
    return Run(folder, header, outcomes, documents.mode_from(folder / HEADER, folder / ROWS))


def _begin(folder: Path, header: Header, mode: int) -> dict[int, RowRecord]:
    """Marks the folder as this run's, and returns the rows that it has already."""
    documents.create(folder / ROWS, mode)
    if (folder / HEADER).exists():
        old = Header.read(folder / HEADER)
        if old.suite_sha256 != header.suite_sha256 or not old.target.describes(header.target):
            what = "suite" if old.suite_sha256 != header.suite_sha256 else "model, server or setting"
            raise DataError(f"{folder} holds a run of another {what}. Name another folder with {argument('folder')}.")
    elif (folder / ROWS).stat().st_size:
        raise DataError(f"{folder} has a {ROWS} and no {HEADER}. Name another folder with {argument('folder')}.")
    earlier = _read(folder / ROWS, header)
    documents.write(folder / HEADER, [header.text()], mode)
    return earlier


def ask_cases(pinned: PinnedDecider, cases: Iterable[Case], total: int) -> Iterator[RowRecord]:
    """Yields what a run would hold for each case, and saves nothing."""
    return starmap(_record, decide_rows(pinned, ((case, case.request) for case in cases), total, step="Asking"))


def _record(case: Case, result: Decision | SaysoError) -> RowRecord:
    def record(question: Question) -> AnswerRecord:
        answer = result.answers[question.name] if isinstance(result, Decision) else None
        return AnswerRecord(
            question=question.name,
            question_sha256=question.sha256,
            type=question.kind,
            label=case.labels.get(question.name),
            probabilities=answer and probabilities(answer),
            estimated=isinstance(result, Decision) and question.name in result.estimated_options,
            fit=answer and answer.x_fit,
            act=answer and answer.x_act,
            refer=answer and answer.x_refer,
        )

    error = str(result) if isinstance(result, SaysoError) else None
    records = list(map(record, case.questions))
    return RowRecord(index=case.index, part=case.part, state_sha256=case.state_sha256, answers=records, error=error)
