"""OpenAI's chat, Responses and embeddings APIs, and the services that copy them."""

from spend_watchdog.clients.usage import openai
from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.gateway.dialects.base import Dialect, Json, Request, Stream, count
from spend_watchdog.gateway.errors import Rejection

_MOST_CHOICES = 10**6
_TYPES = {402: "insufficient_quota", 502: "server_error"}


class _Stream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._items: list[object] = []  # The last event of a response may not repeat them.

    def add(self, event: Json, state: Json | None = None) -> None:
        super().add(event, as_object(event.get("response")))
        self.failed |= event.get("type") == "response.failed"
        if event.get("type") == "response.output_item.done":
            self._items.append(event.get("item"))

    def whole(self) -> Json:
        return super().whole() | ({"output": self._items} if self._items and not self.reply.get("output") else {})


class OpenAI(Dialect):
    provider = "openai"
    upstream = "https://api.openai.com/v1"
    variables = ("OPENAI_BASE_URL", "OPENAI_API_BASE")  # LangChain and LiteLLM read the second.
    hosts = ("api.openai.com", "chatgpt.com", ".openai.azure.com", "openrouter.ai")
    metered = r"/(completions|responses(/compact)?|embeddings)$"
    free = (
        r"/(input_tokens|moderations|cancel|files|uploads(/[^/]+/(parts|complete))?|conversations(/[^/]+(/items)?)?)$"
    )
    stream = _Stream
    usage = staticmethod(openai.read)

    def describe(self, path: str, body: Json) -> Request:
        if path.endswith("/embeddings"):
            return Request(body.get("model"), stream=False, max_output=0)
        prompt = body.get("prompt")  # The old completions API takes a list of prompts, and answers each.
        prompts = sum(isinstance(item, str | list) for item in prompt) if isinstance(prompt, list) else 1
        each = max(count(body.get("n")) or 1, count(body.get("best_of")) or 1)
        return Request(
            model=body.get("model"),
            stream=bool(body.get("stream")),
            max_output=count(body.get("max_completion_tokens"), body.get("max_output_tokens"), body.get("max_tokens")),
            choices=min(each * max(prompts, 1), _MOST_CHOICES),
            background=bool(body.get("background")) and "/responses" in path,
            messages=body.get("messages") or body.get("input") or prompt,
            preamble=[body.get("system"), body.get("instructions"), prompt],
            continues=body.get("previous_response_id") or body.get("conversation"),
        )

    def error(self, rejection: Rejection) -> Json:
        kind = _TYPES.get(rejection.kind.status, "invalid_request_error")
        return {"error": {"message": str(rejection), "type": kind, "param": None, "code": rejection.kind.code}}

    def upstream_path(self, path: str, base: str) -> str:
        return base + (path.removeprefix("/v1") if path.startswith("/v1/") else path)  # The base has its own version.
