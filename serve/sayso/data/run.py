"""A run: one model's answers to a suite. It holds no state's text."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sayso.client import pacing
from sayso.core import documents
from sayso.core.answers import NO_FIT
from sayso.core.decision import Kind
from sayso.data import journal, targets
from sayso.data.suites.suite import Case, Part, Suite
from sayso.data.targets import Identity, RowError, Target
from sayso.errors import DataError
from sayso.runtime.calibration.file import Asked

HEADER = "run.json"
ROWS = "rows.jsonl"
# A fit needs so many rows.
FEWEST_ROWS = 20

# It takes the numbers of all rows and of finished ones, and returns a function to call after each row.
Progress = Callable[[int, int], Callable[[], None]]


class Header(documents.Document):
    FORMAT = "sayso-run"
    LATEST_VERSION = 2

    suite_sha256: str
    rows: int
    target: Identity
    finished: bool = False
    # By its hash, the text of each question that has enough labelled rows for a fit. Version 1 has none.
    questions: dict[str, Asked] | None = documents.optional()


class Answer(documents.Record):
    question: str
    question_sha256: str
    type: Kind
    label: str | None
    # They are in the order of the options, or None if the row failed.
    probabilities: dict[str, float] | None
    # llama-server left some of its labels out.
    estimated: bool = False
    # The answer's `x_fit` and `x_act`.
    fit: str | None = None
    act: bool | None = None


class Outcome(documents.Record):
    """One line of a run."""

    index: int
    part: Part
    answers: list[Answer]
    error: str | None = None

    def line(self, header: Header) -> bytes:
        fields = self.model_dump(exclude_defaults=True)
        return documents.line(fields | {"check": documents.digest([header.suite_sha256, fields])[:16]})


@dataclass(frozen=True, slots=True)
class Run:
    folder: Path
    header: Header
    outcomes: list[Outcome]

    @property
    def mode(self) -> int:
        """The permissions of a file that is made from this run."""
        return documents.mode_from(self.folder / HEADER, self.folder / ROWS)


def open_run(folder: Path) -> Run:
    if not (folder / HEADER).exists():
        raise DataError(f"{folder} is not a run's folder: it has no {HEADER}. Make one with sayso eval.")
    header = Header.read(folder / HEADER)
    outcomes, _ = _read(folder / ROWS, header)
    if not header.finished or len(outcomes) != header.rows:
        count = f"{len(outcomes)} of {header.rows} rows"
        raise DataError(f"{folder} is not finished: it has {count}. Run the same sayso eval again.")
    return Run(folder, header, list(outcomes.values()))


def _read(path: Path, header: Header) -> tuple[dict[int, Outcome], int]:
    """Returns the outcomes by index, and the bytes in complete lines. A later answer replaces a row's failure."""
    outcomes: dict[int, Outcome] = {}
    length = 0
    with documents.named(path), path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):
                # The command was stopped while it wrote this.
                break
            where = f"{path}, line {number}"
            value = documents.parse(text, where, number)
            check = value.pop("check", None) if isinstance(value, dict) else None
            outcome = Outcome.of(value, where)
            if check != documents.digest([header.suite_sha256, value])[:16] or not _is_sound(outcome):
                raise DataError(
                    f"{where} has changed, or is of another suite. Delete the line, and run sayso eval again."
                )
            if outcome.index in outcomes and not outcomes[outcome.index].error:
                raise DataError(f"{where} repeats row {outcome.index}. Delete the line.")
            outcomes[outcome.index] = outcome
            length += len(text)
    return outcomes, length


def _is_sound(outcome: Outcome) -> bool:
    return bool(outcome.error) or all(
        (p := answer.probabilities) and targets.is_distribution(list(p.values())) and answer.label in (None, *p)
        for answer in outcome.answers
    )


async def evaluate(suite: Suite, target: Target, folder: Path, progress: Progress) -> Run:
    """Asks the rows that the folder has no answer to."""
    identity, version = await target.identify(), {"format_version": Header.LATEST_VERSION}
    header = Header.of({"suite_sha256": suite.manifest.suite_sha256, "rows": suite.size, "target": identity}, folder)
    with journal.appending(folder / ROWS, suite.mode) as file:
        if (folder / HEADER).exists():
            old = Header.read(folder / HEADER)
            keys = [
                each.key(with_weights="weights_sha256" in (old.target.provenance or ()))
                for each in (old.target, identity)
            ]
            if old.suite_sha256 != header.suite_sha256 or keys[0] != keys[1]:
                what = "suite" if old.suite_sha256 != header.suite_sha256 else "model, server or setting"
                raise DataError(f"{folder} holds a run of another {what}. Name another folder with -o.")
            header = old.model_copy(update={"finished": False})
        elif file.tell():
            raise DataError(f"{folder} has a {ROWS} and no {HEADER}. Name another folder with -o.")
        header = header.model_copy(update=version)
        outcomes, length = _read(folder / ROWS, header)
        file.truncate(length)
        documents.write(folder / HEADER, [header.text()], suite.mode)
        done = {index for index, outcome in outcomes.items() if not outcome.error}
        tick = progress(suite.size, len(done))

        def keep(outcome: Outcome) -> None:
            outcomes[outcome.index] = outcome
            file.write(outcome.line(header))
            file.flush()
            tick()

        waiting = (case for case in suite.cases() if case.index not in done)
        await pacing.in_order(waiting, lambda case: ask(target, case), keep, target.pace)
        if (await target.identify()).key() != identity.key():
            file.truncate(length)
            raise DataError("The server's model changed during the run, so this attempt's rows are dropped.")
        documents.write(folder / ROWS, (outcomes[case.index].line(header) for case in suite.cases()), suite.mode)
        finished = header.model_copy(update={"finished": True, "questions": _common_questions(suite)})
        documents.write(folder / HEADER, [finished.text()], suite.mode)
    return open_run(folder)


def _common_questions(suite: Suite) -> dict[str, Asked]:
    counts, common = Counter[str](), {}
    for case in suite.cases():
        for question, digest in zip(case.questions, case.wordings, strict=True) if case.labels else ():
            counts[digest] += 1
            if counts[digest] == FEWEST_ROWS:
                common[digest] = Asked(instructions=question.instructions, options=question.options)
    return common


async def ask(target: Target, case: Case) -> Outcome:
    questions, error, verdicts = case.questions, None, [NO_FIT] * len(case.questions)
    found: list[dict[str, float] | None] = [None] * len(questions)
    try:
        response = await target.respond(case.request)
        found = [*targets.probabilities(response, questions)]
        verdicts = targets.verdicts(response, questions)
    except RowError as failure:
        response, error = {}, str(failure)
    answers = [
        Answer(
            question=question.name,
            question_sha256=digest,
            type=question.kind,
            label=case.labels.get(question.name),
            probabilities=p,
            estimated=question.name in (response.get("x_estimated_options") or ()),
            fit=verdict.fit,
            act=verdict.act,
        )
        for question, digest, p, verdict in zip(questions, case.wordings, found, verdicts, strict=True)
    ]
    return Outcome(index=case.index, part=case.part, answers=answers, error=error)
