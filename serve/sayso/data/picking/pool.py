"""The rows that may be picked: a random sample of the distinct states in a table, or of a log's acted-on answers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sayso.core import documents
from sayso.core.arguments import argument
from sayso.core.decision import Content, Question, as_text
from sayso.core.questions import StateOnly, validate
from sayso.data.batch import DEFAULT_ID
from sayso.data.suites import feedback
from sayso.data.suites.suite import Notes, rank
from sayso.data.tables import picked
from sayso.data.tables.table import BaseTable, Wanted
from sayso.errors import DataError, InvalidRequestError
from sayso.server.decision_log import lines
from sayso.server.decision_log.lines import DecisionLine, LoggedAnswer

MAX_CANDIDATES = 100_000


class Candidate(NamedTuple):
    # Copies of a state have the same one.
    key: str
    # It is None until it has been looked up, for a log that holds no states.
    state: Content | None
    # The cells that say which row this is.
    ids: dict[str, Any]
    guess: str | None = None
    # Whether its row is from an earlier round's table, and was drawn at random there.
    was_drawn: bool = False


def key_of(state: Content) -> str:
    return documents.digest({"state": state})


def refuse_set(kind: str) -> None:
    if kind == "set":
        raise DataError("Rows cannot be picked for a set, so label a random sample of them instead.")


def guess_of(probabilities: dict[str, float], levels: Mapping[str, Content | None] | None) -> str:
    """Returns the likeliest option as a label is written, which for a score is its level's text."""
    best = max(probabilities, key=probabilities.__getitem__)
    return as_text(levels[best] or best) if levels else best


def sample(candidates: Iterable[Candidate], seed: int) -> list[Candidate]:
    """Returns each state's first row, in a random order, and no more than `MAX_CANDIDATES`."""
    found: dict[bytes, Candidate] = {}
    for each in candidates:
        found.setdefault(rank(seed, f"pick {each.key}"), each)
        if len(found) > 2 * MAX_CANDIDATES:
            found = {order: found[order] for order in sorted(found)[:MAX_CANDIDATES]}
    return [found[order] for order in sorted(found)[:MAX_CANDIDATES]]


def of_table(table: BaseTable, text: Sequence[str], ids: Sequence[str], left_out: Counter[str]) -> Iterator[Candidate]:
    unreadable = None
    wanted = Wanted([*text, *ids], [DEFAULT_ID], marks=[picked.EXACT, picked.REASON])
    for number, row in enumerate(table.rows(wanted), 1):
        try:
            validate(StateOnly, {"state": (state := picked.state(row, text))})
            key = key_of(state)
        except (ValueError, InvalidRequestError) as error:
            unreadable = unreadable or (row.problem and f"they cannot be read, such as {row.place} ({row.problem})")
            left_out[(row.problem and unreadable) or str(error)] += 1
            continue
        kept = {name: row.cells[name] for name in ids or [DEFAULT_ID] if name in row.cells and name not in text}
        yield Candidate(key, state, kept or {"row": number}, was_drawn=row.cells.get(picked.REASON) == "random")


@dataclass(frozen=True, slots=True)
class Audit:
    """Finds the answers that a log's newest fit has acted on. A promise is about one fit, so no other's count."""

    folder: Path
    tenant: str | None
    # A question's name or its wording. None is the only one that has a threshold.
    question: str | Question | None
    notes: Notes

    def candidates(self, seed: int, states: BaseTable | None, text: Sequence[str]) -> list[Candidate]:
        found = sample(self._acted(*self._newest()), seed)
        if states and (hashes := {each.key for each in found if each.state is None}):
            known = dict(feedback.States(states, text, ()).find([self.folder], hashes))
            found = [each._replace(state=known.get(each.key, each.state)) for each in found]
        if missing := sum(each.state is None for each in found):
            self.notes.rows_left_out[feedback.no_state(bool(states))] = missing
        # One state may have had several hashes, because gateways need not share a key.
        return sample((each._replace(key=key_of(each.state)) for each in found if each.state is not None), seed)

    def _answers(self, damages: list[str]) -> Iterator[tuple[DecisionLine, str, LoggedAnswer]]:
        """Yields the answers that have a threshold, each with its question's name."""
        for line in lines.read(self.folder, DecisionLine, damages.append):
            for sent, answer in line.answers.items() if self.tenant in (None, line.tenant or "") else ():
                name = feedback.lasting_name(sent, line)
                if isinstance(self.question, Question):
                    is_wanted = answer.question_sha256 == self.question.sha256
                else:
                    is_wanted = self.question in (None, name, sent)
                if is_wanted and answer.act is not None:
                    yield line, name, answer

    def _newest(self) -> tuple[DecisionLine, LoggedAnswer]:
        """Passes over a cascade's last model, which sees only the hard states and so promises nothing about them."""
        newest: dict[tuple[str, str, str], tuple[DecisionLine, LoggedAnswer]] = {}
        last_models = set[tuple[str, str, str]]()
        for line, name, answer in self._answers(damages := list[str]()):
            if (key := (line.tenant or "", name, answer.model or "")) not in newest or line.time >= newest[key][0].time:
                newest[key] = line, answer
            # An earlier model's answer goes on if it may not be acted on.
            if answer.model and not answer.act:
                last_models.add(key)
        self.notes.warnings += feedback.damage_notes(damages)
        if not newest:
            whose = "answer" if self.question is None and self.tenant is None else "such answer"
            raise DataError(
                f"{self.folder} is read as a decision log, and no {whose} in it has x_act, so there is no promise to "
                f"check. Serve a fit that was made with {argument('max_error')}."
            )
        for option, names in zip(("tenant", "question"), map(set, zip(*newest, strict=True)), strict=False):
            if len(names) > 1 and not (option == "question" and self.question):
                listed = ", ".join(map(repr, sorted(names)[:20]))
                raise DataError(f"{self.folder} has several: name one with {argument(option)}, of {listed}.")
        return newest[max(newest, key=lambda key: (key not in last_models, newest[key][0].time))]

    def _acted(self, last: DecisionLine, newest: LoggedAnswer) -> Iterator[Candidate]:
        refuse_set(newest.type)
        self.notes.warnings.append(f"These answers are from the fit {newest.fit}, on {newest.model or last.model}.")
        if newest.model:
            self.notes.warnings.append("A cascade has no promise of its own, so evaluate the rows on that model alone.")
        for line, _, answer in self._answers([]):
            if not answer.act:
                continue
            if _fit(line, answer) != _fit(last, newest):
                self.notes.rows_left_out["another fit acted on them"] += 1
            elif line.images:
                self.notes.rows_left_out["their request had images, which are not logged"] += 1
            else:
                levels = answer.asked.options if answer.asked and answer.type == "score" else None
                ids = {"request_id": f"{line.request_id}.{line.index}"}
                yield Candidate(line.state_hash, line.state, ids, guess_of(answer.probabilities, levels))


def _fit(line: DecisionLine, answer: LoggedAnswer) -> tuple[str | None, ...]:
    """A log of version 1 has no ids of fits."""
    return answer.model or line.model, answer.question_sha256, answer.fit_id or line.calibration_file_sha256
