"""A cache of bounded size, for what is worked out once for each distinct question."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
# What Python spends on an entry, however small it is.
_ENTRY_SIZE = 512


class Memo(Generic[T]):
    """It starts anew when it is full. So a lookup changes nothing, and any thread may use it without a lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._entries: dict[Hashable, T] = {}
        self.get = self._entries.get

    def add(self, key: Hashable, value: T, size: int) -> None:
        if (size := size + _ENTRY_SIZE) > self._capacity:
            return
        if self._size + size > self._capacity:
            self._entries.clear()
            self._size = 0
        self._entries[key] = value
        self._size += size
