"""Questions as hypotheses for an NLI classifier. It was trained on prose, and finds that nothing entails JSON."""

import json
import re
from collections.abc import Iterator

from sayso.core.decision import Content, Question

# The default of transformers' zero-shot-classification pipeline.
_TEMPLATE = "This example is {}."
# pydantic-ai sends these beside a question. They are no part of its claim, and a small model that finds the claim
# repeated in them says yes to every state.
_FRAMING = ("goal", "background", "context", "premise")
# A description of yes with this many words is a claim by itself.
_SENTENCE_WORDS = 3
# Such a key holds what an answer does not cover. In a hypothesis, that would count in the answer's favour.
_EXCLUSION = re.compile(
    r"(?:not|never)(?:[ _-]?(?:for|when|if))?|exclu(?:des?|ded|ding|sions?)|except(?:ions?)?|unless"
    r"|(?:counter|non|not)[ _-]?examples?",
    re.IGNORECASE,
)
# A field of such a name says nothing, so what is asked can only be in the framing.
_GENERIC_FIELDS = ("answer", "result", "value", "response", "output", "decision", "verdict")
# Where the words of a name such as `card_lost` or `cardLost` meet.
_WORD_BREAK = re.compile(r"_+|(?<=[a-z])(?=[A-Z][a-z])")


def option_texts(question: Question) -> list[str]:
    """Returns what a sentence encoder reads for each option, as if it were a state. It is empty if there is nothing.

    Only the options of a choice or a set have names that say anything.
    """
    has_names = question.kind in ("choice", "set")
    names = (_WORD_BREAK.sub(" ", name).strip() if has_names else "" for name in question.options)
    return [": ".join(filter(None, both)) for both in zip(names, map(_prose, question.options.values()), strict=True)]


def of_options(question: Question) -> list[str]:
    """Returns a hypothesis for each option of a choice or a score."""
    asked, field, option = _parts(question.instructions)
    meanings = {name: _prose(meaning) for name, meaning in question.options.items()}
    options = (
        meaning if question.kind == "score" else f"{name}: {meaning}" if meaning else name
        for name, meaning in meanings.items()
    )
    return [_offered(_joined(asked or field, option), each) for each in options]


def of_noul(question: Question) -> tuple[str, str]:
    """Returns the claim that means yes, and the one that means no. Either may be empty, but not both."""
    asked, field, option = _parts(question.instructions)
    yes, no = _prose(question.options["true"]), _prose(question.options["false"])
    if option:
        asked = _offered(asked or field, option)
    elif field and not (asked or yes):
        asked = _offered("", field.removeprefix("is ").removesuffix("."))
    elif not isinstance(question.instructions, str) and len(yes.split()) >= _SENTENCE_WORDS:
        # Such a description repeats the question. Strings keep both, because their fits were made so.
        asked = ""
    claim = " ".join(filter(None, (asked, yes)))
    return claim if claim or no else _offered("", "true"), no


def _offered(asked: str, option: str) -> str:
    if "{}" in asked:
        return asked.replace("{}", option, 1)
    return " ".join(filter(None, (asked, _TEMPLATE.format(option))))


def _parts(instructions: Content | None) -> tuple[str, str, str]:
    """Returns what is asked, the name of the field that it fills, and the one option that it asks about."""
    if not isinstance(instructions, dict) or not instructions.keys() & {"question", "field", "option"}:
        return _prose(instructions), "", ""
    rest = {key: value for key, value in instructions.items() if key not in _FRAMING}
    # Beside other keys, a field is something that the question refers to.
    field = _prose(rest.pop("field", None)) if rest.keys() <= {"question", "field", "option"} else ""
    question, option = _prose(rest.pop("question", None)), _prose(rest.pop("option", None))
    if not question and field.lower() in _GENERIC_FIELDS:
        question = _prose(instructions.get("goal") or instructions.get("background"))
    return _joined(question, _prose(rest)), field and re.sub("[_.]", " ", field) + ".", option


def _prose(content: Content | None) -> str:
    """Returns text as it is, and the values of an object or an array in a row."""
    return content if isinstance(content, str) else _joined(*_values(content))


def _values(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            if not _EXCLUSION.fullmatch(str(name)):
                yield from _values(item, str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _values(item, key)
    elif isinstance(value, str):
        yield value.strip()
    elif value is not None:
        # A number or a boolean says nothing without its key.
        yield f"{key} {json.dumps(value)}".strip()


def _joined(*texts: str) -> str:
    *first, last = [text for text in texts if text] or [""]
    return "".join(text + (" " if text[-1] in ".?!:" else ", ") for text in first) + last
