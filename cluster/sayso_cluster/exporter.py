"""Sends metrics through Ray's exporter, which puts `ray_` before each name."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import cache

from ray.util import metrics as ray_metrics

from sayso.operation.metrics import Metric, Recorder

_BATCH_SECONDS = 0.1


def recorder(model: str) -> Recorder:
    """Returns a recorder for use on an event loop. It sends values in batches, which costs far less than singly."""
    waiting: defaultdict[tuple[Metric, tuple[str, ...]], list[float]] = defaultdict(list)

    def record(metric: Metric, value: float, /, *labels: str) -> None:
        if not waiting:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, send)
        waiting[metric, labels].append(value)

    def send() -> None:
        while waiting:
            (metric, labels), values = waiting.popitem()
            if metric.kind == "counter":
                # Ray's counters refuse 0.
                values = [sum(values)] if any(values) else []
            tags = dict(zip(metric.labels, labels, strict=True), model=model)
            for value in values:
                _instrument(metric)(value, tags)

    return record


@cache
def _instrument(metric: Metric) -> Callable[[float, dict[str, str]], None]:
    keys = (*metric.labels, "model")
    if metric.kind == "histogram":
        return ray_metrics.Histogram(metric.name, metric.help, list(metric.buckets), keys).observe
    if metric.kind == "gauge":
        return ray_metrics.Gauge(metric.name, metric.help, keys).set
    return ray_metrics.Counter(metric.name, metric.help, keys).inc
