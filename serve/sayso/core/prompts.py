"""Prompts as token ids, cut into the prefix that they share and a suffix for each question."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False)
class Images:
    """The start of a prompt, up to and a little past its last image."""

    # 16 bytes, from the digests.
    key: bytes
    digests: tuple[bytes, ...]
    # Pillow images, upright and in RGB.
    pictures: list[Any]
    # Text of our own with a marker for each picture, for the model's processor.
    text: str
    # The ids with each image still a marker, and with each grown to its length.
    bare: list[int]
    tokens: list[int]


@dataclass(frozen=True, eq=False)
class Prefix:
    """The tokens up to the end of the state. A request's prompts share one such object."""

    tokens: list[int]
    images: Images | None = None
    # Prompts share a cache entry only under one salt.
    salt: str = ""

    @cached_property
    def packed(self) -> bytes:
        """One prefix begins with another if these bytes do. Images of one size have the same tokens."""
        apart = hashlib.blake2b((self.images.key if self.images else bytes(16)) + self.salt.encode(), digest_size=16)
        return apart.digest() + array("I", self.tokens).tobytes()

    @cached_property
    def key(self) -> bytes:
        return hashlib.blake2b(self.packed, digest_size=16).digest()


@dataclass(frozen=True, slots=True)
class Prompt:
    prefix: Prefix
    suffix: list[int]
    # The token that stands for each option.
    labels: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.prefix.tokens) + len(self.suffix)

    @property
    def tokens(self) -> list[int]:
        return self.prefix.tokens + self.suffix


def distinct_tokens(prompts: Sequence[Prompt]) -> int:
    """The state once, and each question's own tokens."""
    return sum(len(prefix.tokens) for prefix in {p.prefix for p in prompts}) + sum(len(p.suffix) for p in prompts)
