"""What each agent and library calls the parts of a model call's usage, and how those parts add up."""

import re
from collections.abc import Mapping
from enum import IntEnum
from hashlib import blake2b
from typing import NamedTuple

from spend_watchdog.clients.usage.fields import number, text, tier
from spend_watchdog.core.charges import Labels, labels
from spend_watchdog.core.usage import Usage, Variant
from spend_watchdog.otlp.wire import Attributes, Point, Record

_LARGEST_IN_A_CALL = 10**8
_LARGEST_TOTAL = 10**12
_MOST_DOLLARS = 10**7

Size = tuple[float | None, float | None]  # A call's input and output tokens.


class Rank(IntEnum):
    """One call may be reported in all of these ways. The lower the number, the more the report says about it."""

    AGENT_EVENT = 0
    GENAI_CALL = 1
    AGENT_METRIC = 2
    GENAI_COUNTER = 3
    GENAI_HISTOGRAM = 4
    UNKNOWN = 5  # A span or a metric that has usage, but is of no kind that counts.
    COPY = 6  # Usage that its sender normally reports in a better way too.


# By the name of an agent's own event: its attributes, and what each counts.
_AGENT_EVENTS = {
    "api_request": {  # Claude Code's.
        "input_tokens": "uncached",
        "cache_read_tokens": "read",
        "cache_creation_tokens": "written",
        "cache_creation_1h_tokens": "written 1h",
        "output_tokens": "output",
        "cost_usd": "dollars",
    },
    "codex.sse_event": {
        "input_token_count": "input",
        "cached_token_count": "read",
        "cache_write_token_count": "written",
        "output_token_count": "output",
    },
    "gemini_cli.api_response": {
        "input_token_count": "input",
        "tool_token_count": "uncached",
        "cached_content_token_count": "read",
        "output_token_count": "output",
        "thoughts_token_count": "thoughts",
    },
}
# The GenAI conventions, new and old, then OpenLLMetry's and OpenInference's. The first spelling found counts.
_GENAI = {
    "gen_ai.usage.input_tokens": "input",
    "gen_ai.usage.output_tokens": "output",
    "gen_ai.usage.cache_read.input_tokens": "read",
    "gen_ai.usage.cache_write.input_tokens": "written",
    "gen_ai.usage.prompt_tokens": "input",
    "gen_ai.usage.completion_tokens": "output",
    "gen_ai.usage.cache_creation.input_tokens": "written",
    "gen_ai.usage.cache_read_input_tokens": "read",
    "gen_ai.usage.cache_creation_input_tokens": "written",
    "gen_ai.usage.total_tokens": "total",
    "llm.usage.total_tokens": "total",
    "llm.token_count.prompt": "input",
    "llm.token_count.completion": "output",
    "llm.token_count.prompt_details.cache_read": "read",
    "llm.token_count.prompt_details.cache_write": "written",
    "llm.token_count.total": "total",
    "llm.cost.total": "dollars",
    "cost_usd": "dollars",
}
_GENAI_EVENT = "gen_ai.client.inference.operation.details"
# Spans of any other kind, such as an agent's run, repeat the usage of the calls within them.
_KIND = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type")
_MODEL_CALLS = {"chat", "generate_content", "text_completion", "embeddings", "completion", "embedding", "llm"}
# LiteLLM gives the name of its own function.
_MODEL_CALLS |= {"acompletion", "atext_completion", "aembedding", "responses", "aresponses", "anthropic_messages"}
# OpenClaw's total for a run, by its name, and Gemini CLI's copy of its own event, by its kind.
_REPEATING_SPAN, _REPEATING_KIND = "openclaw.model.usage", "llm_call"

# By a metric's name: its rank, the attribute that splits it, and what each value of that counts.
_COUNTER = "gen_ai.client.inference.usage."
_METRICS: dict[str, tuple[Rank, str, dict[str | None, str]]] = {
    "claude_code.token.usage": (
        Rank.AGENT_METRIC,
        "type",
        {"input": "uncached", "cacheRead": "read", "cacheCreation": "written", "output": "output"},
    ),
    "claude_code.cost.usage": (Rank.AGENT_METRIC, "", {None: "dollars"}),
    "gemini_cli.token.usage": (
        Rank.AGENT_METRIC,
        "type",
        {"input": "input", "tool": "uncached", "cache": "read", "output": "output", "thought": "thoughts"},
    ),
    f"{_COUNTER}input_tokens": (Rank.GENAI_COUNTER, "", {None: "input"}),
    f"{_COUNTER}cache_read.input_tokens": (Rank.GENAI_COUNTER, "", {None: "read"}),
    f"{_COUNTER}cache_write.input_tokens": (Rank.GENAI_COUNTER, "", {None: "written"}),
    f"{_COUNTER}output_tokens": (Rank.GENAI_COUNTER, "", {None: "output"}),
    "gen_ai.client.token.usage": (Rank.GENAI_HISTOGRAM, "gen_ai.token.type", {"input": "input", "output": "output"}),
}
_ABOUT_TOKENS = re.compile(r"token.usage$|\.tokens$")

_GENAI_MODEL = ("gen_ai.response.model", "gen_ai.request.model", "llm.model_name", "embedding.model_name")
_LABELS = {
    "service": ("service.name",),
    "host": ("host.name", "k8s.node.name"),
    "user": ("user.email", "user.name", "user.id", "enduser.id"),
    "session": ("session.id", "conversation.id", "gen_ai.conversation.id"),
    "model": (*_GENAI_MODEL, "model"),
}
_PROCESS = ("service.version", "host.name", "service.instance.id", "process.pid")
_TIER = ("service_tier", "openai.response.service_tier", "gen_ai.openai.response.service_tier")


class Origin(NamedTuple):
    """Who reported some usage, and in which way."""

    rank: Rank
    # Ids of its service, its process and, if it names one, its session: each lies within the one before.
    senders: tuple[str, ...]
    labels: Labels
    variant: Variant


class CallReport(NamedTuple):
    origin: Origin
    id: str
    time: float
    counts: Mapping[str, float]  # Empty if it gives no usage that we know.
    span: str = ""
    parent: str = ""
    id_by_span: str = ""  # What another report of it is known by, if that lacks the provider's id.

    @property
    def size(self) -> Size:
        return _size(self.counts)


class Sample(NamedTuple):
    """A metric's point."""

    origin: Origin
    series: str
    start: float
    time: float
    counts: Mapping[str, float]
    cumulative: bool


def read(item: Record | Point) -> CallReport | Sample | None:
    """None for all that is not about model calls. Raises ValueError for a garbage count."""
    return _sample(item) if isinstance(item, Point) else _call(item)


def usage(origin: Origin, counts: Mapping[str, float], *, one_call: bool) -> Usage:
    """In the pricer's terms, where input includes what was cached and output includes thinking."""
    read, written, given = (int(counts.get(name, 0)) for name in ("read", "written", "input"))
    # The conventions say that input includes the cache. Where it is smaller than the cache, it plainly does not.
    sent = given + (read + written if read + written > given else 0) + int(counts.get("uncached", 0))
    received = max(counts.get("output", 0) + counts.get("thoughts", 0), counts.get("total", 0) - sent)
    units = {"input_tokens": sent, "cache_read_tokens": read, "cache_write_tokens": written}
    units |= {"cache_write_1h_tokens": min(written, int(counts.get("written 1h", 0))), "output_tokens": int(received)}
    return Usage(dict(origin.labels).get("model"), units, None, origin.variant, None if one_call else 0)


def digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=10).hexdigest()


def id_by_span(span: object, size: Size) -> str:
    """The id of a call that has none from its provider."""
    return digest(span, *size)


def _size(counts: Mapping[str, float]) -> Size:
    return counts.get("input"), counts.get("output")


def _call(record: Record) -> CallReport | None:
    attributes = record.attributes
    if not record.is_span and (fields := _AGENT_EVENTS.get(record.name.removeprefix("claude_code."))):
        if not (counts := _counts(attributes, fields)):
            return None
        origin = _origin(Rank.AGENT_EVENT, record)
        # A relay may give every reply one request id, so all that the event says goes into its own.
        known_by = map(attributes.get, ("request_id", "event.timestamp", "event.sequence"))
        time = None if "event.timestamp" in attributes else record.time
        return CallReport(origin, digest(origin.senders, *known_by, time, counts), record.time, counts)
    kind = _first(_KIND, attributes).lower()
    if record.name == _REPEATING_SPAN or kind == _REPEATING_KIND or not (record.is_span or record.name == _GENAI_EVENT):
        return _uncounted(Rank.COPY, record)
    if not kind and not _first(_GENAI_MODEL, attributes):  # As on Codex's spans.
        return _uncounted(Rank.COPY, record)
    if kind and kind not in _MODEL_CALLS:
        return _uncounted(Rank.UNKNOWN, record)
    counts = _counts(attributes, _GENAI)
    # A call that failed has no usage, and nor has the event that some senders write as a call starts.
    if not counts and (not kind or not record.is_span or "error.type" in attributes):
        return None
    origin = _origin(Rank.GENAI_CALL, record)
    by_span = id_by_span(record.span or (origin.senders, record.time), _size(counts))
    if response := text(attributes.get("gen_ai.response.id")):
        return CallReport(origin, digest(response), record.time, counts, record.span, record.parent, by_span)
    return CallReport(origin, by_span, record.time, counts, record.span, record.parent)


def _uncounted(rank: Rank, record: Record) -> CallReport | None:
    has_usage = any(map(record.attributes.get, _GENAI))
    return CallReport(_origin(rank, record), "", record.time, {}) if has_usage else None


def _sample(point: Point) -> CallReport | Sample | None:
    if point.name not in _METRICS:
        unread = point.value and _ABOUT_TOKENS.search(point.name)
        return CallReport(_origin(Rank.UNKNOWN, point), "", point.time, {}) if unread else None
    rank, split, meanings = _METRICS[point.name]
    if not (meaning := meanings.get(point.attributes.get(split))):
        return None
    counts = {meaning: _amount(point.value, meaning, _LARGEST_TOTAL)}
    if meaning == "input" and point.observations:
        counts["calls"] = _amount(point.observations, "calls", _LARGEST_TOTAL)
    series = digest(point.name, sorted(point.resource.items()), sorted(point.attributes.items()), point.start)
    return Sample(_origin(rank, point), series, point.start, point.time, counts, point.cumulative)


def _counts(attributes: Attributes, fields: Mapping[str, str]) -> dict[str, float]:
    counts: dict[str, float] = {}
    for name, meaning in fields.items():
        if meaning not in counts and (value := attributes.get(name)):
            counts[meaning] = _amount(value, meaning, _LARGEST_IN_A_CALL)
    return {meaning: count for meaning, count in counts.items() if count}


def _amount(value: object, meaning: str, largest: int) -> float:
    amount = number(value)
    if amount is None or not 0 <= amount <= (_MOST_DOLLARS if meaning == "dollars" else largest):
        raise ValueError("a count is negative, impossibly large or not a number")
    return amount


def _origin(rank: Rank, item: Record | Point) -> Origin:
    attributes, resource = item.attributes, item.resource
    values = {label: _first(names, attributes) or _first(names, resource) for label, names in _LABELS.items()}
    service = digest(values["service"])
    process = digest(service, *map(resource.get, _PROCESS))
    senders = (service, process, digest(process, values["session"])) if values["session"] else (service, process)
    variant = tier(_first(_TIER, attributes)) + ((("speed", "fast"),) if attributes.get("speed") == "fast" else ())
    return Origin(rank, senders, labels(**values), variant)


def _first(names: tuple[str, ...], attributes: Attributes) -> str:
    for name in names:
        if value := attributes.get(name):
            return str(value)[:300]
    return ""
