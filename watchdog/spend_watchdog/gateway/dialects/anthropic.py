"""Anthropic's Messages API."""

from collections.abc import Iterator

from spend_watchdog.clients.usage import anthropic
from spend_watchdog.clients.usage.fields import as_object, objects
from spend_watchdog.gateway.dialects.base import Dialect, Json, Request, Stream, count, variant
from spend_watchdog.gateway.errors import Rejection

_TYPES = {402: "billing_error", 403: "permission_error", 413: "request_too_large", 502: "api_error"}


class _Stream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[tuple[Json, list[str]]] = []  # The start of each, and its pieces.

    def add(self, event: Json, state: Json | None = None) -> None:
        super().add(event, as_object(event.get("message")))
        if event.get("type") == "message_start":
            self.final = False  # Its usage has yet to count the output.
        elif event.get("type") == "content_block_start":
            self._blocks.append((as_object(event.get("content_block")), []))
        elif event.get("type") == "content_block_delta" and self._blocks:
            delta = as_object(event.get("delta"))
            self._blocks[-1][1].append(str(delta.get("text") or delta.get("partial_json") or ""))

    def whole(self) -> Json:
        return super().whole() | {"content": [start | {"streamed": "".join(text)} for start, text in self._blocks]}


class Anthropic(Dialect):
    provider = "anthropic"
    upstream = "https://api.anthropic.com"
    variables = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE")  # The last two: LangChain, LiteLLM.
    hosts = ("api.anthropic.com",)
    metered = r"(^|/v1)/messages$"
    # Under /api/, Claude Code logs in, reads settings and sends telemetry.
    free = r"/(count_tokens|cancel|files|oauth/token|api/event_logging/.+|api/eval/.+)$|^api\.anthropic\.com/api/"
    stream = _Stream
    usage = staticmethod(anthropic.read)

    def describe(self, path: str, body: Json) -> Request:
        return Request(
            model=body.get("model"),
            stream=bool(body.get("stream")),
            max_output=count(body.get("max_tokens")),
            variant=variant(body, "service_tier", "speed"),
            messages=body.get("messages"),
            preamble=body.get("system"),
            continues=as_object(body.get("thread")).get("previous_message_id"),
        )

    def tool_results(self, body: Json) -> Iterator[tuple[Json, str]]:
        for message in objects(body.get("messages")):
            blocks = objects(message.get("content"))
            yield from ((block, "content") for block in blocks if block.get("type") == "tool_result")

    def error(self, rejection: Rejection) -> Json:
        kind = _TYPES.get(rejection.kind.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(rejection)}}

    def upstream_path(self, path: str, base: str) -> str:
        """Anthropic's SDK adds the /v1 to a base URL. Others, such as opencode's, expect it to be there."""
        if path.startswith("/v1/"):
            return base.removesuffix("/v1") + path
        return (base or "/v1") + path if path.startswith(("/messages", "/models", "/files")) else base + path
