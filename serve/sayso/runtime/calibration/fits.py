"""The fits that a replica serves, and which of them belongs to a question."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy

from sayso.core.decision import MAX_OPTIONS, Question, Verdict, is_made_up
from sayso.errors import UnsupportedRequestError
from sayso.runtime.calibration.file import Calibration, Fit, Matrix, joint_context, joint_question_hash, question_hash

T = TypeVar("T")


def sorted_text(question: Question, indent: int | None = None) -> str:
    """Returns a question as JSON that does not depend on the order of its options or of any object's keys."""
    fields = {"type": question.kind, "instructions": question.instructions, "options": question.options}
    # Keys from Python need not be strings, and could then not be sorted.
    return json.dumps(json.loads(json.dumps(fields)), sort_keys=True, indent=indent, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Match:
    """A fit, as it applies to one request's question."""

    fit: Fit
    # The weights of its head, if it is a learned fit.
    matrix: Matrix | None
    # The question as the model is to read it.
    question: Question
    # For each of the request's options, its position among the fitted ones. It is empty if they are in one order.
    order: tuple[int, ...] = ()

    def in_wire_order(self, items: Sequence[T]) -> tuple[T, ...]:
        return tuple(items[at] for at in self.order) if self.order and items else tuple(items)

    def logits(self, features: Sequence[float]) -> Sequence[float]:
        assert self.fit.head and self.matrix is not None
        logits = self.matrix @ numpy.asarray(features, numpy.float32) + numpy.asarray(self.fit.head.intercepts)
        return self.in_wire_order(logits.tolist())

    def verdict(self, probabilities: Sequence[float]) -> Verdict:
        threshold = self.fit.threshold
        act = max(probabilities) >= threshold.top if threshold else None
        return Verdict(self.fit.name, act, question_sha256=self.fit.question_sha256)


class ServedFits:
    """A calibration file in use. Fits are matched by wording, because some dialects give a question no name."""

    def __init__(self, file: Calibration, file_sha256: str) -> None:
        self.file, self.file_sha256 = file, file_sha256
        self._matrices = [fit.head.matrix() if fit.head else None for fit in file.fits]
        self._names = {fit.question for fit in file.fits if fit.question and not is_made_up(fit.question, fit.type)}
        # These three give a fit's position in the file. The first of several alike wins.
        self._by_wording: dict[str, int] = {}
        self._by_sorted_text: dict[str, int] = {}
        self._by_type: dict[str, int] = {}
        for at, fit in enumerate(file.fits):
            (self._by_wording if fit.question_sha256 else self._by_type).setdefault(fit.question_sha256 or fit.type, at)
            if fit.asked:
                self._by_sorted_text.setdefault(sorted_text(fit.asked.question("", fit.type)), at)

    @property
    def feature_counts(self) -> set[int]:
        """How many features the heads read. It is empty if no fit is learned."""
        return {matrix.shape[1] for matrix in self._matrices if matrix is not None}

    def match_jointly(self, questions: Sequence[Question]) -> list[Match | None]:
        """Matches for a model whose answers depend on the names and on each other.

        A question's own fit then holds only among the questions that it was fitted with.
        """
        context = self.joint_context(questions)
        return [self._learned(question) or self.match(question, context) for question in questions]

    def joint_context(self, questions: Sequence[Question]) -> str:
        """A learned question is not shown to the model, so it is neither bound to the others nor one of them."""
        return joint_context((each.name, question_hash(each)) for each in questions if not self._learned(each))

    def _learned(self, question: Question) -> Match | None:
        at = self._by_sorted_text.get(sorted_text(question)) if self._by_sorted_text else None
        return self.match(question) if at is not None and self.file.fits[at].head else None

    def match(self, question: Question, context: str | None = None) -> Match | None:
        at = None
        if self._by_wording:
            at = self._by_wording.get(
                joint_question_hash(question.name, question_hash(question), context)
                if context
                else question_hash(question)
            )
        if at is None and self._by_sorted_text and (at := self._by_sorted_text.get(sorted_text(question))) is not None:
            return self._reordered(at, question)
        is_reworded = at is None and question.name in self._names and not is_made_up(question.name, question.kind)
        # A choice that is too wide to be asked without a fit is refused for that, later.
        if is_reworded and len(question.options) <= MAX_OPTIONS:
            if context:
                raise UnsupportedRequestError(
                    f"Question {question.name!r} was fitted in another request, and this model's answers depend on all "
                    "of a request's questions. Send exactly those that were fitted together, with the same names, and "
                    "with the questions, their options and their keys in the same order. Or else fit them again."
                )
            raise UnsupportedRequestError(
                f"Question {question.name!r} was fitted with other instructions or options. Send those, give this "
                "one another name, or fit it again. sayso ask --diff shows how they differ."
            )
        if at is None and (at := self._by_type.get(question.kind)) is None:
            return None
        if len(self.file.fits[at].option_biases) not in (0, len(question.options)):
            raise UnsupportedRequestError(f"The calibration of question {question.name!r} is damaged. Fit it again.")
        return Match(self.file.fits[at], self._matrices[at], question)

    def _reordered(self, at: int, question: Question) -> Match:
        fit = self.file.fits[at]
        assert fit.asked
        exact = self.match(fit.asked.question(question.name, fit.type))
        assert exact
        positions = {option: position for position, option in enumerate(fit.asked.options)}
        order = tuple(positions[option] for option in question.options)
        return exact if list(order) == sorted(order) else dataclasses.replace(exact, order=order)
