"""What a request's body says about its cost. The agent wrote it, so it may hold anything."""

import json
import re
from typing import Any

from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.core.usage import Variant

_BYTES_PER_TOKEN = 4
_PADDING_PER_ESCAPE = 3  # Many encoders spend six bytes on a character that has at most three.
# Images and files travel as base64, and cost far less than text of that length.
_ATTACHMENTS = [re.compile(start + rb"[\w+/=\\]{1000,}") for start in (b";base64,", b'"data": ?"')]
_LEAST_PER_ATTACHMENT = 1600
_ATTACHED_BYTES_PER_TOKEN = 500
_LARGEST_COUNT = 10**9
_MOST_CHOICES = 10**6
_FILE_REFERENCES = (b'"file_id"', b'"file_url"', b'"vector_store_ids"')


def parsed(text: bytes | bytearray) -> dict[str, Any]:
    """Empty unless it is a JSON object. What is wrong with it is for the provider to say."""
    try:
        return as_object(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def size(body: bytes) -> int:
    """Its input tokens, roughly. A tokenizer would cost more than the whole hop, and fit one vendor only."""
    attached = [match.end() - match.start() for pattern in _ATTACHMENTS for match in pattern.finditer(body)]
    padding = _PADDING_PER_ESCAPE * body.count(b"\\u")
    text = -((sum(attached) + padding - len(body)) // _BYTES_PER_TOKEN)
    return text + sum(max(_LEAST_PER_ATTACHMENT, length // _ATTACHED_BYTES_PER_TOKEN) for length in attached)


def max_output(request: dict[str, Any]) -> int | None:
    for name in ("max_completion_tokens", "max_output_tokens", "max_tokens"):
        if most := _count(request.get(name)):
            return min(most, _LARGEST_COUNT)
    return None


def choices(request: dict[str, Any]) -> int:
    """How many answers are generated and billed. The old completions API takes a list of prompts, and answers each."""
    each = max(_count(request.get("n")) or 1, _count(request.get("best_of")) or 1)
    prompt = request.get("prompt")
    prompts = sum(isinstance(item, str | list) for item in prompt) if isinstance(prompt, list) else 1
    return min(each * max(prompts, 1), _MOST_CHOICES)


def continued(request: dict[str, Any]) -> object:
    """What names the conversation so far, if the provider keeps it."""
    in_thread = as_object(request.get("thread")).get("previous_message_id")
    return request.get("previous_response_id") or request.get("conversation") or in_thread


def has_stored_input(request: dict[str, Any], body: bytes) -> bool:
    return bool(continued(request)) or any(reference in body for reference in _FILE_REFERENCES)


def cache_writes(body: bytes) -> tuple[str, ...]:
    if b'"cache_control"' not in body:
        return ()
    return ("cache_write_tokens", "cache_write_1h_tokens") if b'"1h"' in body else ("cache_write_tokens",)


def variant(request: dict[str, Any]) -> Variant:
    found = ((name, request.get(name)) for name in ("service_tier", "speed"))
    return tuple((name, value[:20]) for name, value in found if isinstance(value, str))


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
