"""Prompts as token ids, cut into the prefix that they share and a suffix for each question."""

import dataclasses
import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

# What a model's own head needs to know of a prompt, such as where each option ends. It holds whole numbers, and
# tuples of them. A position counts back from the prompt's end, so that it does not depend on what is cached.
Marks = tuple[Any, ...]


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


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """What the model reads for one question, or for all of them if it answers them jointly."""

    prefix: Prefix
    suffix: list[int]
    # The token that stands for each option.
    labels: tuple[int, ...] = ()
    # A model with a head of its own has these in place of labels. With neither, it gives the prompt's features.
    marks: Marks = ()

    def __len__(self) -> int:
        return len(self.prefix.tokens) + len(self.suffix)

    @property
    def tokens(self) -> list[int]:
        return self.prefix.tokens + self.suffix


def with_salt(prompts: Sequence[Prompt], salt: str) -> list[Prompt]:
    prefixes = {prefix: dataclasses.replace(prefix, salt=salt) for prefix in {prompt.prefix for prompt in prompts}}
    return [Prompt(prefixes[prompt.prefix], prompt.suffix, prompt.labels, prompt.marks) for prompt in prompts]


@dataclass(frozen=True, slots=True)
class Cost:
    """The tokens that some prompts take to compute: each shared prefix once, and each prompt's own tokens."""

    prefixes: set[Prefix]
    own_tokens: int

    @classmethod
    def of(cls, prompts: Sequence[Prompt], shares_prefixes: bool = True) -> Self:
        if not shares_prefixes:
            return cls(set(), sum(map(len, prompts)))
        return cls({prompt.prefix for prompt in prompts}, sum(len(prompt.suffix) for prompt in prompts))

    def tokens(self, is_cached: Callable[[Prefix], bool] = lambda _: False) -> int:
        return self.own_tokens + sum(len(prefix.tokens) for prefix in self.prefixes if not is_cached(prefix))
