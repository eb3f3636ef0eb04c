"""Labels a user's rows with a teacher model's answers, which are asked for or found in a decision log."""

import heapq
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sayso.core import documents
from sayso.core.answers import Decision
from sayso.core.arguments import argument
from sayso.core.decision import Content
from sayso.core.questions import parse_questions
from sayso.data.identity import Identity
from sayso.data.jobs import PinnedDecider, decide_rows, probabilities
from sayso.data.store import open_store
from sayso.data.suites.building import build_suite
from sayso.data.suites.suite import MANIFEST, Case, Suite, as_suite
from sayso.data.tables import cells
from sayso.data.tables.cells import QuestionSource
from sayso.data.tables.table import is_path
from sayso.errors import DataError, SettingsError
from sayso.fitting import cascade
from sayso.fitting.display import listed
from sayso.fitting.from_suite import Learnable, Shares, Teaching
from sayso.server.decision_log import lines

DEFAULT_MAX_ERROR = 0.02
# Only so many of an answer's likeliest options are learned, so that a wide choice fits in memory.
_MOST_OPTIONS = 16


@dataclass(frozen=True, slots=True)
class Unlabelled:
    """The rows that a teacher is to answer. Reading them needs no model, so bad ones are refused early."""

    suite: Suite
    log: Path | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        if name := next((q.name for case in self.suite.cases() for q in case.questions if q.kind == "set"), None):
            raise SettingsError(f"{argument('teacher')} cannot teach a set such as {name!r}, so learn it from labels.")

    @classmethod
    def of(cls, rows: Any, questions: QuestionSource | None, /, **reading: Any) -> "Unlabelled":
        """`reading` are arguments of `build_suite`. A suite's own labels are ignored."""
        folder = Path(rows) if isinstance(rows, str | os.PathLike) and Path(rows).is_dir() else None
        if isinstance(rows, Suite) or (folder and (folder / MANIFEST).exists()):
            refuse_reading("a suite has its own rows and questions", questions=questions, **reading)
            return cls(as_suite(rows))
        if not questions:
            raise SettingsError(f"{argument('teacher')} needs {argument('questions')}, to ask about the rows.")
        if not folder:
            return cls(build_suite(rows, questions=questions, label=False, **reading))
        tenant, states = _one_tenant(folder, reading.pop("tenant", None)), reading.pop("states", None)
        if states is not None:
            return cls(build_suite(states, questions=questions, label=False, **reading), folder, tenant)
        logged, others = _logged_states(folder, tenant, questions)
        if not logged:
            raise DataError(
                f"{folder} holds no state, because the server ran without decision_log_states. "
                f"Give a table of the states with {argument('states')}."
            )
        with tempfile.TemporaryDirectory() as temporary:
            documents.write(table := Path(temporary, "logged-states.jsonl"), logged)
            suite = build_suite(table, questions=questions, label=False, **reading)
        if others:
            suite.notes.rows_left_out["only other questions were asked about them"] = others
        return cls(suite, folder, tenant)


def refuse_reading(because: str, **reading: Any) -> None:
    if name := next((name for name, value in reading.items() if value is not None), None):
        raise SettingsError(f"{argument(name)} has no effect, because {because}.")


def _decisions(log: Path, tenant: str | None) -> Iterator[lines.DecisionLine]:
    """Images are never logged, so a request that had any is left out."""
    return (each for each in lines.read(log, lines.DecisionLine) if (each.tenant or "") == tenant and not each.images)


def _logged_states(log: Path, tenant: str | None, questions: QuestionSource) -> tuple[list[bytes], int]:
    """Returns a table's line for each state that is like the questions' own, and the number of other states.

    A promise is about the states that a question gets, and another client's may be far easier. So only those count
    that were sent with one of the questions' names or wordings. If none was, the questions are new, and all count.
    """
    written = cells.checked(cells.unchecked(questions), questions if is_path(questions) else "questions")
    known = {key for each in parse_questions(written) for key in (each.name, each.sha256)}
    is_own: dict[bytes, bool] = {}
    for line in (each for each in _decisions(log, tenant) if each.state):
        keys = (key for name, each in line.answers.items() for key in (name, each.saved, each.question_sha256))
        row = documents.line({"text": line.state})
        is_own[row] = is_own.get(row) or not known.isdisjoint(keys)
    own = [row for row in is_own if is_own[row]] or list(is_own)
    return own, len(is_own) - len(own)


def _one_tenant(log: Path, tenant: str | None) -> str:
    tenants = sorted({each.tenant or "" for each in lines.read(log, lines.DecisionLine, lambda _: None)})
    if not tenants:
        raise DataError(f"{log} has no decisions. It should be a server's decision_log folder, or a suite's.")
    if tenant is None and len(tenants) == 1:
        return tenants[0]
    if tenant is None or tenant not in tenants:
        raise DataError(f"Name one of the log's tenants with {argument('tenant')}: {listed(tenants)}.")
    return tenant


@dataclass(slots=True)
class _Logged:
    """The teacher's own answers in a decision log, by the hashes of the state and of the question."""

    answers: dict[tuple[str, str], Shares] = field(default_factory=dict)
    # A state that the log holds itself is hashed with the empty one.
    keys: set[bytes] = field(default_factory=lambda: {b""})

    def read(self, log: Path, tenant: str | None, teacher: Identity) -> None:
        fits = (teacher.provenance or {}).get("calibration_file_sha256")
        ids = {fit.get("id") for fit in teacher.fits}
        for line in _decisions(log, tenant):
            state = line.state_hash if line.state is None else lines.state_hash(b"", line.state)
            for answer in line.answers.values():
                # A cascade's line does not name each model's file of fits, so there the fit's own id decides.
                has_its_fits = (
                    answer.fit_id in (ids or {None}) if answer.model else line.calibration_file_sha256 == fits
                )
                if (answer.model or line.model) == teacher.model and has_its_fits:
                    self.answers[state, answer.question_sha256] = _likeliest(answer.probabilities)
        with documents.named(log):
            self.keys.update(map(lines.read_key, log.rglob(lines.KEY_FILE)))

    def of(self, case: Case) -> dict[str, Shares]:
        state: Content = case.request["state"]
        hashes = [lines.state_hash(key, state) for key in self.keys] if self.answers else []
        found = ((q.name, self.answers.get((digest, q.sha256))) for q in case.questions for digest in hashes)
        return {name: shares for name, shares in found if shares}


def _likeliest(given: Mapping[str, float]) -> Shares:
    """The likeliest option comes first."""
    kept = heapq.nlargest(_MOST_OPTIONS, given, key=given.__getitem__)
    total = sum(given[option] for option in kept)
    return {option: given[option] / total for option in kept}


def ask(rows: Unlabelled, teacher: PinnedDecider, store: Path | None) -> Learnable:
    """`store` is the file of features. The teacher's answers are kept beside it, so that a later call resumes."""
    suite, logged, errors = rows.suite, _Logged(), list[str]()
    if rows.log:
        logged.read(rows.log, rows.tenant, teacher.identity)
    answers, waiting = list[dict[str, Shares]](), set[int]()
    for at, case in enumerate(suite.cases()):
        answers.append(logged.of(case))
        if len(answers[at]) < len(case.questions):
            waiting.add(at)
    asked = ((at, case.request) for at, case in enumerate(suite.cases()) if at in waiting)
    with open_store(store and store.with_suffix(".answers"), "answers", suite.mode) as kept:
        for at, result in decide_rows(
            teacher, asked, suite.size, kept, "Asking the teacher", suite.size - len(waiting)
        ):
            if isinstance(result, Decision):
                answers[at] = {name: _likeliest(probabilities(each)) for name, each in result.answers.items()}
            else:
                errors.append(str(result))
    if not any(answers):
        raise DataError(f"The teacher failed every row. The first did so: {errors[0]}")
    warnings, name = suite.notes.lines(), teacher.identity.model
    if errors:
        warnings.append(f"The teacher failed {len(errors):,} rows, which are left out. The first did so: {errors[0]}")
    if rows.log and waiting:
        warnings.append(f"{len(waiting):,} of {suite.size:,} rows were asked, because the log lacks {name}'s answer.")
    if (entry := cascade.entry(teacher)) and teacher.identity.server:
        warnings.append("A server does not say where its files are. Check the teacher's settings in the catalog.")
    found = Learnable.of(suite, Teaching(name, entry, answers))
    return replace(found, warnings=warnings + found.warnings)
