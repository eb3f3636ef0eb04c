"""Joins one tenant's feedback to its logged decisions and their states, and gives them as labelled requests."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sayso.core import documents, strict_json
from sayso.core.arguments import argument
from sayso.core.decision import Content, Question, is_made_up
from sayso.core.questions import Query, validate
from sayso.data.suites.new_options import NewOptions
from sayso.data.suites.suite import Notes
from sayso.data.tables import cells
from sayso.data.tables.table import BaseTable, Wanted
from sayso.errors import DataError, InvalidRequestError
from sayso.server.decision_log import lines
from sayso.server.decision_log.lines import DecisionLine, FeedbackLine, Label, LoggedAnswer

_DAMAGED_SHOWN = 20
# A decision is known by its request's id, and its state's position in that request.
_Id = tuple[str, int]
_Labels = dict[str, Label]


@dataclass(frozen=True, slots=True)
class States:
    """The user's own file of states, and the questions, for a log that holds neither."""

    table: BaseTable
    columns: Sequence[str]
    questions: Sequence[Question]

    def question(self, name: str, answer: LoggedAnswer) -> Question | None:
        """Returns the question that was answered. It may be one of these from before it gained options."""
        for question in self.questions:
            options = {option: question.options.get(option) for option in answer.probabilities}
            for wording in (question, dataclasses.replace(question, options=options)):
                if wording.sha256 == answer.question_sha256:
                    return dataclasses.replace(wording, name=name)
        return None

    def find(self, folders: Sequence[Path], hashes: Container[str]) -> Iterator[tuple[str, Content]]:
        """Yields the states that have these hashes in a log. Gateways that share no volume have a key each."""
        keys: set[bytes] = set()
        for folder in folders:
            with documents.named(folder):
                keys.update(map(lines.read_key, folder.rglob(lines.KEY_FILE)))
        if not keys:
            name = " or ".join(map(str, folders))
            raise DataError(f"{name} has no {lines.KEY_FILE}, which is needed to use {argument('states')}.")
        for row in self.table.rows(Wanted(list(self.columns))):
            try:
                state = cells.state(row, self.columns)
            except ValueError as error:
                raise self.table.refuse(str(error), row.place) from None
            yield from ((found, state) for key in keys if (found := lines.state_hash(key, state)) in hashes)


def damage_notes(damages: Sequence[str]) -> list[str]:
    return [f"Damaged lines that were skipped: {len(damages):,}.", *damages[:_DAMAGED_SHOWN]] if damages else []


def no_state(has_table: bool) -> str:
    """Says why a logged decision cannot be used."""
    states = argument("states")
    return f"{states} does not have their state" if has_table else f"their state is not logged; give {states}"


def lasting_name(sent: str, decision: DecisionLine) -> str:
    """Clients name a question as they like, so its rows take the name of its saved question or its fit."""
    answer = decision.answers[sent]
    kind, _, fitted = (answer.fit or "type:").partition(":")
    name = answer.saved or (sent if kind == "type" or is_made_up(fitted, answer.type) else fitted)
    # Another of the request's questions may have that name.
    return sent if name in decision.answers else name


@dataclass(slots=True)
class Join:
    """The folders are read as one log, because one gateway may take the feedback on another's decision.

    A server takes feedback unchecked, so a label that cannot be used is counted in `notes`, and stops nothing.
    """

    folders: Sequence[Path]
    tenant: str | None
    states: States | None
    notes: Notes
    options: NewOptions
    # Whether the answers whose labels were used were acted on. It is None for one without a threshold.
    acts: set[bool | None] = field(default_factory=set)
    # What is wrong with each line that could not be read.
    damages: list[str] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """Writes the labelled requests, one to a line."""
        mode = documents.PRIVATE & (self.states.table.mode if self.states else 0o666)
        documents.write(path, self._requests(), mode)
        # The options are known only after the last label.
        self.options.settle(self.notes)
        if self.options.changed:
            with documents.named(path), path.open("rb") as file:
                widened = (
                    each | {"questions": self.options.widened(each["questions"])} for each in map(json.loads, file)
                )
                documents.write(path, map(documents.line, widened), mode)
        self.notes.warnings += damage_notes(self.damages)
        if not path.stat().st_size:
            raise DataError(f"{self._name}: no label can be used. {' '.join(self.notes.lines())}".strip())
        if False in self.acts and True not in self.acts:
            self.notes.warnings.append(
                "No label is for an answer that was acted on. Rows that were referred are the hard ones, so scores and "
                "thresholds from them alone are biased. Label a random sample of the others too, from sayso pick."
            )

    @property
    def _name(self) -> str:
        return " or ".join(map(str, self.folders))

    def _requests(self) -> Iterator[bytes]:
        feedback = self._feedback()
        known: dict[tuple[str, str], Question | None] = {}
        for decision, labels, state in self._decisions(feedback):
            questions, acts = {}, set()
            self._leave_out(len(labels.keys() - decision.answers.keys()), "their request had no such question")
            for sent, answer in decision.answers.items():
                if sent not in labels:
                    continue
                name = lasting_name(sent, decision)
                key = name, answer.question_sha256
                if self.states and not answer.asked and key not in known:
                    known[key] = self.states.question(name, answer)
                asked = answer.asked.question(name, answer.type) if answer.asked else known.get(key)
                if not asked:
                    self._leave_out(1, f"their question is not logged, nor in {argument('questions')}")
                elif written := self._labelled(asked, labels[sent], answer.fit):
                    questions[name] = written
                    # A cascade keeps an answer that has no threshold only from its last model.
                    acts.add(bool(answer.act) if answer.model else answer.act)
            if not questions:
                continue
            try:
                # The suite would refuse a bad line, and so all the others with it.
                validate(Query, strict_json.parse(text := documents.line({"state": state, "questions": questions})))
            except (ValueError, InvalidRequestError):
                self._leave_out(len(questions), "their decision is no valid System One request")
            else:
                self.acts |= acts
                yield text
        self._leave_out(sum(map(len, feedback.values())), "the log has no such decision of this tenant")

    def _leave_out(self, count: int, reason: str) -> None:
        if count:
            self.notes.labels_left_out[reason] += count

    def _labelled(self, question: Question, label: Label, fit: str | None) -> dict[str, Any] | None:
        """Returns the question as a client writes it, with its label."""
        try:
            if question.kind == "choice":
                label = self.options.option(question, label, has_fit=bool(fit and not fit.startswith("type:")))
            else:
                cells.label_reader(question)(label)
        except ValueError:
            self._leave_out(1, "they are none of their question's options")
            return None
        return question.written() | {"label": label}

    def _lines(self, kind: type[lines.LineT]) -> Iterator[lines.LineT]:
        return (line for folder in self.folders for line in lines.read(folder, kind, self.damages.append))

    def _feedback(self) -> dict[_Id, _Labels]:
        """Returns the tenant's labels. Of two for one question, the later wins, whichever gateway took it."""
        found = list(self._lines(FeedbackLine))
        tenants = sorted({line.tenant or "" for line in found})
        if not found:
            advice = " ".join(damage_notes(self.damages)) or "It should be a server's decision_log folder."
            raise DataError(f"{self._name} has no feedback. {advice}")
        if self.tenant is None and len(tenants) == 1:
            self.tenant = tenants[0]
        if self.tenant not in tenants:
            named = ", ".join(map(repr, tenants))
            raise DataError(f"Name one of the tenants that gave feedback with {argument('tenant')}: {named}.")
        labels: dict[_Id, _Labels] = defaultdict(dict)
        for line in sorted(found, key=lambda line: line.time):
            if (line.tenant or "") == self.tenant:
                labels[line.request_id, line.index] |= line.labels
        return labels

    def _decisions(self, feedback: dict[_Id, _Labels]) -> Iterator[tuple[DecisionLine, _Labels, Content]]:
        """Yields the tenant's decisions that have labels, with their states. It takes those out of `feedback`."""
        waiting: dict[str, list[tuple[DecisionLine, _Labels]]] = defaultdict(list)
        for decision in self._lines(DecisionLine):
            key = decision.request_id, decision.index
            if (decision.tenant or "") != self.tenant or not (labels := feedback.pop(key, None)):
                continue
            if decision.images:
                self._leave_out(len(labels), "their request had images, which are not logged")
            elif decision.state is None:
                waiting[decision.state_hash].append((decision, labels))
            else:
                yield decision, labels, decision.state
        if self.states and waiting:
            for found, state in self.states.find(self.folders, waiting):
                yield from ((*each, state) for each in waiting.pop(found))
        missing = sum(len(labels) for each in waiting.values() for _, labels in each)
        self._leave_out(missing, no_state(bool(self.states)))
