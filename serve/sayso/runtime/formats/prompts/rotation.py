"""Asking a choice several times with its options rotated, because untrained models favour some positions."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from sayso.core.decision import Question
from sayso.runtime.formats.plan import Plan

T = TypeVar("T")


def shifts(question: Question, rotations: int) -> list[int]:
    """Returns evenly spaced shifts. Only a choice is rotated: a score's levels are ordered, and a noul has no list."""
    options = len(question.options)
    count = min(rotations, options) if question.kind == "choice" else 1
    return [turn * options // count for turn in range(count)]


def rotated(questions: Sequence[Question], rotations: int) -> tuple[Question, ...]:
    return tuple(
        dataclasses.replace(question, options=dict(_turned(list(question.options.items()), shift)))
        for question in questions
        for shift in shifts(question, rotations)
    )


def gathered(questions: Sequence[Question], plans: list[Plan], rotations: int) -> list[Plan]:
    """Joins the plans of each question's rotations, with their labels back in the order of the request's options."""
    written, joined = iter(plans), []
    for question in questions:
        turns = list(zip(shifts(question, rotations), written, strict=False))
        prompts = [
            dataclasses.replace(p, labels=tuple(_turned(p.labels, -by))) for by, each in turns for p in each.prompts
        ]
        joined.append(Plan(prompts, turns[0][1].scale))
    return joined


def _turned(items: Sequence[T], shift: int) -> list[T]:
    return [*items[shift:], *items[:shift]]
