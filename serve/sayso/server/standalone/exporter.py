"""Exports the metrics with prometheus-client, under the names that a cluster's metrics have in Prometheus."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import prometheus_client
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.samples import Sample

from sayso.operation.metrics import REQUEST_SECONDS, REQUESTS, TABLE, Metric, Recorder
from sayso.server.keys import Key

_VLLM = "vllm:"
_METHODS = {"counter": "inc", "gauge": "set", "histogram": "observe"}
# In these, the label `route` is a URL's path. In the others, it is a route of the catalog.
_BY_PATH = (REQUESTS.name.removesuffix("_total"), REQUEST_SECONDS.name)


@dataclass(frozen=True, slots=True)
class _KeysView:
    """The series that a key may see: none of another tenant, and none of a model or route that it may not ask."""

    registry: prometheus_client.CollectorRegistry
    key: Key

    def collect(self) -> Iterator[Family]:
        for family in self.registry.collect():
            family.samples = [sample for sample in family.samples if self._may_see(sample)]
            yield family

    def _may_see(self, sample: Sample) -> bool:
        if "tenant" in sample.labels:
            return sample.labels["tenant"] == self.key.name
        if "route" in sample.labels and not (
            sample.name.startswith(_BY_PATH) or self.key.may_ask(sample.labels["route"])
        ):
            return False
        return self.key.may_ask(sample.labels["model"])


class Exporter:
    def __init__(self) -> None:
        self.registry = prometheus_client.CollectorRegistry()
        self._instruments = {metric: self._instrument(metric) for metric in TABLE}
        self.registry.register(self)

    def _instrument(self, metric: Metric) -> Any:
        common = (metric.name, metric.help, (*metric.labels, "model"))
        if metric.kind == "histogram":
            return prometheus_client.Histogram(*common, buckets=metric.buckets, registry=self.registry)
        kind = prometheus_client.Gauge if metric.kind == "gauge" else prometheus_client.Counter
        return kind(*common, registry=self.registry)

    def exposition(self, key: Key | None) -> bytes:
        return prometheus_client.generate_latest(_KeysView(self.registry, key) if key else self.registry)

    def recorder(self, model: str) -> Recorder:
        # Finding a series takes longer than recording in it. The registry keeps each one for ever anyway.
        @cache
        def method(metric: Metric, labels: tuple[str, ...]) -> Any:
            return getattr(self._instruments[metric].labels(*labels, model), _METHODS[metric.kind])

        return lambda metric, value, /, *labels: method(metric, labels)(value)

    def collect(self) -> Iterator[Family]:
        """Yields vLLM's own metrics, which it keeps in the default registry."""
        for family in prometheus_client.REGISTRY.collect():
            if family.name.startswith(_VLLM):
                renamed = Family(family.name.replace(":", "_"), family.documentation, family.type)
                for sample in family.samples:
                    labels = sample.labels | {"model": sample.labels.get("model_name", "")}
                    renamed.add_sample(sample.name.replace(":", "_"), labels, sample.value)
                yield renamed
