"""Computes a run's throughput, latency and work ratio from its samples."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sayso.bench.load import Sample


@dataclass(frozen=True, slots=True)
class Ruler:
    """Estimates the tokens in a prompt's prefix from the words in its state."""

    opening: float
    per_word: float

    def tokens(self, words: int) -> float:
        return self.opening + self.per_word * words if words else 0.0

    def floor(self, sample: Sample) -> float:
        """Returns the tokens that the request would cost with a perfect cache."""
        return (sample.input_tokens or 0) - self.tokens(sample.known_words)


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """One run. Latencies and throughput count answered requests only."""

    offered_rate: float | None
    concurrency: int | None
    requests: int
    errors: dict[str, int]
    first_error: str | None
    seconds: float
    requests_per_second: float
    questions_per_second: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    work_ratio: float | None
    requests_by_replica: dict[str, int]
    # The busiest replica's requests over the mean of those that answered any.
    imbalance: float | None


def percentile(ordered: Sequence[float], share: float) -> float | None:
    """Uses the nearest rank, so the result is always a value that was measured."""
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None


def summarise(
    samples: Sequence[Sample], seconds: float, ruler: Ruler | None, *, rate: float | None, concurrency: int | None
) -> Report:
    answered = [sample for sample in samples if not sample.error]
    latencies = sorted(1000 * sample.seconds for sample in answered)
    replicas = Counter(sample.replica for sample in answered if sample.replica)
    return Report(
        offered_rate=rate,
        concurrency=concurrency,
        requests=len(samples),
        errors=dict(Counter(sample.error for sample in samples if sample.error)),
        first_error=next((sample.reason for sample in samples if sample.error), None),
        seconds=seconds,
        requests_per_second=len(answered) / seconds,
        questions_per_second=sum(sample.questions for sample in answered) / seconds,
        p50_ms=percentile(latencies, 0.5),
        p95_ms=percentile(latencies, 0.95),
        p99_ms=percentile(latencies, 0.99),
        # A failed request may have been computed, or not, so then the floor is unknown.
        work_ratio=_work_ratio(answered, ruler) if ruler and len(answered) == len(samples) else None,
        requests_by_replica=dict(sorted(replicas.items())),
        imbalance=max(replicas.values()) * len(replicas) / replicas.total() if replicas else None,
    )


def _work_ratio(samples: Sequence[Sample], ruler: Ruler) -> float | None:
    computed, floor = 0, 0.0
    for sample in samples:
        if sample.computed_tokens is None or sample.input_tokens is None:
            return None
        computed += sample.computed_tokens
        floor += ruler.floor(sample)
    return computed / floor if floor > 0 else None
