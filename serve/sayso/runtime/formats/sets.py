"""Asking a set as one noul for each of its options, so that no family and no engine needs to know of sets."""

import itertools
from collections.abc import Sequence

from sayso.core.decision import MAX_QUESTION_CHARACTERS, MAX_QUESTIONS, Content, Question
from sayso.errors import TooLongError, UnsupportedRequestError
from sayso.runtime.formats.plan import EACH_ALONE, Plan

_GOAL = "Does this option apply?"


def nouls(question: Question) -> list[Question]:
    """A set's calibration is right only for this wording, and the hash of a model's prompts does not cover it."""
    asked = {"question": question.instructions} if question.instructions else {}
    return [
        Question(
            f"{question.name}.{name}",
            "noul",
            {**asked, "option": _option(name, description), "goal": _GOAL},
            {"false": None, "true": None},
        )
        for name, description in question.options.items()
    ]


def _option(name: str, description: Content | None) -> Content:
    if not description:
        return name
    return f"{name}: {description}" if isinstance(description, str) else [name, description]


def expanded(questions: Sequence[Question]) -> tuple[Question, ...]:
    """Puts each set's nouls in its place."""
    if (count := sum(question.count for question in questions)) > MAX_QUESTIONS:
        raise UnsupportedRequestError(
            f"A request has at most {MAX_QUESTIONS} questions, and each option of a set counts as one. "
            f"This one has {count}."
        )
    if (size := sum(question.size for question in questions if question.kind == "set")) > MAX_QUESTION_CHARACTERS:
        raise TooLongError(
            f"A set's instructions are read for each of its options. That makes about {size} characters, and the limit "
            f"is {MAX_QUESTION_CHARACTERS}, far over the model's maximum context length. Shorten them."
        )
    return tuple(each for q in questions for each in (nouls(q) if q.kind == "set" else [q]))


def gathered(questions: Sequence[Question], plans: list[Plan]) -> list[Plan]:
    """Joins the plans of each set's nouls. Any plans after those of the questions stay at the end."""
    rest = iter(plans)
    own = [joined(tuple(itertools.islice(rest, q.count))) if q.kind == "set" else next(rest) for q in questions]
    return [*own, *rest]


def joined(parts: tuple[Plan, ...]) -> Plan:
    return Plan([prompt for part in parts for prompt in part.prompts], EACH_ALONE, parts=parts)
