"""The transformers engine's states: a least-recently-used cache, bounded in bytes."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from sayso.core.prompts import Prefix


@dataclass(frozen=True, slots=True)
class State:
    length: int
    # The model's key-value cache after `length` tokens. Never changed once it is stored.
    past: Any
    size: int
    # How far the next position is from `length`: Qwen's images take fewer positions than tokens.
    shift: int = 0


class StateCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._states: OrderedDict[bytes, State] = OrderedDict()
        self.size = 0

    def longest(self, prefix: Prefix) -> State | None:
        """The state of `prefix`, or else of its longest beginning: a transcript's earlier turns."""
        key: bytes | None = prefix.packed
        if key not in self._states:
            key = max(filter(prefix.packed.startswith, self._states), key=len, default=None)
        if key is None:
            return None
        self._states.move_to_end(key)
        return self._states[key]

    def add(self, prefix: Prefix, state: State) -> None:
        # The newest state stays even when it is over the bound alone, or a request would
        # compute it again for each batch of its questions.
        self._states[prefix.packed] = state
        self.size += state.size
        while self.size > self.capacity and len(self._states) > 1:
            self.size -= self._states.popitem(last=False)[1].size
