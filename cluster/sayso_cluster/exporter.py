"""Sends metrics through Ray's exporter, which puts `ray_` before each name."""

from collections.abc import Callable
from functools import cache

from ray.util import metrics as ray_metrics

from sayso.metrics import Metric, Recorder

# Ray forgets a gauge that has not been set for two of its 10 s reports.
GAUGE_SECONDS = 5.0


def recorder(model: str) -> Recorder:
    def record(metric: Metric, value: float, /, *labels: str) -> None:
        # Ray's counters refuse 0.
        if value or metric.kind != "counter":
            _instrument(metric)(value, dict(zip(metric.labels, labels, strict=True), model=model))

    return record


@cache
def _instrument(metric: Metric) -> Callable[[float, dict[str, str]], None]:
    keys = (*metric.labels, "model")
    if metric.kind == "histogram":
        return ray_metrics.Histogram(metric.name, metric.help, list(metric.buckets), keys).observe
    if metric.kind == "gauge":
        return ray_metrics.Gauge(metric.name, metric.help, keys).set
    return ray_metrics.Counter(metric.name, metric.help, keys).inc
