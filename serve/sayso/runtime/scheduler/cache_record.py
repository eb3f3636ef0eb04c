"""The replica's one record of which states its engine has cached, and so of what a request will cost."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from sayso.runtime.engines.base import Engine
from sayso.runtime.prompts import Cost, Prefix

# The weight that earlier requests keep in the correction, each time that another one ends.
_MEMORY = 0.9
# This bounds the record, also for an engine that tells nothing about its cache.
_LEAST_FOOTPRINT = 1e-5


class _CachedPrefix(NamedTuple):
    # The engine's turnover when the state was last used.
    turnover: float
    footprint: float


class CacheRecord:
    """Engines do not report evictions, so a state is forgotten once others may have taken `trusted_share`."""

    def __init__(self, engine: Engine, trusted_share: float) -> None:
        self._engine, self._trusted_share = engine, trusted_share
        # The least recently used comes first.
        self._cached: OrderedDict[bytes, _CachedPrefix] = OrderedDict()
        self._footprint = 0.0
        # By key, the number of running requests about a state. Another request need not pay for that state again.
        self._in_use: Counter[bytes] = Counter()
        self._predicted = self._computed = 0.0

    def is_cached(self, prefix: Prefix) -> bool:
        while self._cached:
            key, oldest = next(iter(self._cached.items()))
            if self._footprint - oldest.footprint + self._engine.turnover - oldest.turnover < self._trusted_share:
                break
            self._forget(key)
        return prefix.key in self._cached

    def update(self, prefix: Prefix, is_cached: bool) -> None:
        self._forget(prefix.key)
        if is_cached:
            footprint = max(self._engine.footprint(len(prefix.tokens)), _LEAST_FOOTPRINT)
            self._cached[prefix.key] = _CachedPrefix(self._engine.turnover, footprint)
            self._footprint += footprint

    def _forget(self, key: bytes) -> None:
        if entry := self._cached.pop(key, None):
            self._footprint -= entry.footprint

    def count_use(self, prefix: Prefix, change: int) -> None:
        self._in_use[prefix.key] += change
        if not self._in_use[prefix.key]:
            del self._in_use[prefix.key]

    def uncached_tokens(self, cost: Cost) -> int:
        return cost.tokens(lambda prefix: prefix.key in self._in_use or self.is_cached(prefix))

    @property
    def correction(self) -> float:
        """What recent requests computed, over their `uncached_tokens`. It is low where states share their openings."""
        return self._computed / self._predicted if self._computed else 1.0

    def correct(self, predicted: int, computed: int) -> None:
        self._predicted = _MEMORY * self._predicted + predicted
        self._computed = _MEMORY * self._computed + computed
