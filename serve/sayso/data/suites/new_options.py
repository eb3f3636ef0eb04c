"""Gives a choice the options that its feedback names, and brings its earlier wordings' rows along."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from sayso.core.decision import Question
from sayso.core.questions import parse_questions
from sayso.data.suites.suite import Notes
from sayso.data.tables import cells
from sayso.server.decision_log.lines import Label

# A longer label is more likely a remark than an option's name.
MAX_CHARACTERS = 100
_SHOWN = 12
# A question's name, and the hash of its wording.
_Key = tuple[str, str]


def _key(question: Question) -> _Key:
    return question.name, question.sha256


def _extends(wide: Question, narrow: Question) -> bool:
    """Says whether two choices differ only in that `wide` may have more options."""
    is_same = (wide.name, wide.instructions) == (narrow.name, narrow.instructions)
    return is_same and narrow.options.items() <= wide.options.items()


class NewOptions:
    """Give it every label through `option`, and then call `settle`. After that, `widened` gives the questions.

    Wordings are merged only if they are the tables' or have a fit. Others may list options for one request alone.
    """

    def __init__(self, of_tables: Iterable[Question]) -> None:
        self._lasting = {_key(question): question for question in of_tables if question.kind == "choice"}
        self._unknown: dict[_Key, tuple[Question, Counter[str]]] = {}
        self.changed: dict[_Key, Question] = {}

    def option(self, question: Question, label: Label, *, has_fit: bool) -> str:
        """Returns the option, old or new, that a choice's label names. Raises `ValueError` if it can name none."""
        if has_fit:
            self._lasting.setdefault(_key(question), question)
        try:
            return cells.option_reader(question)(label)
        except ValueError:
            if not isinstance(label, str):
                raise
            name = cells.label_text(label).strip()
            is_ambiguous = cells.unpunctuated(name) in map(cells.unpunctuated, question.options)
            if is_ambiguous or not name.isprintable() or not 0 < len(name) <= MAX_CHARACTERS:
                raise
        self._unknown.setdefault(_key(question), (question, Counter()))[1][name] += 1
        return name

    def settle(self, notes: Notes) -> None:
        widest_first = sorted(self._lasting.values(), key=lambda question: -len(question.options))
        widest = {key: question for key, (question, _) in self._unknown.items()}
        for key, question in self._lasting.items():
            widest[key] = next(wide for wide in widest_first if _extends(wide, question))
        labels: dict[_Key, Counter[str]] = defaultdict(Counter)
        for key, (_, counts) in self._unknown.items():
            labels[_key(widest[key])].update(counts)
        added: dict[tuple[str, str], int] = {}
        for key, wide in widest.items():
            new = _new_options(wide, labels[_key(wide)])
            added |= {(wide.name, option): count for option, count in new.items()}
            if _key(final := dataclasses.replace(wide, options=wide.options | dict.fromkeys(sorted(new)))) != key:
                self.changed[key] = final
        for (name, option), count in list(added.items())[:_SHOWN]:
            notes.warnings.append(
                f"Feedback adds the option {option!r} to {name!r}, and labels with it: {count:,}. "
                "If it is a mistake, send those requests' feedback again with the right label."
            )
        if len(added) > _SHOWN:
            notes.warnings.append(f"Further options that feedback adds: {len(added) - _SHOWN:,}.")
        for name in dict.fromkeys(key[0] for key, wide in widest.items() if _key(wide) != key):
            notes.warnings.append(f"Some wordings of {name!r} only lack options, so their rows join the widest one.")

    def widened(self, questions: dict[str, Any]) -> dict[str, Any]:
        """Takes and returns questions as a client writes them, each with its `label` if it has one."""
        found = dict(questions)
        for question in parse_questions(questions):
            if wide := self.changed.get(_key(question)):
                written = found[question.name] = questions[question.name] | {"criteria": wide.options}
                if "label" in written and written["label"] not in wide.options:
                    spelt = cells.unpunctuated(written["label"])
                    written["label"] = next(option for option in wide.options if cells.unpunctuated(option) == spelt)
        return found


def _new_options(question: Question, labels: Counter[str]) -> Counter[str]:
    """Counts the labels that the question lacks. Each is spelt as most of its feedback spells it."""
    names, new = {cells.unpunctuated(option): option for option in question.options}, Counter[str]()
    for label, count in labels.most_common():
        if (option := names.setdefault(cells.unpunctuated(label), label)) not in question.options:
            new[option] += count
    return new
