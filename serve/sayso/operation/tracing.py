"""OpenTelemetry traces, from a gateway to an engine. A span holds names that the operator chose, and numbers."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sayso.core.decision import Result

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span

Attributes = Mapping[str, str | int | float]
# This bounds how long a stop waits for a collector that does not answer.
_EXPORT_SECONDS = 2


class Tracer:
    """Sends spans in the background. A parent is named as the W3C's header `traceparent` names it."""

    def __init__(self, url: str, service: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._provider = TracerProvider(resource=Resource.create({"service.name": service}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)))
        self._tracer, self._propagator = self._provider.get_tracer("sayso"), TraceContextTextMapPropagator()

    def begin_request(self, parent: str) -> tuple["Span", str | None]:
        """Returns a request's span and, if the request is sampled, that span's name as a parent."""
        from opentelemetry.trace import SpanKind, set_span_in_context

        span, headers = self._tracer.start_span("request", self._context(parent), SpanKind.SERVER), dict[str, str]()
        if span.is_recording():
            self._propagator.inject(headers, set_span_in_context(span))
        return span, headers.get("traceparent")

    def end_request(self, span: "Span", name: str, attributes: Attributes, fault: str | None) -> None:
        span.update_name(name)
        span.set_attributes(attributes)
        _end(span, fault)

    def record_work(self, parent: str, began_ns: int, attributes: Attributes, outcome: Result | BaseException) -> None:
        """Adds a replica's span, which ends now, with a span inside it for each stage."""
        from opentelemetry.trace import set_span_in_context

        span = self._tracer.start_span("replica", self._context(parent), attributes=attributes, start_time=began_ns)
        if not isinstance(outcome, Result):
            # An error's message may quote what a client wrote.
            _end(span, type(outcome).__name__)
            return
        usage, work = outcome.usage, outcome.work
        span.set_attributes(
            {"sayso.computed_tokens": usage.computed_tokens, "sayso.cached_tokens": usage.cached_tokens}
        )
        stages = {
            "preparation": work.preparation_seconds,
            "waiting": work.waiting_seconds,
            "engine": work.engine_seconds,
        }
        for name, seconds in stages.items():
            stage = self._tracer.start_span(name, set_span_in_context(span), start_time=began_ns)
            stage.end(began_ns := began_ns + round(1e9 * seconds))
        span.end(max(began_ns, time.time_ns()))

    def _context(self, parent: str) -> "Context":
        return self._propagator.extract({"traceparent": parent})

    def close(self) -> None:
        self._provider.shutdown()


def _end(span: "Span", fault: str | None) -> None:
    from opentelemetry.trace import StatusCode

    if fault:
        span.set_attribute("error.type", fault)
        span.set_status(StatusCode.ERROR)
    span.end()


def tracer_for(url: str | None, service: str) -> Tracer | None:
    return Tracer(url, service) if url else None
