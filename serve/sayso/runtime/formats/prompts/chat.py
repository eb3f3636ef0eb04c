"""Prompts in a model's chat template: a system message, then a user message of images, the state and a question."""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from PIL import Image

from sayso.core.decision import Question, Request, as_text
from sayso.errors import one_line
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint.processor import Processor
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery, numbered
from sayso.runtime.formats.prompts.tokenizer import (
    Cut,
    Part,
    PromptTokenizer,
    check_total,
    load_tokenizer,
    prepend_images,
)
from sayso.runtime.prompts import Images, Prompt

# Without it, a chat model would reply to the state itself.
QUESTION_FIRST_ENDING = "\n\nNow answer the question about this state."
# Some templates print today's date, which would make replicas disagree. transformers passes them no function of ours,
# so a macro stands in for its own.
_DATE = {f"%{code}": date(2026, 1, 1).strftime(f"%{code}") for code in "aAbBcCdDeFgGhHIjmMnprRStTuUVwWxXyYzZ%"}
_DATE |= {f"%-{code[1]}": text.lstrip("0 ") or "0" for code, text in _DATE.items()}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, text in " + repr(_DATE) + ".items() %}{% set date.text = date.text.replace(code, text) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_PROCESSOR_TEMPLATE = "chat_template.json"
_STATE, _QUESTION = "A probe.", "Is it one?"


def render_chat(original: Any, messages: list[dict[str, Any]], chat_template: str | None = None, **more: Any) -> str:
    """Returns the text of a chat up to the model's answer, with thinking off. `more` are the template's variables."""
    template = _FIXED_DATE + original.get_chat_template(chat_template)
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    return str(original.apply_chat_template(messages, chat_template=template, **options, **more))


class ChatTokenizer(PromptTokenizer):
    """Tokenizes inside a chat template. Unless `exact` is set, the system text may move into the user message."""

    cut = Cut("State:\n", "\n\nQuestion", ":\n")

    def __init__(self, source: Source, system: str, *, exact: bool) -> None:
        self._source, self._system, self._exact = source, system, exact
        # Images stand directly before this word.
        self._first_word = self.cut.opening.partition(":")[0]
        self._original = original = load_tokenizer(source)
        if (source.folder / _PROCESSOR_TEMPLATE).is_file():
            original.chat_template = source.read_json(_PROCESSOR_TEMPLATE).get("chat_template")
        if not original.chat_template:
            raise source.refuse("tokenizer_config.json", "there is no chat_template, so this is not a chat model")
        before, after = self._around(0)
        super().__init__(original, self.cut, before, after)
        self.before_state = self.encode_trusted(before + self._first_word)
        [(prefix, suffix)] = self.encode(_STATE, [_QUESTION])
        if prefix.tokens + suffix != self.encode_trusted(self._render(self.message(_STATE, _QUESTION), 0)):
            raise source.refuse("chat template", "cannot be tokenized with the user's text kept apart from it")

    def message(self, state: str, question: str) -> str:
        """Returns the user's message as text."""
        return self.cut.opening + state + self.cut.joint + self.cut.after_joint + question

    def opening(self, images: int) -> str:
        """Returns the text before the message's first colon, in a prompt with this many images."""
        return self._around(images)[0] + self._first_word

    def check_images(self, processor: Processor) -> None:
        """Compares a prompt that is put together here with the processor's own."""
        pictures = [Image.new("RGB", (64, 64))]
        images = Images(b"", (), pictures, "", [], processor.expand(self.opening(1), pictures))
        [(prefix, suffix)] = prepend_images(images, self.encode(_STATE, [_QUESTION]), self.before_state)
        if prefix.tokens + suffix != processor.expand(self._render(self.message(_STATE, _QUESTION), 1), pictures):
            raise ValueError("its images cannot be tokenized apart from the user's text.")

    def _around(self, images: int) -> tuple[str, str]:
        slot = f"{self.cut.opening}{secrets.token_hex(16)}."
        before, found, after = self._render(slot, images).partition(slot)
        if not found or slot in after:
            raise self._source.refuse("chat template", "does not write the user's message once, unchanged")
        return before, after

    def _render(self, user: str, images: int) -> str:
        def parts(*texts: str | None) -> list[dict[str, str]]:
            return [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]

        system, shown = self._system, [None] * images
        # Some vision models' templates take only lists of parts.
        forms: list[tuple[Any, Any]] = [
            (system, parts(*shown, user) if images else user),
            (parts(system), parts(*shown, user)),
        ]
        if not self._exact:
            forms += [] if images else [(None, f"{system}\n\n{user}")]
            forms.append((None, parts(f"{system}\n\n", *shown, user)))
        reasons = []
        for system_content, user_content in forms:
            messages = [{"role": "system", "content": system_content}] if system_content else []
            try:
                text = render_chat(self._original, [*messages, {"role": "user", "content": user_content}])
            except Exception as error:
                reasons.append(one_line(error))
                continue
            # A template that expects strings may print a list as Python does.
            if system in text and "{'type': " not in text:
                return text
            reasons.append("it leaves the system message out")
        raise self._source.refuse("chat template", f"cannot be rendered ({reasons[0]})")


class QuestionFirstTokenizer(ChatTokenizer):
    """Writes the question before the state, so that the question is the prefix that prompts share."""

    cut = Cut("Question:\n", "\n\nState", ":\n")

    def message(self, state: str, question: str) -> str:
        return super().message(question, state + QUESTION_FIRST_ENDING)

    def encode(
        self, state: str, questions: Sequence[str], *, is_json: bool = False, opening: str | None = None
    ) -> list[Part]:
        parts, total = [], 0
        with self.remembering() as tokenizer:
            for question in questions:
                [(prefix, suffix)] = ChatTokenizer.encode(tokenizer, question, [state + QUESTION_FIRST_ENDING])
                check_total(total := total + len(prefix.tokens) + len(suffix))
                parts.append((prefix, suffix))
        return parts


@dataclass(frozen=True, slots=True)
class Wording:
    """One question as the model reads it."""

    text: str
    labels: tuple[int, ...]


class Chat(Family):
    """A family that asks each question in the chat template, and reads the answer's first token."""

    tokenizer: ChatTokenizer
    temperature: float
    empty_state = ""

    @abstractmethod
    def word(self, question: Question) -> Wording: ...

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        state, is_json = as_text(request.state) or self.empty_state, not isinstance(request.state, str)
        wordings = [self.word(question) for question in request.questions]
        texts = [wording.text for wording in wordings]
        if gallery:
            parts = self._with_images(state, texts, is_json, gallery)
        else:
            parts = self.tokenizer.encode(state, texts, is_json=is_json)
        scale = Scale(self.temperature)
        return [Plan([Prompt(*part, w.labels)], scale) for part, w in zip(parts, wordings, strict=True)]

    def _with_images(self, state: str, texts: list[str], is_json: bool, gallery: Gallery) -> list[Part]:
        """A prompt opens with the state's images and then its own question's, and its text names them by number."""
        shared = [*gallery.unmentioned, *gallery.pattern.findall(state)]
        groups: dict[tuple[str, ...], list[int]] = {}
        for index, text in enumerate(texts):
            groups.setdefault(tuple(dict.fromkeys([*shared, *gallery.pattern.findall(text)])), []).append(index)

        parts: dict[int, Part] = {}
        total = 0
        for markers, indices in groups.items():
            named = [numbered(text, markers) for text in (state, *(texts[index] for index in indices))]
            encoded = self.tokenizer.encode(named[0], named[1:], is_json=is_json)
            if markers:
                images = gallery.expand(markers, self.tokenizer.opening(len(markers)))
                # Each prefix is about to get a copy of the images' tokens.
                check_total(total + len(images.tokens) * len({prefix for prefix, _ in encoded}))
                encoded = prepend_images(images, encoded, self.tokenizer.before_state)
            check_total(total := total + sum(len(prefix.tokens) for prefix in {prefix for prefix, _ in encoded}))
            parts.update(zip(indices, encoded, strict=True))
        return [parts[index] for index in range(len(texts))]
