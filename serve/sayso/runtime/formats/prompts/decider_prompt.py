"""The prompt of Mapika's decider, token for token as its makers' package builds it."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sayso.core.decision import Content, Kind, Question, Request, as_text
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint.processor import Processor
from sayso.runtime.formats.planner import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import JSON_CLOSING_TOKENS, Cut, PromptTokenizer, check_total
from sayso.runtime.prompts import Images, Prefix, Prompt

CUT = Cut("Context:\n", "\n\nQuestion", ": ")
# Up to ten options are tokenized with their question. More are tokenized apart, so that each code stays one token.
LETTERS = "ABCDEFGHIJ"

_DEFAULT_INSTRUCTIONS = "Which answer fits the context?"
_ANSWER = "\nAnswer: ("
_INDEXED_FROM = 8
_LEVEL_NUMBER = re.compile(r"\A\s*-?\d+\s*:\s*")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeciderWriter:
    tokenizer: PromptTokenizer
    labels: tuple[int, ...]
    # This gives a prompt's temperature from its question's type and its number of options.
    temperature: Callable[[Kind, int], float]
    isolated_levels: bool
    # Early releases took the words "none of the above" as a cue to choose them.
    neutralize_none: bool
    # In the chat layout, the template's tokens before and after the user's turn.
    chat: tuple[list[int], list[int]] | None = None
    processor: Processor | None = None

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        state, images = as_text(_indexed(request.state)), None
        if gallery:
            state, images = self._with_images(state, request.questions, gallery)
        [context] = self.tokenizer.encode_user_text([CUT.opening + state])
        context = [*(images.tokens if images else ()), *(self.chat[0] if self.chat else ()), *context]
        shared = max(0, len(context) - (0 if isinstance(request.state, str) else JSON_CLOSING_TOKENS))
        prefix, rest = Prefix(context[:shared], images), context[shared:]
        plans, total = [], 0
        for question in request.questions:
            isolated = self.isolated_levels and question.kind == "score"
            rows = _level_rows(question) if isolated else [(_instructions(question), _options(question))]
            prompts = [Prompt(prefix, rest + self._ids(*row), self.labels[: len(row[1])]) for row in rows]
            check_total(total := total + sum(len(prompt.suffix) for prompt in prompts))
            temperature = self.temperature(question.kind, len(rows[0][1]))
            plans.append(Plan(prompts, Scale(1.0, isolated=temperature) if isolated else Scale(temperature)))
        return plans

    def _with_images(self, state: str, questions: Sequence[Question], gallery: Gallery) -> tuple[str, Images]:
        """Each mention is an image before the whole prompt, and the state names it in words."""
        assert self.processor
        for question in questions:
            gallery.refuse_in(question)
        markers = gallery.at_each_mention(state, self.processor.max_images)
        numbers = itertools.count(len(gallery.unmentioned) + 1)
        state = gallery.pattern.sub(lambda _: f"image {next(numbers)}" if len(markers) > 1 else "the image", state)
        text = str(self.processor.inline_marker) * len(markers)
        tokens = self.processor.expand(text, gallery.pictures(markers))
        return state, gallery.prompt_start(markers, text, self.tokenizer.encode_trusted(text), tokens)

    def _ids(self, asked: str, options: list[str]) -> list[int]:
        head = f"{CUT.joint}{CUT.after_joint}{asked}\nOptions:"
        if self.neutralize_none:
            options = ["not listed here" if _says_none(option) else option for option in options]
        if len(options) <= len(LETTERS):
            lines = "".join(f"\n({letter}) {option}" for letter, option in zip(LETTERS, options, strict=False))
            if not self.chat:
                return self.tokenizer.encode_user_text([head + lines + _ANSWER])[0]
            ids = list(itertools.chain(*self.tokenizer.encode_user_text([head, lines])))
        else:
            ids, bracket, *texts = self.tokenizer.encode_user_text([head, "\n(", *(f") {o}" for o in options)])
            for label, text in zip(self.labels, texts, strict=False):
                ids += [*bracket, label, *text]
        [answer] = self.tokenizer.encode_user_text([_ANSWER.lstrip() if self.chat else _ANSWER])
        return [*ids, *(self.chat[1] if self.chat else ()), *answer]


def _indexed(value: Any) -> Any:
    """Writes each element's position into long arrays, so that the model need not count."""
    if isinstance(value, dict):
        return {key: _indexed(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = list(map(_indexed, value))
    if len(items) < _INDEXED_FROM:
        return items
    return [{"_index": at} | (item if isinstance(item, dict) else {"value": item}) for at, item in enumerate(items)]


def _text(content: Content | None) -> str:
    return "" if content is None else as_text(content)


def _instructions(question: Question) -> str:
    return _text(question.instructions) or _DEFAULT_INSTRUCTIONS


def _options(question: Question) -> list[str]:
    names = ("no", "yes") if question.kind == "noul" else question.options
    described = zip(names, map(_text, question.options.values()), strict=True)
    return [f"{name}: {text}" if text or question.kind == "score" else name for name, text in described]


def _level_rows(question: Question) -> list[tuple[str, list[str]]]:
    asked, levels = _instructions(question), (_LEVEL_NUMBER.sub("", _text(x)) for x in question.options.values())
    return [(f"{asked}\nProposed answer: {level}\nDoes the proposed answer fit?", ["no", "yes"]) for level in levels]


def _says_none(option: str) -> bool:
    words = option.strip().lower()
    return words.startswith("none of the above") or words in ("none", "n/a", "none of these")
