"""What a request's body says about its cost. The agent wrote it, so it may hold anything."""

import json
import re
from contextlib import suppress
from typing import Any, Literal

import msgspec

from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.gateway import errors

BYTES_PER_TOKEN = 4

_PADDING_PER_ESCAPE = 3  # Many encoders spend six bytes on a character that has at most three.
# Images and files travel as base64, and cost far less than text of that length.
_ATTACHMENTS = [re.compile(start + rb"[\w+/=\\]{1000,}") for start in (b";base64,", b'"data": ?"')]
_LEAST_PER_ATTACHMENT = 1600
_ATTACHED_BYTES_PER_TOKEN = 500
_FILE_REFERENCE = re.compile(rb'"(?:file_id|file_url|vector_store_ids|fileUri)"')
_MOST_VALUES = 5_000_000  # Each takes up to a hundred bytes once it is parsed, however few it took in the body.


def decoded(text: bytes | bytearray) -> object:
    """None unless it is JSON."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    with suppress(ValueError, RecursionError):
        return json.loads(text)  # Slower, but it takes half an emoji, which an agent sends after cutting a text short.
    return None


def parsed(text: bytes | bytearray) -> dict[str, Any]:
    """Empty unless it is a JSON object. What is wrong with it is for the provider to say."""
    return as_object(decoded(text))


def parsed_request(body: bytes | bytearray) -> dict[str, Any]:
    if len(body) > _MOST_VALUES and sum(map(body.count, b"[{,")) > _MOST_VALUES:
        raise errors.Rejection(errors.TOO_LARGE, f"the request is over the gateway's limit of {_MOST_VALUES:,} values")
    return parsed(body)


def encoded(value: object, order: Literal["deterministic"] | None = None) -> bytes:
    try:
        return msgspec.json.encode(value, order=order)
    except UnicodeError:
        return json.dumps(value, separators=(",", ":"), sort_keys=bool(order)).encode()


def size(body: bytes | bytearray) -> int:
    """Its input tokens, roughly. A tokenizer would cost more than the whole hop, and fit one vendor only."""
    attached = [match.end() - match.start() for pattern in _ATTACHMENTS for match in pattern.finditer(body)]
    padding = _PADDING_PER_ESCAPE * body.count(b"\\u")
    text = -((sum(attached) + padding - len(body)) // BYTES_PER_TOKEN)
    return text + sum(max(_LEAST_PER_ATTACHMENT, length // _ATTACHED_BYTES_PER_TOKEN) for length in attached)


def refers_to_files(body: bytes | bytearray) -> bool:
    return bool(_FILE_REFERENCE.search(body))


def cache_writes(body: bytes | bytearray) -> tuple[str, ...]:
    if b'"cache_control"' not in body:
        return ()
    return ("cache_write_tokens", "cache_write_1h_tokens") if b'"1h"' in body else ("cache_write_tokens",)
