"""OpenTelemetry spans. Until `configure` is given an endpoint they cost nothing, and the SDK is not imported."""

from typing import Any

_provider: Any = None


def configure(endpoint: str | None, service: str, instance: str) -> None:
    global _provider
    if not endpoint:
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    _provider = TracerProvider(resource=Resource.create({"service.name": service, "service.instance.id": instance}))
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=2)))


def flush() -> None:
    if _provider:
        _provider.force_flush(timeout_millis=2000)


class Span:
    """`parent` and `traceparent` are in the form of the W3C header, which is how they cross the wire."""

    def __init__(self, name: str, parent: str) -> None:
        self.traceparent = ""
        self._span: Any = None
        if _provider:
            from opentelemetry.trace import set_span_in_context
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator = TraceContextTextMapPropagator()
            carrier = dict[str, str]()
            parent_context = propagator.extract({"traceparent": parent})
            self._span = _provider.get_tracer("pdserve").start_span(name, parent_context)
            propagator.inject(carrier, set_span_in_context(self._span))
            self.traceparent = carrier.get("traceparent", "")

    def annotate(self, attributes: dict[str, str | int | float]) -> None:
        if self._span:
            self._span.set_attributes(attributes)

    def end(self) -> None:
        if self._span:
            self._span.end()
