"""Decodes an OTLP request, in protobuf or in JSON, into flat records and metric points."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

JSON, PROTOBUF = "application/json", "application/x-protobuf"
# Bytes that start an object. In protobuf they are the tags of fields 1, 2, 6 and 9, which hold most of its lists.
OPENERS = {JSON: b"{", PROTOBUF: b"\x0a\x12\x32\x4a"}
_NANOSECONDS = 10**9
_CUMULATIVE = (2, "AGGREGATION_TEMPORALITY_CUMULATIVE")
_SURROGATES = re.compile(rb"\\ud[89a-f]\w\w(\\ud[c-f]\w\w)?", re.IGNORECASE)  # A pair of them, or one alone.

Attributes = dict[str, Any]
_Time = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Record(NamedTuple):
    """A span or a log record."""

    name: str
    attributes: Attributes
    resource: Attributes  # Describes the process that sent it.
    time: float  # 0 if it gives none.
    span: str  # With its trace's id. A log record has that of the span in which it was written.
    parent: str = ""
    is_span: bool = False


class Point(NamedTuple):
    """One value of a counter, or the sum of a histogram."""

    name: str
    attributes: Attributes
    resource: Attributes
    start: float
    time: float
    value: float
    observations: int  # Of a histogram.
    cumulative: bool  # It holds all since `start`, and so repeats the points before it.


class _Json(msgspec.Struct, rename="camel", gc=False):
    """These mirror the protobuf messages. Protobuf's own JSON reader is slow, and misreads OTLP's hex ids."""


class _Value(_Json):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None


class _Attribute(_Json):
    key: str
    value: _Value | None = None


class _Item(_Json):
    """A resource, a span, a log record or a point: whichever of these fields it has."""

    attributes: tuple[_Attribute, ...] = ()
    name: str = ""
    event_name: str = ""
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    start_time_unix_nano: _Time = 0
    end_time_unix_nano: _Time = 0
    time_unix_nano: _Time = 0
    observed_time_unix_nano: _Time = 0
    as_int: int = 0
    as_double: float = 0
    sum: float | None = 0
    count: int = 0


class _Series(_Json):
    data_points: tuple[_Item, ...] = ()
    aggregation_temporality: int | str = 0


class _Metric(_Json):
    name: str = ""
    sum: _Series = msgspec.field(default_factory=_Series)
    histogram: _Series = msgspec.field(default_factory=_Series)
    exponential_histogram: _Series = msgspec.field(default_factory=_Series)


class _Scope(_Json):
    spans: tuple[_Item, ...] = ()
    log_records: tuple[_Item, ...] = ()
    metrics: tuple[_Metric, ...] = ()


class _Sender(_Json):
    resource: _Item | None = None
    scope_spans: tuple[_Scope, ...] = ()
    scope_logs: tuple[_Scope, ...] = ()
    scope_metrics: tuple[_Scope, ...] = ()


class _Request(_Json):
    resource_spans: tuple[_Sender, ...] = ()
    resource_logs: tuple[_Sender, ...] = ()
    resource_metrics: tuple[_Sender, ...] = ()


def _attributes(item: Any) -> Attributes:
    """Lists and maps are left out, and with them most of what a record holds of a prompt."""
    values = ((pair.key, pair.value) for pair in item.attributes) if item else ()
    return {key: v.string_value or v.int_value or v.double_value or v.bool_value for key, v in values if v}


def _span(trace: bytes | str, span: bytes | str) -> str:
    ids = (id.hex() if isinstance(id, bytes) else id.lower() for id in (trace, span))
    return "/".join(ids) if span else ""


def _spans(request: Any) -> Iterator[Record]:
    for sender in request.resource_spans:
        resource = _attributes(sender.resource)
        for span in (span for scope in sender.scope_spans for span in scope.spans):
            own, parent = _span(span.trace_id, span.span_id), _span(span.trace_id, span.parent_span_id)
            time = (span.end_time_unix_nano or span.start_time_unix_nano) / _NANOSECONDS
            yield Record(span.name, _attributes(span), resource, time, own, parent, is_span=True)


def _logs(request: Any) -> Iterator[Record]:
    for sender in request.resource_logs:
        resource = _attributes(sender.resource)
        for record in (record for scope in sender.scope_logs for record in scope.log_records):
            attributes = _attributes(record)
            name = str(attributes.get("event.name") or record.event_name)
            time = (record.time_unix_nano or record.observed_time_unix_nano) / _NANOSECONDS
            yield Record(name, attributes, resource, time, _span(record.trace_id, record.span_id))


def _points(request: Any) -> Iterator[Point]:
    for sender in request.resource_metrics:
        resource = _attributes(sender.resource)
        for metric in (metric for scope in sender.scope_metrics for metric in scope.metrics):
            for series in (metric.sum, metric.histogram, metric.exponential_histogram):
                cumulative = series.aggregation_temporality in _CUMULATIVE
                for point in series.data_points:
                    times = point.start_time_unix_nano / _NANOSECONDS, point.time_unix_nano / _NANOSECONDS
                    value = getattr(point, "as_int", 0) or getattr(point, "as_double", 0) or getattr(point, "sum", 0)
                    count = getattr(point, "count", 0)
                    yield Point(metric.name, _attributes(point), resource, *times, value or 0, count, cumulative)


class Signal(NamedTuple):
    """Traces, logs or metrics."""

    request: Any
    response: Any
    rejected: str  # The response's field for how many items were refused.
    flatten: Callable[[Any], Iterator[Record | Point]]

    def decode(self, body: bytes, content_type: str) -> Iterator[Record | Point]:
        """Raises ValueError, whose message quotes nothing of the body."""
        try:
            if content_type == JSON:
                # JavaScript may cut a long prompt in the middle of an emoji, and msgspec refuses the half that is left.
                body = _SURROGATES.sub(lambda found: found[0] if found[1] else rb"\ufffd", body)
                return self.flatten(msgspec.json.decode(body or b"{}", type=_Request, strict=False))
            return self.flatten(self.request.FromString(body))
        except (msgspec.DecodeError, DecodeError, UnicodeError, RecursionError):
            raise ValueError(f"the body is not an OTLP request in {content_type}") from None

    def success(self, content_type: str, rejected: int, why: str) -> bytes:
        partial = {"partial_success": {self.rejected: rejected, "error_message": why}} if rejected else {}
        response = self.response(**partial)
        if content_type == JSON:
            return MessageToJson(response).encode()
        return bytes(response.SerializeToString())


SIGNALS = {
    "/v1/traces": Signal(traces.ExportTraceServiceRequest, traces.ExportTraceServiceResponse, "rejected_spans", _spans),
    "/v1/logs": Signal(logs.ExportLogsServiceRequest, logs.ExportLogsServiceResponse, "rejected_log_records", _logs),
    "/v1/metrics": Signal(
        metrics.ExportMetricsServiceRequest, metrics.ExportMetricsServiceResponse, "rejected_data_points", _points
    ),
}


def failure(content_type: str, why: str) -> bytes:
    """A `google.rpc.Status`. On the wire its message is the same field as that of a partial success."""
    if content_type == PROTOBUF:
        return logs.ExportLogsPartialSuccess(error_message=why).SerializeToString()
    return msgspec.json.encode({"message": why})
