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
    """A replica's means over a stretch of time. All but the last field count live requests only."""

    # The uncached tokens and the requests that were running or waiting.
    tokens: float
    requests: float
    # The share of the time in which it had any request.
    busy: float
    tokens_per_second: float
    low_priority_requests: float = 0.0


class Backlog:
    """Adds up the load over time."""

    def __init__(self) -> None:
        self._now = time.monotonic()
        self._tokens = self._requests = self._low_requests = self.computed_tokens = 0
        self._token_seconds = self._request_seconds = self._busy_seconds = self._low_seconds = 0.0

    @contextmanager
    def holding(self, tokens: int, *, is_low: bool = False) -> Iterator[None]:
        self._add(tokens, 1, is_low)
        try:
            yield
        finally:
            self._add(-tokens, -1, is_low)

    def _add(self, tokens: int, requests: int, is_low: bool) -> None:
        self._totals()
        if is_low:
            self._low_requests += requests
        else:
            self._tokens, self._requests = self._tokens + tokens, self._requests + requests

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
        now = time.monotonic()
        seconds, self._now = now - self._now, now
        self._token_seconds += seconds * self._tokens
        self._request_seconds += seconds * self._requests
        self._busy_seconds += seconds if self._requests else 0
        self._low_seconds += seconds * self._low_requests
        live = self._token_seconds, self._request_seconds, self._busy_seconds, self.computed_tokens
        return now, *live, self._low_seconds
