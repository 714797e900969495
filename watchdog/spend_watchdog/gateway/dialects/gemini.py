"""Google's Gemini API. Vertex has the same bodies, and the service behind a Google sign-in wraps them."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from spend_watchdog.clients.usage.fields import ELSEWHERE, FREE, Table, as_object, counts_in, objects, text, tier
from spend_watchdog.clients.usage.report import Report, unpriced
from spend_watchdog.core.usage import Usage
from spend_watchdog.gateway.dialects.base import Dialect, Json, Request, Stream, count, text_length
from spend_watchdog.gateway.errors import Rejection

# The units of what these lists count by modality. Text and documents have the price of the total.
_DETAILS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_USAGE: Table = {
    "promptTokenCount": "prompt",  # It includes the cached tokens, but not those of tools.
    "cachedContentTokenCount": "cached",
    "toolUsePromptTokenCount": "tools",
    "candidatesTokenCount": "candidates",  # It leaves out the thoughts.
    "thoughtsTokenCount": "thoughts",
    "totalTokenCount": "total",
    "trafficType": FREE,
    **dict.fromkeys((*_DETAILS, "serviceTier"), ELSEWHERE),
}
_STATUSES = {402: "RESOURCE_EXHAUSTED", 403: "PERMISSION_DENIED", 502: "UNAVAILABLE"}


class _Stream(Stream):
    def add(self, event: Json, state: Json | None = None) -> None:
        event = as_object(event.get("response")) or event
        self.failed |= bool(event.get("error"))
        self.usage |= as_object(event.get("usageMetadata"))  # A running total.
        self.reply |= {name: value for name, value in event.items() if value}
        for candidate in objects(event.get("candidates")):
            self.output += -(-text_length(candidate.get("content")) // 4)
            self.final |= bool(candidate.get("finishReason"))
            if grounding := candidate.get("groundingMetadata"):
                self.reply["groundingMetadata"] = grounding
        self.final |= bool(as_object(event.get("promptFeedback")).get("blockReason"))

    def whole(self) -> Json:
        return self.reply | {"usageMetadata": self.usage}


class Gemini(Dialect):
    upstream = "https://generativelanguage.googleapis.com"
    variables = ("GOOGLE_GEMINI_BASE_URL",)
    variables_are_safe = False  # A client of Vertex reads it too, and Gemini CLI takes it for a way of signing in.
    hosts = ("generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com")
    key_headers = ("x-goog-api-key", "?key", "Authorization")
    metered = r":(generateContent|streamGenerateContent)$"
    # Behind a sign-in, what does not generate is settings, quotas and telemetry.
    free = r":(countTokens|computeTokens|cancel)$|/v1internal:(?!\w*([gG]enerate|[cC]omplete|[cC]hat))\w+$"
    stream = _Stream

    def describe(self, path: str, body: Json) -> Request:
        request = as_object(body.get("request")) or body
        config = as_object(_field(request, "generationConfig"))
        named = re.search(r"/(?:models|tunedModels)/([^/]+):\w+$", path)
        # To go on with a long answer, a client sends the same request again with a token. That is no loop.
        continuation = _field(request, "continuationToken") or _field(config, "continuationToken")
        return Request(
            model=named[1] if named else body.get("model"),
            stream=path.endswith(":streamGenerateContent"),
            max_output=count(_field(config, "maxOutputTokens")),
            choices=min(count(_field(config, "candidateCount")) or 1, 1000),
            messages=None if continuation else [_as_message(content) for content in _each(request.get("contents"))],
            preamble=[_field(request, "systemInstruction"), _field(request, "cachedContent")],
            continues=_field(request, "cachedContent"),
        )

    def tool_results(self, body: Json) -> Iterator[tuple[Json, str]]:
        for content in _each((as_object(body.get("request")) or body).get("contents")):
            for part in _each(content.get("parts")):
                yield as_object(_field(part, "functionResponse")), "response"

    def usage(self, reply: Json) -> Report:
        reply = as_object(reply.get("response")) or reply
        unknown: list[str] = []
        metadata = reply.get("usageMetadata") or {}
        found = counts_in(metadata, _USAGE, "usageMetadata", unknown)
        sent = found.get("prompt", 0) + found.get("tools", 0)
        received = max(found.get("candidates", 0) + found.get("thoughts", 0), found.get("total", 0) - sent)
        counts = {"input_tokens": sent, "cache_read_tokens": found.get("cached", 0), "output_tokens": received}
        for field, unit in _DETAILS.items():
            for detail in objects(metadata.get(field)):
                if detail.get("modality") in ("AUDIO", "IMAGE", "VIDEO"):
                    name = unit.format(detail["modality"].lower())
                    counts[name] = counts.get(name, 0) + (count(detail.get("tokenCount")) or 0)
        for holder in (reply, *objects(reply.get("candidates"))):
            if isinstance(queries := as_object(holder.get("groundingMetadata")).get("webSearchQueries"), list):
                counts["web_searches"] = len(queries)
        model = text(reply.get("modelVersion")) or text(reply.get("model"))
        usage = Usage(model and model.removeprefix("models/"), counts, None, tier(metadata.get("serviceTier")))
        return Report((usage,), notices=unpriced(unknown))

    def error(self, rejection: Rejection) -> Json:
        code = rejection.kind.status
        return {"error": {"code": code, "message": str(rejection), "status": _STATUSES.get(code, "INVALID_ARGUMENT")}}

    def upstream_path(self, path: str, base: str) -> str:
        """A client names the version itself, so one at the end of the base would be doubled."""
        return (re.sub(r"/v1\w*$", "", base) if path.startswith("/v1") else base) + path


def _as_message(content: Json) -> Json:
    """In Anthropic's form, so that `repeats` can tell calls, results and thoughts apart."""
    parts = [_as_block(part) for part in _each(content.get("parts"))]
    return {"role": "assistant" if content.get("role") == "model" else "user", "content": parts}


def _as_block(part: Json) -> Json:
    if call := as_object(_field(part, "functionCall")):
        return {"type": "tool_use", "name": call.get("name"), "input": call.get("args")}
    if result := as_object(_field(part, "functionResponse")):
        # Each value as text, since an `id` within a result is the tool's own, and may be its progress.
        values = [[name, str(value)] for name, value in as_object(result.get("response")).items()]
        return {"type": "tool_result", "content": values, "parts": result.get("parts")}
    if part.get("thought"):
        return {"type": "thinking"}
    return {name: value for name, value in part.items() if name not in ("thoughtSignature", "thought_signature")}


def _field(holder: Json, name: str) -> Any:
    """Google takes `max_output_tokens` as well as `maxOutputTokens`."""
    return holder.get(name) or holder.get(_snake_case(name))


@cache
def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)


def _each(value: object) -> list[Json]:
    """Google takes one object in place of a list."""
    return [value] if isinstance(value, dict) else objects(value)
