"""The fits that a replica serves, and which of them belongs to a question."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy

from sayso.core.answers import top_probability
from sayso.core.decision import MAX_OPTIONS, Question, Referral, Verdict, is_made_up
from sayso.core.memo import Memo
from sayso.core.saved import SavedQuestion, Wording
from sayso.errors import InvalidRequestError, Problem, RequestError, UnsupportedRequestError
from sayso.runtime.calibration.file import Calibration, Fit, joint_context, joint_question_hash

T = TypeVar("T")
_NAMES_SHOWN = 100


def sorted_text(question: Question, indent: int | None = None) -> str:
    """Returns a question as JSON that does not depend on the order of its options or of any object's keys."""
    fields = {"type": question.kind, "instructions": question.instructions, "options": question.options}
    # Keys from Python need not be strings, and could then not be sorted.
    return json.dumps(json.loads(json.dumps(fields)), sort_keys=True, indent=indent, ensure_ascii=False)


def wordings(fit: Fit) -> list[str]:
    """Returns all that a server finds a fit by. It takes wordings that differ only in their order for one."""
    return [fit.question_sha256 or fit.type, *([sorted_text(fit.as_question())] if fit.asked else [])]


def lacking_fit(error: RequestError) -> RequestError:
    error.lacks_fit = True
    return error


def unknown_name(question: Question, known: Sequence[str]) -> RequestError:
    names = ", ".join(map(repr, known[:_NAMES_SHOWN])) + (" and more" if len(known) > _NAMES_SHOWN else "")
    has = f"Its saved questions are {names}" if known else "It has none, and sayso learn or sayso calibrate makes them"
    message = f"The model has no saved question of this name. {has}. Any other question is an object with a type"
    problem = Problem(loc=["questions", question.name], msg=message, type="unknown_question")
    return lacking_fit(InvalidRequestError([problem]))


class LoadedFit:
    """A fit, with all that is worked out from it before its first answer."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.name, self.id = fit, fit.name, fit.id
        self.head = (fit.head.matrix(), numpy.array(fit.head.intercepts)) if fit.head else None

    def wording(self) -> dict[str, Any]:
        """Returns the fields of its `Wording`."""
        fit = self.fit
        recorded = dict.fromkeys(("date", "threshold", "scores", "teacher"))
        recorded |= fit.model_dump(include=set(recorded))
        written = fit.as_question().written()
        return written | recorded | {"fit": self.name, "fit_id": self.id, "has_gate": bool(fit.gate)}


@dataclass(frozen=True, slots=True)
class Match:
    """A fit, as it applies to one request's question."""

    loaded: LoadedFit
    # The question as the model is to read it.
    question: Question
    # For each of the request's options, its position among the fitted ones. It is empty if they are in one order.
    order: tuple[int, ...] = ()

    @property
    def fit(self) -> Fit:
        return self.loaded.fit

    def in_wire_order(self, items: Sequence[T]) -> tuple[T, ...]:
        return tuple(map(items.__getitem__, self.order)) if self.order and items else tuple(items)

    def logits(self, features: Sequence[float]) -> Sequence[float]:
        assert self.loaded.head
        weights, intercepts = self.loaded.head
        # A matrix product could start BLAS's threads, which then spin against the engine's.
        logits = numpy.vecdot(weights, numpy.asarray(features, numpy.float32)) + intercepts
        return self.in_wire_order(logits.tolist())

    def verdict(self, probabilities: Sequence[float], features: Sequence[float]) -> Verdict:
        """Only a learned fit reads `features`. A state that is both unfamiliar and unsure counts as unfamiliar."""
        fit = self.fit
        refer: Referral | None = None
        if fit.threshold and fit.gate and not fit.gate.is_familiar(features):
            refer = "unfamiliar"
        elif fit.threshold and top_probability(fit.type, probabilities) < fit.threshold.top:
            refer = "unsure"
        act, resolved = not refer if fit.threshold else None, self.question if self.question.saved else None
        return Verdict(self.loaded.name, act, None, self.loaded.id, refer, resolved)


class ServedFits:
    """A calibration file in use. A question reaches a fit by its saved name, or else by its wording."""

    def __init__(self, file: Calibration, file_sha256: str) -> None:
        self.file, self.file_sha256 = file, file_sha256
        self.loaded = list(map(LoadedFit, file.fits))
        self._names = {fit.saved_name for fit in file.fits}
        by_identity = {id(each.fit): each for each in self.loaded}
        self._saved = {name: [by_identity[id(fit)] for fit in fits] for name, fits in file.saved_questions().items()}
        # The file has the newest fit first, and so the newest of several alike wins.
        self._by_wording = {wording: each for each in reversed(self.loaded) for wording in wordings(each.fit)}
        # A question that has no fit of its own is remembered too, so each entry is a list of one.
        self._known = Memo[list[Match | None]](2**22)

    @property
    def feature_counts(self) -> set[int]:
        """How many features the heads read. It is empty if no fit is learned."""
        return {each.head[0].shape[1] for each in self.loaded if each.head}

    def saved_questions(self, model: str) -> list[SavedQuestion]:
        return [
            SavedQuestion(name=name, model=model, earlier=[Wording(**e.wording()) for e in earlier], **newest.wording())
            for name, (newest, *earlier) in self._saved.items()
        ]

    def match_jointly(self, questions: Sequence[Question]) -> list[Match | None]:
        """Matches for a model whose answers depend on the names and on each other.

        A question's own fit then holds only among the questions that it was fitted with.
        """
        context = self.joint_context(questions)
        return [self._learned(question) or self.match(question, context) for question in questions]

    def joint_context(self, questions: Sequence[Question]) -> str:
        """A learned question is not shown to the model, so it is neither bound to the others nor one of them."""
        return joint_context((each.name, each.sha256) for each in questions if not self._learned(each))

    def _learned(self, question: Question) -> Match | None:
        return match if (match := self._own(question)) and match.fit.head else None

    def match(self, question: Question, context: str | None = None) -> Match | None:
        match = self._own(question)
        if context and not (match and match.fit.asked):
            joint = self._by_wording.get(joint_question_hash(question.name, question.sha256, context))
            match = Match(joint, question) if joint else None
        if match and len(match.fit.option_biases) not in (0, len(match.question.options)):
            raise UnsupportedRequestError(f"The calibration of question {question.name!r} is damaged. Fit it again.")
        if match:
            return match
        is_reworded = question.name in self._names and not is_made_up(question.name, question.kind)
        # A choice that is too wide to be asked without a fit is refused for that, later.
        if is_reworded and len(question.options) <= MAX_OPTIONS:
            raise lacking_fit(_reworded(question.name, is_joint=bool(context)))
        of_type = self._by_wording.get(question.kind)
        return Match(of_type, dataclasses.replace(question, saved=None)) if of_type else None

    def _own(self, question: Question) -> Match | None:
        """Returns the fit for this very question, if it is not one that is bound to other questions."""
        if not (known := self._known.get(key := (question.name, question.saved, question.sha256))):
            known = [self._find(question)]
            self._known.add(key, known, len(question.name) + len(question.saved or "") + question.size)
        return known[0]

    def _find(self, question: Question) -> Match | None:
        if question.saved and (fits := self._saved.get(question.saved)):
            return Match(fits[0], dataclasses.replace(fits[0].fit.as_question(question.name), saved=question.saved))
        if not question.options:
            raise unknown_name(question, list(self._saved))
        if exact := self._by_wording.get(question.sha256):
            return Match(exact, dataclasses.replace(question, saved=None))
        if not (found := self._by_wording.get(sorted_text(question))):
            return None
        fitted = found.fit.as_question(question.name)
        positions = {option: position for position, option in enumerate(fitted.options)}
        order = tuple(positions[option] for option in question.options)
        return Match(found, fitted, () if list(order) == sorted(order) else order)


def _reworded(name: str, *, is_joint: bool) -> RequestError:
    if is_joint:
        return UnsupportedRequestError(
            f"Question {name!r} was fitted in another request, and this model's answers depend on all "
            "of a request's questions. Send exactly those that were fitted together, with the same names, and "
            "with the questions, their options and their keys in the same order. Or else fit them again."
        )
    return UnsupportedRequestError(
        f"Question {name!r} was fitted with other instructions or options. Send those, ask for it by name, give this "
        "one another name, or fit it again. sayso ask --diff shows how they differ."
    )
