"""The uncached tokens that a replica has running or waiting, which is what the cluster scales on."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# The weight that the past keeps with each answered request.
_MEMORY = 0.95


@dataclass(frozen=True, slots=True)
class Load:
    """Means over a stretch of time."""

    tokens: float
    requests: float
    # The share of the time with any request in flight.
    busy: float
    tokens_per_second: float


@dataclass(slots=True)
class Entry:
    # Known only once the engine has answered.
    computed_tokens: int | None = None


class Backlog:
    """An engine tells what was cached only afterwards, so recent requests' share is applied to those in flight."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._tokens = self._requests = 0
        # Of recent requests, each weighted by how long it stayed.
        self._recent_tokens = self._recent_computed = 0.0
        # Since the start.
        self._token_seconds = self._request_seconds = self._busy_seconds = 0.0
        self._computed = 0
        self._now = clock()

    @contextmanager
    def holding(self, tokens: int) -> Iterator[Entry]:
        """Counts a request that would compute `tokens` if nothing were cached."""
        began, entry = self._advance(), Entry()
        self._tokens += tokens
        self._requests += 1
        try:
            yield entry
        finally:
            seconds = self._advance() - began
            self._tokens -= tokens
            self._requests -= 1
            if entry.computed_tokens is not None:
                self._computed += entry.computed_tokens
                self._recent_tokens = _MEMORY * self._recent_tokens + tokens * seconds
                self._recent_computed = _MEMORY * self._recent_computed + entry.computed_tokens * seconds

    def meter(self) -> Callable[[], Load]:
        """A function that returns the load since it was last called."""
        last = self._totals()

        def read() -> Load:
            nonlocal last
            totals = self._totals()
            seconds, *changes = (new - old for new, old in zip(totals, last, strict=True))
            last = totals
            return Load(*(change / seconds if seconds else 0.0 for change in changes))

        return read

    def _totals(self) -> tuple[float, ...]:
        return self._advance(), self._token_seconds, self._request_seconds, self._busy_seconds, self._computed

    def _advance(self) -> float:
        now = self._clock()
        seconds, self._now = now - self._now, now
        uncached = self._recent_computed / self._recent_tokens if self._recent_tokens else 1.0
        self._token_seconds += seconds * self._tokens * uncached
        self._request_seconds += seconds * self._requests
        self._busy_seconds += seconds * bool(self._requests)
        return now
