"""The numbers by which a replica schedules its work and judges its engine."""

from dataclasses import dataclass
from math import inf
from typing import Self

from sayso.core.images import MAX_REQUEST_PIXELS


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The defaults are the library's, where a request waits for as long as it takes and is never refused."""

    # The requests that run at once are as many as the engine computes in this time. That amount is called the window.
    running_seconds: float = 10.0
    # The longest wait for a start. Once a queue's oldest request has waited half of this, new ones are refused at once.
    waiting_seconds: float = inf
    # What all requests together may hold, running or waiting. A tenant gets at most half of what the others leave.
    max_requests: float = inf
    max_tokens: float = inf
    max_pixels: float = inf
    # The questions that one request has in the engine at once. Either number is enough to fill a batch.
    request_prompts: int = 64
    request_tokens: int = 8192
    # The share of the engine's cache that starting requests may fill. With more, their states would evict each other.
    cache_share: float = 0.75
    # A state counts as cached until other states may have written or used this share of the cache. Doubting it costs
    # one engine step, and trusting it wrongly costs the whole state for every question.
    trusted_cache_share: float = 0.5
    # Low-priority work runs in slices of this length, so a live request waits for one slice at most.
    slice_seconds: float = 0.1
    # It pauses while live requests run. Once they have run for this long without a break, it goes on beside them.
    pause_seconds: float = 1.0
    # An engine that has had work and no answer for this long is suspect, however large the work is.
    late_seconds: float = inf
    # It is out after this long, plus so long for each token of its work.
    stall_seconds: float = 300.0
    stall_seconds_per_token: float = 0.5

    @classmethod
    def for_server(cls, deadline: float) -> Self:
        """A server starts only the work that will end well within the deadline, and refuses the rest."""
        return cls(
            running_seconds=min(deadline / 8, 10.0),
            waiting_seconds=deadline / 4,
            max_requests=1536,
            max_tokens=2**23,
            max_pixels=4 * MAX_REQUEST_PIXELS,
            late_seconds=deadline / 4,
            stall_seconds=max(1.5 * deadline, 15.0),
            stall_seconds_per_token=0.0,
        )
