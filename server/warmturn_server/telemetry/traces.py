"""OpenTelemetry spans. Only a server with `--otlp-endpoint` imports this."""

import time
from collections.abc import Mapping

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from warmturn_server.telemetry.call import Call

_EXPORT_SECONDS = 3  # which an absent collector adds to a shutdown
_SERVER_FAULTS = ("INTERNAL", "UNAVAILABLE")


class Traces:
    """Exports a span for each call, with child spans for a reply's queueing, prefill and decode."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "warmturn"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)))
        self._tracer = self._provider.get_tracer("warmturn")

    def record(self, call: Call, headers: Mapping[str, str]) -> None:
        """Exports the spans of a call that has ended, under the caller's trace if its headers name one."""
        offset = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((moment + offset) * 1e9)

        own = {"request_id": call.request_id, "tenant": call.tenant, "session_id": call.session_id, **call.figures()}
        attributes = {"rpc.system": call.protocol, "rpc.service": call.service, "rpc.method": call.method}
        span = self._tracer.start_span(
            f"{call.service}/{call.method}",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            attributes | {f"warmturn.{name}": value for name, value in {**own, "code": call.code}.items()},
            start_time=nanoseconds(call.started_at),
        )
        if call.code in _SERVER_FAULTS:
            span.set_status(trace.StatusCode.ERROR, call.reason)
        for finish, moment in call.replies:
            for phase in ("queue", "prefill", "decode"):
                child = self._tracer.start_span(phase, trace.set_span_in_context(span), start_time=nanoseconds(moment))
                moment += getattr(finish, f"{phase}_seconds")
                child.end(nanoseconds(moment))
        span.end()
