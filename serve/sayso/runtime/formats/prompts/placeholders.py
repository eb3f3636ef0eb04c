"""Where a request's images stand in its text."""

import dataclasses
import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sayso.core import images
from sayso.core.decision import Question, Request, as_text
from sayso.errors import TooLongError, UnsupportedRequestError
from sayso.runtime.checkpoint import Weights
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer
from sayso.runtime.prompts import Images

MAX_MENTIONS = 10_000


class Gallery:
    """Holds a request's pictures. Each has a random marker, which no client can write and JSON does not escape."""

    def __init__(self, request: Request, weights: Weights, tokenizer: PromptTokenizer) -> None:
        assert weights.processor
        self.processor, self._limit, self._tokenizer = weights.processor, weights.context_limit, tokenizer
        # What stands for an image in a prompt that has no chat template.
        self.inline_marker = str(self.processor.inline_marker)
        stem = secrets.token_hex(16)
        self.pattern = re.compile(rf"<{stem}:\d+>")
        self.images = {f"<{stem}:{index}>": image for index, image in enumerate(request.images)}
        self.mentions: Counter[str] = Counter()
        distinct = {image.digest: image for image in request.images}
        self._pictures = {digest: images.decode(image) for digest, image in distinct.items()}

    @property
    def unmentioned(self) -> list[str]:
        """Returns the markers of the images that no text mentions. These images open the state."""
        return [marker for marker in self.images if not self.mentions[marker]]

    def at_each_mention(self, request: Request) -> list[str]:
        """Returns the markers for a format that shows an image again wherever the state mentions it, and only there."""
        for question in request.questions:
            if self.pattern.search(repr((question.instructions, question.options))):
                raise UnsupportedRequestError(
                    f"Question {question.name!r} has an image, and this model's prompt holds images only in the state."
                )
        markers = [*self.unmentioned, *self.pattern.findall(as_text(request.state))]
        if len(markers) > (limit := self.processor.max_images):
            raise UnsupportedRequestError(
                f"This model reads an image at each mention. The state has {len(markers)}, and the limit is {limit}."
            )
        return markers

    def pictures(self, markers: Sequence[str]) -> list[Any]:
        """Raises if they cannot fit in one prompt, before the processor takes seconds and a gigabyte for each."""
        pictures = [self._pictures[self.images[marker].digest] for marker in markers]
        if (tokens := self.processor.fewest_tokens(pictures)) >= self._limit:
            raise TooLongError(
                f"The images need {tokens} tokens, but this model's maximum context length is {self._limit}. "
                "Send fewer or smaller ones."
            )
        return pictures

    def expand(self, markers: Sequence[str], text: str, opening: Sequence[int] = ()) -> Images:
        """Returns the start of a prompt: `opening`, and then trusted `text`, which has a place for each image."""
        bare, tokens = self._tokenizer.encode_trusted(text), self.processor.expand(text, self.pictures(markers))
        return self.prompt_start(markers, text, [*opening, *bare], [*opening, *tokens])

    def prompt_start(self, markers: Sequence[str], text: str, bare: list[int], tokens: list[int]) -> Images:
        digests = tuple(self.images[marker].digest for marker in markers)
        key = hashlib.blake2b(b"".join(digests), digest_size=16).digest()
        return Images(key, digests, self.pictures(markers), text, bare, tokens)

    def marked(self, request: Request) -> Request:
        """Puts a marker in each placeholder's place."""
        markers = {image.placeholder: marker for marker, image in self.images.items() if image.placeholder}
        if not markers:
            return request
        placeholders = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))

        def mention(match: re.Match[str]) -> str:
            self.mentions[markers[match[0]]] += 1
            if self.mentions.total() > MAX_MENTIONS:
                raise UnsupportedRequestError(
                    f"The assets' placeholders appear over {MAX_MENTIONS:,} times. Give them rarer names."
                )
            return markers[match[0]]

        def mark(value: Any) -> Any:
            if isinstance(value, str):
                return placeholders.sub(mention, value)
            if isinstance(value, dict):
                return {mark(key): mark(item) for key, item in value.items()}
            return list(map(mark, value)) if isinstance(value, list | tuple) else value

        def mark_question(question: Question) -> Question:
            # The client names a choice's options, but not those of a noul or a score.
            options = {mark(k) if question.kind == "choice" else k: mark(v) for k, v in question.options.items()}
            return dataclasses.replace(question, instructions=mark(question.instructions), options=options)

        questions = tuple(map(mark_question, request.questions))
        return dataclasses.replace(request, state=mark(request.state), questions=questions)


def numbered(text: str, markers: Sequence[str]) -> str:
    """Names each image by its number, for a format whose images all stand before the state."""
    for number, marker in enumerate(markers, 1):
        text = text.replace(marker, f"[image {number}]")
    return text
