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


def refers_to_files(body: bytes) -> bool:
    return any(reference in body for reference in _FILE_REFERENCES)


def cache_writes(body: bytes) -> tuple[str, ...]:
    if b'"cache_control"' not in body:
        return ()
    return ("cache_write_tokens", "cache_write_1h_tokens") if b'"1h"' in body else ("cache_write_tokens",)


def variant(request: dict[str, Any]) -> Variant:
    found = ((name, request.get(name)) for name in ("service_tier", "speed"))
    return tuple((name, value[:20]) for name, value in found if isinstance(value, str))
