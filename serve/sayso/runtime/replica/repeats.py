"""Answers an exact repeat without the engine. Routing sends a state back to its replica, so no store is shared."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence

from cachetools import LRUCache

from sayso.runtime.engines.base import Output
from sayso.runtime.prompts import Prompt

# What Python spends on an entry besides its numbers.
_ENTRY_BYTES = 400


class Repeats:
    """Keeps the latest prompts' logprobs, scores or features, from before calibration, in at most `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[bytes, Sequence[float]] = LRUCache(capacity, getsizeof=_size)

    def find(self, prompts: Sequence[Prompt]) -> tuple[dict[Prompt, Output], dict[Prompt, bytes]]:
        """Returns the outputs that it has, and the key of each of the other prompts."""
        found, missing = {}, {}
        for prompt in prompts:
            if (key := _key(prompt)) in self._entries:
                numbers = self._entries[key]
                found[prompt] = Output(numbers, chunks=0) if prompt.labels else Output((), chunks=0, values=numbers)
            else:
                missing[prompt] = key
        return found, missing

    def add(self, keys: Mapping[Prompt, bytes], outputs: Mapping[Prompt, Output]) -> None:
        for prompt, output in outputs.items():
            numbers = output.logprobs if prompt.labels else output.values
            if not output.estimated and _size(numbers) <= self._entries.maxsize:
                self._entries[keys[prompt]] = array(numbers.typecode if isinstance(numbers, array) else "d", numbers)


def _size(numbers: Sequence[float]) -> int:
    return _ENTRY_BYTES + 8 * len(numbers)


def _key(prompt: Prompt) -> bytes:
    rest = array("I", [len(prompt.suffix), len(prompt.labels), *prompt.suffix, *prompt.labels]).tobytes()
    return hashlib.blake2b(prompt.prefix.key + rest + repr(prompt.marks).encode(), digest_size=16).digest()
