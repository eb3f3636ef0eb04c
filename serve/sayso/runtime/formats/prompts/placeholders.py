"""Where a request's images stand in its text."""

import dataclasses
import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from sayso.core import images
from sayso.core.decision import Question, Request
from sayso.errors import UnsupportedRequestError
from sayso.runtime.prompts import Images

MAX_MENTIONS = 10_000


class Gallery:
    """Holds a request's pictures. Each has a random marker, which no client can write and JSON does not escape."""

    def __init__(self, request: Request, check_fits: Callable[[list[Any]], None]) -> None:
        self._check_fits = check_fits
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

    def at_each_mention(self, state: str, limit: int) -> list[str]:
        """Returns the markers for a format that shows an image again wherever the state mentions it."""
        if len(markers := [*self.unmentioned, *self.pattern.findall(state)]) > limit:
            raise UnsupportedRequestError(
                f"This model reads an image at each mention. The state has {len(markers)}, and the limit is {limit}."
            )
        return markers

    def refuse_in(self, question: Question) -> None:
        if self.pattern.search(repr((question.instructions, question.options))):
            raise UnsupportedRequestError(
                f"Question {question.name!r} has an image, and this model's prompt holds images only in the state."
            )

    def pictures(self, markers: Sequence[str]) -> list[Any]:
        """Returns one prompt's pictures, or raises if they cannot fit in the context."""
        self._check_fits(pictures := [self._pictures[self.images[marker].digest] for marker in markers])
        return pictures

    def prompt_start(self, markers: Sequence[str], text: str, bare: list[int], tokens: list[int]) -> Images:
        digests = tuple(self.images[marker].digest for marker in markers)
        key = hashlib.blake2b(b"".join(digests), digest_size=16).digest()
        return Images(key, digests, self.pictures(markers), text, bare, tokens)


def numbered(text: str, markers: Sequence[str]) -> str:
    """Names each image by its number, for a format whose images all stand before the state."""
    for number, marker in enumerate(markers, 1):
        text = text.replace(marker, f"[image {number}]")
    return text


def mark(request: Request, check_fits: Callable[[list[Any]], None]) -> tuple[Request, Gallery]:
    """Decodes the images, and puts a marker in each placeholder's place."""
    gallery = Gallery(request, check_fits)
    markers = {image.placeholder: marker for marker, image in gallery.images.items() if image.placeholder}
    if not markers:
        return request, gallery
    placeholders = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))

    def mention(match: re.Match[str]) -> str:
        gallery.mentions[markers[match[0]]] += 1
        if gallery.mentions.total() > MAX_MENTIONS:
            raise UnsupportedRequestError(
                f"The assets' placeholders appear over {MAX_MENTIONS:,} times. Give them rarer names."
            )
        return markers[match[0]]

    def marked(value: Any) -> Any:
        if isinstance(value, str):
            return placeholders.sub(mention, value)
        if isinstance(value, dict):
            return {marked(key): marked(item) for key, item in value.items()}
        return list(map(marked, value)) if isinstance(value, list | tuple) else value

    def marked_question(question: Question) -> Question:
        # The client names a choice's options, but not those of a noul or a score.
        options = {marked(k) if question.kind == "choice" else k: marked(v) for k, v in question.options.items()}
        return dataclasses.replace(question, instructions=marked(question.instructions), options=options)

    questions = tuple(map(marked_question, request.questions))
    return dataclasses.replace(request, state=marked(request.state), questions=questions), gallery
