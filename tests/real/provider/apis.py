"""A reply in the form of each API: as one JSON body, and as the events of a stream."""

import json
import time
from collections.abc import Iterator
from typing import NamedTuple

from tests.real.provider.model import Json, Reply, Request


class Encoded(NamedTuple):
    body: Json
    events: list[Json]


def anthropic_messages(request: Request, reply: Reply) -> Encoded:
    tokens, call = reply.tokens, reply.tool_call
    counts = {
        "input_tokens": tokens.input,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_write_5m + tokens.cache_write_1h,
        "output_tokens": tokens.output,
    }
    writes = {"ephemeral_5m_input_tokens": tokens.cache_write_5m, "ephemeral_1h_input_tokens": tokens.cache_write_1h}
    usage = counts | {"cache_creation": writes, "service_tier": "standard"}
    blocks: list[Json] = [{"type": "text", "text": reply.text}]
    if call:
        blocks.append({"type": "tool_use", "id": f"toolu_{reply.id}", "name": call.name, "input": call.arguments})
    stop = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
    message = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "model": request.model}

    start = message | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage | {"output_tokens": 1}}
    events = [
        {"type": "message_start", "message": start},
        *(event | {"index": index} for index, block in enumerate(blocks) for event in _block_events(block)),
        {"type": "message_delta", "delta": stop, "usage": counts},
        {"type": "message_stop"},
    ]
    return Encoded(message | stop | {"content": blocks, "usage": usage}, events)


def _block_events(block: Json) -> Iterator[Json]:
    if block["type"] == "text":
        empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    yield {"type": "content_block_start", "content_block": block | empty}
    yield {"type": "content_block_delta", "delta": delta}
    yield {"type": "content_block_stop"}


def openai_responses(request: Request, reply: Reply) -> Encoded:
    tokens = reply.tokens
    items = [_output_item(request, reply)] if tokens.output else []
    response = {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "completed",
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": tokens.prompt,
            "input_tokens_details": {"cached_tokens": tokens.cache_read},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.prompt + tokens.output,
        },
    }
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}},
        *(event | {"output_index": 0} for item in items for event in _item_events(item)),
    ]
    if request.route.startswith("WS chatgpt.com"):
        window = {"used_percent": 10, "window_minutes": 300, "reset_at": int(time.time()) + 3600}
        events.append({"type": "codex.rate_limits", "plan_type": "pro", "rate_limits": {"primary": window}})
    events.append({"type": "response.completed", "response": response})
    return Encoded(response, [event | {"sequence_number": number} for number, event in enumerate(events)])


def _output_item(request: Request, reply: Reply) -> Json:
    if call := reply.tool_call:
        item = {"id": f"fc_{reply.id}", "call_id": f"call_{reply.id}", "name": call.name, "status": "completed"}
        if call.namespace:
            item["namespace"] = call.namespace
        if isinstance(call.arguments, str):
            return item | {"type": "custom_tool_call", "input": call.arguments}
        return item | {"type": "function_call", "arguments": json.dumps(call.arguments)}
    if request.route.endswith("/compact") or '"compaction_trigger"' in request.text:
        return {"type": "compaction", "id": f"cmp_{reply.id}", "encrypted_content": "c3VtbWFyeQ=="}
    content = [{"type": "output_text", "text": reply.text, "annotations": []}]
    return {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": "completed", "content": content}


def _item_events(item: Json) -> Iterator[Json]:
    if item["type"] == "message":
        part, place = item["content"][0], {"item_id": item["id"], "content_index": 0}
        yield {"type": "response.output_item.added", "item": item | {"content": []}}
        yield {"type": "response.content_part.added", **place, "part": part | {"text": ""}}
        yield {"type": "response.output_text.delta", **place, "delta": part["text"]}
    elif item["type"] == "function_call":
        yield {"type": "response.output_item.added", "item": item | {"arguments": ""}}
        yield {"type": "response.function_call_arguments.delta", "item_id": item["id"], "delta": item["arguments"]}
    else:
        yield {"type": "response.output_item.added", "item": item}
    yield {"type": "response.output_item.done", "item": item}


def openai_chat(request: Request, reply: Reply) -> Encoded:
    tokens, call = reply.tokens, reply.tool_call
    message: Json = {"role": "assistant", "content": reply.text}
    if call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        message["tool_calls"] = [{"index": 0, "id": f"call_{reply.id}", "type": "function", "function": function}]
    usage: Json = {
        "prompt_tokens": tokens.prompt,
        "prompt_tokens_details": {"cached_tokens": tokens.cache_read},
        "completion_tokens": tokens.output,
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.prompt + tokens.output,
    }
    openrouter = "openrouter.ai" in request.route  # It always sends usage, and states the cost.
    if openrouter:
        usage["cost"] = reply.usd
    finish = "tool_calls" if call else "stop"
    completion = {"id": f"chatcmpl-{reply.id}", "created": int(time.time()), "model": request.model}

    chunk = completion | {"object": "chat.completion.chunk"}
    events = [
        chunk | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
    ]
    if openrouter or (request.body.get("stream_options") or {}).get("include_usage"):
        events.append(chunk | {"choices": [], "usage": usage})
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return Encoded(completion | {"object": "chat.completion", "choices": choices, "usage": usage}, events)


def gemini(request: Request, reply: Reply) -> Encoded:
    tokens, call = reply.tokens, reply.tool_call
    part: Json = {"text": reply.text}
    if call:
        part = {"functionCall": {"name": call.name, "args": call.arguments}, "thoughtSignature": "c2ln"}
    body = {
        "responseId": reply.id,
        "modelVersion": request.model,
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP", "index": 0}],
        "usageMetadata": {
            "promptTokenCount": tokens.prompt,
            "cachedContentTokenCount": tokens.cache_read,
            "candidatesTokenCount": tokens.output - tokens.reasoning,
            "thoughtsTokenCount": tokens.reasoning,
            "totalTokenCount": tokens.prompt + tokens.output,
        },
    }
    return Encoded(body, [body])


# By the end of the path.
APIS = {
    "/v1/messages": anthropic_messages,
    "/responses": openai_responses,
    "/responses/compact": openai_responses,
    "/chat/completions": openai_chat,
    ":generateContent": gemini,
    ":streamGenerateContent": gemini,
}
