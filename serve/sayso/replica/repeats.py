"""Exact repeats are free. Routing sends a state back to its replica, so no store is shared."""

import hashlib
from array import array
from collections.abc import Sequence

from cachetools import LRUCache

from sayso.core.prompts import Prompt

# What Python spends on an entry besides its logprobs.
_ENTRY_BYTES = 400


class Repeats:
    """Merged logprobs by each prompt's `key`, from before calibration."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[bytes, Sequence[float]] = LRUCache(capacity, getsizeof=_size)

    def get(self, key: bytes) -> Sequence[float] | None:
        return self._entries.get(key)

    def add(self, key: bytes, logprobs: Sequence[float]) -> None:
        if _size(logprobs) <= self._entries.maxsize:
            self._entries[key] = array("d", logprobs)


def _size(logprobs: Sequence[float]) -> int:
    return _ENTRY_BYTES + 8 * len(logprobs)


def key(prompt: Prompt) -> bytes:
    rest = array("I", [len(prompt.suffix), *prompt.suffix, *prompt.labels])
    return hashlib.blake2b(prompt.prefix.key + rest.tobytes(), digest_size=16).digest()
