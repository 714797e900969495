"""OpenAI's chat, Responses and embeddings APIs, and the services that copy them."""

import re
from collections.abc import Iterator

from spend_watchdog.clients.usage import openai
from spend_watchdog.clients.usage.fields import as_object, objects
from spend_watchdog.gateway.dialects.base import Dialect, Json, Request, Stream, count, variant
from spend_watchdog.gateway.errors import EXHAUSTED, Rejection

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
    hosts = (
        *("api.openai.com", "chatgpt.com", ".openai.azure.com", "openrouter.ai"),
        *("api.deepseek.com", "api.groq.com", "api.mistral.ai", "api.x.ai", "api.together.xyz", "api.fireworks.ai"),
        *("api.cerebras.ai", "api.deepinfra.com", "api.moonshot.ai", "api.perplexity.ai"),
    )
    metered = r"/(completions|responses(/compact)?|embeddings)$"
    free = (
        r"/(input_tokens|moderations|cancel|files|uploads(/[^/]+/(parts|complete))?|conversations(/[^/]+(/items)?)?"
        r"|traces/ingest|auth/keys|ps/mcp|analytics-events/events)$"
        # With a ChatGPT login, the rest of that site is accounts, settings and plug-ins.
        r"|^chatgpt\.com/(?!backend-api/(codex/|wham/tasks|(f/)?conversation|transcribe))"
    )
    stream = _Stream
    usage = staticmethod(openai.read)

    def describe(self, path: str, body: Json) -> Request:
        model = body.get("model") or _model_elsewhere(path, body)
        if path.endswith("/embeddings"):
            return Request(model, stream=False, max_output=0)
        prompt = body.get("prompt")  # The old completions API takes a list of prompts, and answers each.
        prompts = sum(isinstance(item, str | list) for item in prompt) if isinstance(prompt, list) else 1
        each = max(count(body.get("n")) or 1, count(body.get("best_of")) or 1)
        return Request(
            model=model,
            stream=bool(body.get("stream")),
            max_output=count(body.get("max_completion_tokens"), body.get("max_output_tokens"), body.get("max_tokens")),
            choices=min(each * max(prompts, 1), _MOST_CHOICES),
            background=bool(body.get("background")) and "/responses" in path,
            variant=variant(body, "service_tier", "speed"),
            messages=body.get("messages") or body.get("input") or prompt,
            preamble=[body.get("system"), body.get("instructions"), prompt],
            continues=body.get("previous_response_id") or body.get("conversation"),
        )

    def tool_results(self, body: Json) -> Iterator[tuple[Json, str]]:
        for item in objects(body.get("messages")) + objects(body.get("input")):
            if item.get("role") in ("tool", "function"):
                yield item, "content"
            elif item.get("type") in ("function_call_output", "custom_tool_call_output", "local_shell_call_output"):
                yield item, "output"
            elif item.get("type") == "shell_call_output":
                yield from ((run, name) for run in objects(item.get("output")) for name in ("stdout", "stderr"))

    def ask_for_usage(self, path: str, body: Json) -> bool:
        options = as_object(body.get("stream_options"))
        asked = options.get("include_usage") or as_object(body.get("usage")).get("include")  # The second: OpenRouter.
        if asked or body.get("stream") is not True or not path.endswith("/completions"):
            return False
        body["stream_options"] = options | {"include_usage": True}
        return True

    def error(self, rejection: Rejection) -> Json:
        kind = _TYPES.get(rejection.kind.status, "invalid_request_error")
        error = {"message": str(rejection), "type": kind, "param": None, "code": rejection.kind.code}
        if rejection.kind is EXHAUSTED:  # Unless LiteLLM finds these words in the body, aider retries for a minute.
            error["category"] = "invalid_request_error"
        return {"error": error}

    def upstream_path(self, path: str, base: str) -> str:
        """To OpenAI's SDK a base URL includes the version, so one with a path takes the place of the /v1."""
        return base + (path.removeprefix("/v1") if base and path.startswith("/v1/") else path)


def _model_elsewhere(path: str, body: Json) -> object:
    """Azure's path names a deployment, and OpenRouter takes a list of models to try in turn."""
    if deployment := re.search(r"/deployments/([^/]+)/", path):
        return deployment[1]
    return models[0] if isinstance(models := body.get("models"), list) and models else None
