"""OTLP requests in the shapes that the agents send, as JSON or as protobuf."""

from base64 import b64encode

from google.protobuf.json_format import ParseDict

from spend_watchdog.otlp.wire import SIGNALS

MODEL = "gpt-4-turbo"  # $10 for a million tokens in, and $30 out.


def attributes(values):
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue"}
    return [{"key": k, "value": {kinds[type(v)]: str(v) if type(v) is int else v}} for k, v in values.items()]


def nanoseconds(time):
    return str(round(time * 10**9))


def _request(path, outer, scope, items, service, resource):
    described = {"attributes": attributes({"service.name": service, **resource})}
    return path, {f"resource{outer}": [{"resource": described, f"scope{outer}": [{scope: list(items)}]}]}


def logs(*records, service="agent", **resource):
    return _request("/v1/logs", "Logs", "logRecords", records, service, resource)


def traces(*spans, service="agent", **resource):
    return _request("/v1/traces", "Spans", "spans", spans, service, resource)


def metrics(*series, service="agent", **resource):
    return _request("/v1/metrics", "Metrics", "metrics", series, service, resource)


def event(name, time, values, span=None):
    ids = {"traceId": "ab" * 16, "spanId": f"{span:016x}"} if span else {}
    return {"timeUnixNano": nanoseconds(time), "attributes": attributes({"event.name": name, **values}), **ids}


def span(number, time, values, parent=None, name="chat"):
    ids = {"traceId": "AB" * 16, "spanId": f"{number:016X}", "parentSpanId": f"{parent:016X}" if parent else ""}
    return {"name": name, "endTimeUnixNano": nanoseconds(time), "attributes": attributes(values), **ids}


def counter(name, start, time, value, values, cumulative=False):
    point = {"startTimeUnixNano": nanoseconds(start), "timeUnixNano": nanoseconds(time), "asDouble": value}
    points = [point | {"attributes": attributes(values)}]
    return {"name": name, "sum": {"aggregationTemporality": 1 + cumulative, "dataPoints": points}}


def genai(usd, **more):
    """The attributes of a model call of that price."""
    usage = {"gen_ai.request.model": MODEL, "gen_ai.usage.input_tokens": round(usd * 100_000)}
    return {"gen_ai.operation.name": "chat", **usage, **more}


def claude(time, usd, **more):
    values = {"model": MODEL, "input_tokens": round(usd * 100_000), "session.id": "s", "request_id": f"req_{time}"}
    return event("api_request", time, values | more)


def protobuf(path, request):
    def as_base64(id):
        return b64encode(bytes.fromhex(id)).decode()

    def with_base64_ids(value):
        if isinstance(value, dict):
            return {k: as_base64(v) if k.endswith("Id") else with_base64_ids(v) for k, v in value.items()}
        return [with_base64_ids(item) for item in value] if isinstance(value, list) else value

    return ParseDict(with_base64_ids(request), SIGNALS[path].request()).SerializeToString()
