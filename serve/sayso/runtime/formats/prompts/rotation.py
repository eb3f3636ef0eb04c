"""Asking a choice several times with its options rotated, because untrained models favour some positions."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from sayso.core.decision import Question
from sayso.runtime.prompts import Prompt

T = TypeVar("T")


def shifts(question: Question, rotations: int) -> list[int]:
    """Returns evenly spaced shifts. Only a choice is rotated: a score's levels are ordered, and a noul has no list."""
    options = len(question.options)
    count = min(rotations, options) if question.kind == "choice" else 1
    return [turn * options // count for turn in range(count)]


def rotated(question: Question, shift: int) -> Question:
    return dataclasses.replace(question, options=dict(_turned(list(question.options.items()), shift)))


def in_wire_order(prompt: Prompt, shift: int) -> Prompt:
    """Returns a rotated question's prompt with its labels back in the order of the request's options."""
    return dataclasses.replace(prompt, labels=tuple(_turned(prompt.labels, -shift)))


def _turned(items: Sequence[T], shift: int) -> list[T]:
    return [*items[shift:], *items[:shift]]
