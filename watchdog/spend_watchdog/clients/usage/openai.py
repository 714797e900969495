"""OpenAI's chat, Responses and embeddings APIs, the services that copy them, and Codex's logs.

They spell the same counts in several ways, and none gives a name another meaning, so one table reads them all.
"""

from collections.abc import Mapping
from typing import Any

from spend_watchdog.clients.usage.fields import (
    ELSEWHERE,
    FREE,
    UNPRICED,
    Table,
    as_object,
    counts_in,
    objects,
    text,
    tier,
)
from spend_watchdog.clients.usage.report import Report, unpriced
from spend_watchdog.clients.usage.stated import COST_FIELDS, stated_cost
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.usage import Usage

_INPUT_DETAILS: Table = {
    "cached_tokens": "cache_read_tokens",
    "cache_write_tokens": "cache_write_tokens",
    "cache_creation_tokens": "cache_write_tokens",  # LiteLLM
    "cache_write_tokens_details": {"ttl_30m_tokens": FREE, "ttl_12h_tokens": UNPRICED},
    "text_tokens": FREE,
    "audio_tokens": "input_audio_tokens",
    "image_tokens": "input_image_tokens",
    "video_tokens": "input_video_tokens",
}
_OUTPUT_DETAILS: Table = {
    "reasoning_tokens": "reasoning",
    "text_tokens": FREE,
    "audio_tokens": "output_audio_tokens",
    "image_tokens": "output_image_tokens",
    "accepted_prediction_tokens": FREE,
    "rejected_prediction_tokens": FREE,
}
_TOKENS: Table = {
    "prompt_tokens": "input_tokens",
    "prompt_tokens_details": _INPUT_DETAILS,
    "input_tokens": "input_tokens",
    "input_tokens_details": _INPUT_DETAILS,
    "completion_tokens": "output_tokens",
    "completion_tokens_details": _OUTPUT_DETAILS,
    "output_tokens": "output_tokens",
    "output_tokens_details": _OUTPUT_DETAILS,
    "reasoning_tokens": "reasoning",
    "cached_tokens": "cache_read_tokens",
    "total_tokens": "total",
}
_ROUTER_TOOLS: Table = {
    "web_search_requests": "web_searches",
    "tool_calls_requested": FREE,
    "tool_calls_executed": FREE,
}
USAGE: Table = {
    **_TOKENS,
    **COST_FIELDS,
    "service_tier": ELSEWHERE,
    # Codex
    "cached_input_tokens": "cache_read_tokens",
    "cache_write_input_tokens": "cache_write_tokens",
    "reasoning_output_tokens": "reasoning",
    "attribution": FREE,  # The same tokens again, by the item of the conversation.
    # DeepSeek
    "prompt_cache_hit_tokens": "cache_read_tokens",
    "prompt_cache_miss_tokens": FREE,
    # LiteLLM, in front of Claude
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
    # OpenRouter
    "server_tool_use": _ROUTER_TOOLS,
    "server_tool_use_details": _ROUTER_TOOLS,
    # The totals of a run of several calls, of which the other counts show only the last.
    "deferred_tools_details": {**_TOKENS, "turns": FREE},
    # xAI
    "server_side_tool_usage_details": {
        "web_search_calls": "web_searches",
        "x_search_calls": "social_searches",
        "file_search_calls": "storage_searches",
        "document_search_calls": "storage_searches",
        "code_interpreter_calls": "code_executions",
        "mcp_calls": FREE,
    },
    "num_server_side_tools_used": "tools",
    "context_details": FREE,
    # Timings, from Groq and Azure
    **dict.fromkeys(("queue_time", "prompt_time", "completion_time", "total_time", "latency_checkpoint"), FREE),
}
PICTURE: Table = {
    **_TOKENS,
    "cached_tokens_details": {"cached_image_tokens": "cache_image_read_tokens", "cached_text_tokens": FREE},
    "model": ELSEWHERE,
}
TOOL_USAGE: Table = {"web_search": {"num_requests": "web_searches"}, "image_gen": ELSEWHERE}

_PICTURE_MODEL = "gpt-image-2.6-sunburst"  # OpenAI's default, for a reply whose `tools` name none.
# Output tokens of a large picture, for a reply that shows one without its usage.
_PICTURE_TOKENS = {"low": 400, "medium": 1_600}
_BEST_PICTURE_TOKENS = 6_200
_PICTURE_GUESS = Notice(
    "usage image_generation_call", "a reply has a picture but not its tokens, so those of a large one are counted"
)


def read(reply: Mapping[str, Any], *, model: str | None = None, provider: str | None = None) -> Report:
    """`model` stands in where the reply names none. Raises ValueError for a garbage count."""
    unknown: list[str] = []
    notices: list[Notice] = []
    usage = reply.get("usage") or {}
    found = counts_in(usage, USAGE, "usage", unknown)
    if "prompt_tokens" not in usage and "input_tokens" not in usage:  # Some embeddings give only a total.
        found["input_tokens"] = max(found.get("input_tokens", 0), found.get("total", 0) - found.get("output_tokens", 0))
    tools_used = found.pop("tools", 0)
    counts = _units(found)
    variant = tier(reply.get("service_tier") or usage.get("service_tier"))
    parts = {"": Usage(text(reply.get("model")) or model, counts, provider, variant)}
    if "output" in reply or "tool_usage" in reply:
        if "server_side_tool_usage_details" not in usage:
            counts |= _hosted_tools(reply, unknown) | counts
        parts |= _pictures(reply, provider, unknown, notices)
    if tools_used and "server_side_tool_usage_details" not in usage:
        unknown.append("usage.num_server_side_tools_used")
    stated = stated_cost(usage, unknown)
    if unknown:
        notices += unpriced(unknown)
    return Report(tuple(parts.values()), tuple(parts), stated, tuple(notices) if stated is None else ())


def _units(found: Mapping[str, int]) -> dict[str, int]:
    """In the pricer's terms, where input includes the cached tokens and output the reasoning.

    OpenAI counts that way too. A service that does not gives itself away by a part that is larger than
    its whole, or by a total that is larger than input and output together.
    """
    counts = {"input_tokens": 0, "output_tokens": 0, **found}
    total, reasoning = counts.pop("total", 0), counts.pop("reasoning", 0)
    sent, received = counts["input_tokens"], counts["output_tokens"]
    cached = counts.get("cache_read_tokens", 0) + counts.get("cache_write_tokens", 0)
    if cached > sent or (cached != reasoning and total == sent + received + cached):
        sent += cached
    if total > sent + received and sent:  # Codex logs a full context window as a total with no input.
        received = total - sent
    elif reasoning > received and (not total or total != sent + received):
        received += reasoning
    return counts | {"input_tokens": sent, "output_tokens": received}


def _hosted_tools(reply: Mapping[str, Any], unknown: list[str]) -> dict[str, int]:
    """Tools that are billed by the use, and left out of `usage`."""
    tool_usage = reply.get("tool_usage")
    counts = counts_in(tool_usage, TOOL_USAGE, "tool_usage", unknown)
    for item in objects(reply.get("output")):
        kind = item.get("type")
        if kind == "web_search_call" and "web_search" not in as_object(tool_usage):
            if as_object(item.get("action")).get("type") not in ("open_page", "find_in_page"):
                counts["web_searches"] = counts.get("web_searches", 0) + 1
        elif kind == "file_search_call":
            counts["storage_searches"] = counts.get("storage_searches", 0) + 1
        elif kind == "code_interpreter_call" or as_object(item.get("environment")).get("container_id"):
            # A container is billed by its size and lifetime, however many replies use it. No reply shows those.
            unknown.append(f"output.{kind}")
    return counts


def _pictures(
    reply: Mapping[str, Any], provider: str | None, unknown: list[str], notices: list[Notice]
) -> dict[str, Usage]:
    """Another model draws them, at its own prices."""
    parts = {}
    unmeasured = 0
    for index, item in enumerate(objects(reply.get("output"))):
        if item.get("type") != "image_generation_call":
            continue
        if svg := item.get("svg_usage"):
            counts = _units(counts_in(svg, PICTURE, "output.svg_usage", unknown))
            parts[f"svg {index}"] = Usage(text(svg.get("model")), counts, provider)
        elif item.get("status") != "failed":
            unmeasured += _PICTURE_TOKENS.get(text(item.get("quality")) or "", _BEST_PICTURE_TOKENS)
    found = counts_in(as_object(reply.get("tool_usage")).get("image_gen"), PICTURE, "tool_usage.image_gen", unknown)
    if unmeasured and not found.get("output_tokens"):
        found["output_tokens"] = unmeasured
        notices.append(_PICTURE_GUESS)
    if found:
        counts = _units(found)
        counts.setdefault("output_image_tokens", counts["output_tokens"])
        named = (
            text(tool.get("model")) for tool in objects(reply.get("tools")) if tool.get("type") == "image_generation"
        )
        parts["pictures"] = Usage(next(named, None) or _PICTURE_MODEL, counts, provider)
    return parts
