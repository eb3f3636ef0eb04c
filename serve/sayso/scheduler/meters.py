"""What the scheduler measures: the engine's speed, and the load that the cluster scales on."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# The speed is a mean over about this much of the time in which the engine had work.
_MEMORY_SECONDS = 10.0


class Speed:
    """The replica's one estimate of how fast its engine computes."""

    def __init__(self) -> None:
        self._jobs = 0
        self._since = self._tokens = self._seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        """It is 0 until a job has been answered."""
        return self._tokens / max(self._seconds, 0.001)

    def start_job(self) -> None:
        if not self._jobs:
            self._since = time.monotonic()
        self._jobs += 1

    def end_job(self, computed_tokens: int) -> None:
        now = time.monotonic()
        kept = math.exp((self._since - now) / _MEMORY_SECONDS)
        self._tokens = kept * self._tokens + computed_tokens
        self._seconds = kept * self._seconds + now - self._since
        self._jobs, self._since = self._jobs - 1, now


@dataclass(frozen=True, slots=True)
class Load:
    """A replica's means over a stretch of time. Low-priority requests count only as `busy`."""

    # The uncached tokens and the requests that were running or waiting.
    tokens: float
    requests: float
    # The share of the time in which it had any request.
    busy: float
    tokens_per_second: float


class Backlog:
    """Adds up the load over time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._now = clock, clock()
        self._tokens = self._live_requests = self._requests = 0
        self._token_seconds = self._request_seconds = self._busy_seconds = 0.0
        self.computed_tokens = 0

    @contextmanager
    def holding(self, tokens: int, *, is_live: bool = True) -> Iterator[None]:
        self._add(tokens, 1, is_live)
        try:
            yield
        finally:
            self._add(-tokens, -1, is_live)

    def _add(self, tokens: int, requests: int, is_live: bool) -> None:
        self._totals()
        self._requests += requests
        if is_live:
            self._tokens, self._live_requests = self._tokens + tokens, self._live_requests + requests

    def meter(self) -> Callable[[], Load]:
        """Returns a function that returns the load since it was last called."""
        last = self._totals()

        def read() -> Load:
            nonlocal last
            earlier, last = last, self._totals()
            seconds, *changes = (new - old for new, old in zip(last, earlier, strict=True))
            return Load(*(change / seconds if seconds else 0.0 for change in changes))

        return read

    def _totals(self) -> tuple[float, ...]:
        now = self._clock()
        seconds, self._now = now - self._now, now
        self._token_seconds += seconds * self._tokens
        self._request_seconds += seconds * self._live_requests
        self._busy_seconds += seconds if self._requests else 0
        return now, self._token_seconds, self._request_seconds, self._busy_seconds, self.computed_tokens
