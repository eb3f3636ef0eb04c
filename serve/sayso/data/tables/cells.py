"""Reads a question file, and turns a row's cells into a state and a label."""

import ast
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sayso.core import documents
from sayso.core.decision import Content, Question, as_text
from sayso.core.questions import Query, QuestionsOrNames, validate
from sayso.data.tables.header import fold
from sayso.data.tables.table import Row
from sayso.errors import DataError, InvalidRequestError

# The fields of a request that a question file may have beside its questions. None of them changes a question.
_REQUEST_FIELDS = ("questions", "state", "model", "prompt_cache_key")
_QUESTION_FIELDS = ("type", "instructions", "criteria")
# A list in a text cell, as JSON, Python or NumPy writes it, and as Label Studio wraps it.
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_ITEM = re.compile(rf"{_QUOTED.pattern}|-?\d++(?:\.\d*+)?")
_LIST = re.compile(rf"""(?:\{{["']choices["']: ?)?(\[\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+\])\}}?""")
# Python's sets and tuples, R's vectors, and lists of NumPy's strings. Numbers in such brackets are more likely a range.
_TEXTS = rf"(?:(?:{_QUOTED.pattern}|np\.str_\((?:{_QUOTED.pattern})\))[,\s]*+)++"
_COLLECTION = re.compile(rf"c?\({_TEXTS}\)|\{{{_TEXTS}\}}|\[{_TEXTS}\]|(?:set)?\(\)|character\(0\)")
# Signs that set labels apart, as in C++, A- or 1.5, are not among these.
_OPENING, _CLOSING = "\"'‘“«([¿¡ ", "\"'’”»)].,;:!?。、 "  # noqa: RUF001
# Its brackets say whether it holds its ends.
_RANGE = re.compile(r"[(\[].*\d.*[)\]]")
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[-–_./,:;'’ ]+(?=[^\W\d_])")  # noqa: RUF001
_TRUTHS = {
    **dict.fromkeys(("yes", "y", "true", "t", "1"), True),
    **dict.fromkeys(("no", "n", "false", "f", "0"), False),
}
# A right answer: an option's name, or for a set the sorted names of its options.
Label = str | tuple[str, ...]
QuestionSource = str | os.PathLike[str] | Mapping[str, Any]


class _WithNames(Query):
    questions: QuestionsOrNames


def unchecked(given: QuestionSource) -> Any:
    """Returns questions by name. A file holds a request, a map of questions, or one question named after it."""
    if not isinstance(given, str | os.PathLike):
        return given
    with documents.named(path := Path(given)):
        value = documents.parse(path.read_bytes(), path)
    if isinstance(value, dict) and isinstance(value.get("questions"), dict) and not _is_question(value["questions"]):
        if unknown := next((key for key in value if key not in _REQUEST_FIELDS), None):
            raise DataError(f"{path}: the key {unknown[:80]!r} has no meaning in a question file.")
        value = value["questions"]
    elif isinstance(value, dict) and (_is_question(value) or not any(map(_is_question, value.values()))):
        is_one = any(key in _QUESTION_FIELDS and not isinstance(each, dict) for key, each in value.items())
        value = {path.stem: value} if is_one else value
    return value


def checked(questions: Any, where: object, *, with_names: bool = False) -> dict[str, Any]:
    """Returns the questions as a suite stores them. `with_names` allows saved ones. An error starts with `where`."""
    try:
        query = validate(_WithNames if with_names else Query, {"state": "", "questions": questions}, extra="forbid")
    except InvalidRequestError as error:
        raise DataError(f"{where}: {error}.") from None
    return {
        name: each if isinstance(each, str) else each.model_dump(exclude_defaults=True) | {"type": each.type}
        for name, each in query.questions.items()
    }


def named_or_written(given: QuestionSource) -> dict[str, Any]:
    """Takes questions by name, their file, or a saved question's name, which has neither a suffix nor a folder."""
    if isinstance(given, Mapping):
        return checked(given, "The questions", with_names=True)
    is_name = (name := os.fspath(given)) == Path(name).stem and not Path(name).is_file()
    return checked({name: name} if is_name else unchecked(name), name, with_names=True)


def _is_question(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def state(row: Row, columns: Sequence[str]) -> Content:
    """Returns one column's cell, or an object of several. Raises `ValueError` if the row has no state."""
    if row.problem:
        raise ValueError(row.problem)
    cells = {name: cell.strip() if isinstance(cell := row.cells[name], str) else cell for name in columns}
    if all(cell in (None, "") for cell in cells.values()):
        raise ValueError(f"{' and '.join(map(repr, columns))} {'are' if len(columns) > 1 else 'is'} empty")
    value = cells if len(columns) > 1 else cells[columns[0]]
    return value if isinstance(value, str | dict | list) else json.dumps(value)


def label_reader(question: Question) -> Callable[[Any], Label]:
    """Returns a function from a cell to the question's right answer. It raises `ValueError` rather than guess."""
    read = option_reader(question)
    return set_reader(question, read) if question.kind == "set" else read


def set_reader(question: Question, read: Callable[[Any], str], separator: str | None = None) -> Callable[[Any], Label]:
    """`read` gives the option that one label names."""

    def read_all(cell: Any) -> Label:
        # An option may itself look like several.
        texts = [cell] if cell_text(cell) in question.options and cell else label_texts(cell, separator)
        return tuple(sorted(set(map(read, texts))))

    return read_all


def option_reader(question: Question) -> Callable[[Any], str]:
    """Returns a function from a cell to the one option that it names."""
    names = list(question.options)
    texts = [as_text(level or "") for level in question.options.values()] if question.kind == "score" else names
    # If a score's levels start with numbers, such as "1 star", 1 cannot also mean the second of them.
    by_position = question.kind == "score" and not any(plain(text)[:1].isdecimal() for text in texts)
    keys = [{plain(text)} for text in texts]
    if question.kind == "score":
        for name, text, spellings in zip(names, texts, keys, strict=True):
            spellings.update([name] if by_position else re.findall(r"^\d+\b(?![.,]\d)", plain(text)))
    if {_TRUTHS.get(plain(text)) for text in texts} == {True, False} and question.kind != "score":
        keys = [{word for word, truth in _TRUTHS.items() if truth == _TRUTHS[plain(text)]} for text in texts]
    by_text: dict[str, list[str]] = defaultdict(list)
    by_key: dict[str, list[str]] = defaultdict(list)
    by_words: dict[str, list[str]] = defaultdict(list)
    for name, text, spellings in zip(names, texts, keys, strict=True):
        by_text[text].append(name)
        if question.kind in ("choice", "set"):
            by_words[unpunctuated(text)].append(name)
        for key in spellings:
            by_key[key].append(name)

    def read(cell: Any) -> str:
        # An option may itself look like a list.
        text = written if (written := cell_text(cell)) in by_text else label_text(cell)
        found = by_text.get(text) or by_key.get(plain(text)) or by_words.get(unpunctuated(text), [])
        if len(found) == 1:
            return found[0]
        if not plain(text):
            raise ValueError("the label is empty")
        known = ", ".join(repr(text[:30]) for text in texts[:12]) + (", ..." if len(texts) > 12 else "")
        known = "yes, no, true, false, 1, 0" if question.kind == "noul" else known
        if by_position:
            known += f", or a level's number from 0 to {len(names) - 1}"
        raise ValueError(f"the label {text[:80]!r} is {'more than one' if found else 'none'} of {known}")

    return read


def cell_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell)


def as_list(cell: Any) -> list[Any] | None:
    """Returns the items of a cell that holds a list, also if it was saved as text."""
    match cell:
        case list(items) | {"choices": list(items)}:
            return items
        case str() if found := _LIST.fullmatch(cell.strip()):
            return _parsed(_ITEM.findall(found[1]))
        case str() if _COLLECTION.fullmatch(cell.strip()):
            return _parsed(_QUOTED.findall(cell))
    return None


def _parsed(items: Sequence[str]) -> list[Any] | None:
    try:
        return [json.loads(item) if item[0] == '"' else ast.literal_eval(item) for item in items]
    except (ValueError, SyntaxError):
        return None


def label_text(cell: Any) -> str:
    """Returns a cell's one label, which may stand in a list. Raises `ValueError` if it holds anything more."""
    if (items := as_list(cell)) is not None:
        labels = [text for item in items if (text := label_text(item))]
        # Several people may have given the same word. Equal numbers are more likely a vector, such as [0, 0].
        if len(set(labels) if all(isinstance(item, str) for item in items) else labels) > 1:
            raise ValueError(f"it has several labels, {cell_text(cell)[:80]}, and only a set may have several")
        return labels[0] if labels else ""
    if isinstance(cell, dict) or (isinstance(cell, str) and re.match(r"""\[?\{["'].*["']: ?""", cell[:200])):
        raise ValueError(f"the label is an object, {cell_text(cell)[:80]}. It should be an option's name")
    return cell_text(cell)


def label_texts(cell: Any, separator: str | None = None) -> list[str]:
    """Returns all of a cell's labels, which stand in a list or between separators. Raises `ValueError` if unclear."""
    if (items := as_list(cell)) is None:
        text = label_text(cell).strip()
        items = _divided(text, separator) if separator else [text]
    elif items and all(isinstance(item, list | dict) and as_list(item) is not None for item in items):
        # Each of several people has given a list.
        first, *others = map(label_texts, items)
        if any(set(other) != set(first) for other in others):
            raise ValueError(f"it has several lists of labels that differ, {cell_text(cell)[:80]}. Keep one")
        return first
    elif all(isinstance(item, int | float) for item in items) and len({n for n in items if n % 1 == 0}) < len(items):
        raise ValueError(f"it has several labels as a vector, {cell_text(cell)[:80]}. List their names instead")
    return [text for item in items if (text := label_text(item).strip())]


def _divided(text: str, separator: str) -> list[str]:
    """PostgreSQL writes an array as {a,"b c"}, and Spark as [a, b c]."""
    if text[:1] + text[-1:] not in ("{}", "[]"):
        return text.split(separator)
    items = re.findall(
        rf'\s*+"([^"]*+)"|((?:(?!{re.escape(separator)}).)++)|{re.escape(separator)}', text[1:-1], re.DOTALL
    )
    return [quoted or bare for quoted, bare in items]


def members(label: Label) -> tuple[str, ...]:
    """Returns the options that a label names."""
    return (label,) if isinstance(label, str) else label


def shown(label: Label) -> str:
    return label if isinstance(label, str) else f"[{', '.join(label)}]"


def unpunctuated(text: str) -> str:
    """Returns what labels share that differ only in punctuation, such as "card lost" and "Card-lost."."""
    if _RANGE.fullmatch(plain(text)):
        return plain(text)
    return _BETWEEN_LETTERS.sub("", plain(text).lstrip(_OPENING).rstrip(_CLOSING)) or plain(text)


def plain(text: str) -> str:
    """Returns what all spellings of a label share. pandas writes a column of integers that has a gap as 1.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", fold(text))
