"""Fingerprints of a conversation's newest turn: what the model last did, and what it was told since.

An agent in a loop never sends the same request twice, because its context grows and every tool call gets
a new id. Its newest turn is the same each time.
"""

import json
import re
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from itertools import takewhile
from typing import Any

from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.gateway.dialects.base import Request

_INCIDENTAL = frozenset(
    {"id", "call_id", "tool_call_id", "tool_use_id", "cache_control", "signature"}
    | {"internal_chat_message_metadata_passthrough"}  # Codex puts the time in it.
)
_ARGUMENTS = frozenset({"input", "arguments"})  # An id in there is the agent's own, and may be its progress.
_THOUGHTS = ("reasoning", "thinking", "redacted_thinking")
_MOST_REMEMBERED = 10_000

# What agents write around a tool's output. The same words within the output are the tool's own, and count.
_HEADER = re.compile(r"(?:(?!Output:).{1,100}\n){1,8}?Output:")
_HEADER_STAMP = re.compile(r"^(?:Chunk ID|Wall time):? .*\n", re.MULTILINE)
_ENVELOPE = ('"wall_time_seconds":', '"metadata":{"exit_code":')
_ENVELOPE_STAMP = re.compile(r'"(?:chunk_id|wall_time_seconds|duration_seconds)": ?(?:"\w*"|[\d.e+-]+)')
_FOOTER_STAMP = re.compile(r"^Process Group PGID: \d+$", re.MULTILINE)  # Gemini CLI's.


class Turns:
    def __init__(self) -> None:
        # Where the provider keeps the conversation, the model's last move was seen only in its reply.
        self._moves: OrderedDict[str, str] = OrderedDict()

    def fingerprint(self, request: Request) -> str:
        """Empty if the request is no conversation."""
        if not (items := request.messages):
            return ""
        # A request may end in a prefill, the first words of the answer. Many different prompts share one.
        earlier, prefill = _split_off(items if isinstance(items, list) else [items], _is_the_models)
        earlier, since = _split_off(earlier, lambda item: not _is_the_models(item))
        _, last = _split_off(earlier, _is_the_models)
        try:
            if last:
                before = _move(last)
            elif stored := _name(request.continues):
                before = self._moves.get(stored, stored)
            else:
                before = _digest(request.preamble)
            said = [_digest(_bare(item)) for item in since] + [_move([item]) for item in prefill]
            # A loop that never quotes the model grows by saying the same again.
            return _digest([request.model, before, list(dict.fromkeys(said))])
        except RecursionError:
            return ""

    def remember(self, reply: dict[str, Any]) -> None:
        output = [reply] if reply.get("role") == "assistant" else reply.get("output")  # Anthropic's is one message.
        if isinstance(output, list):
            for name in filter(None, (_name(reply.get("id")), _name(reply.get("conversation")))):
                self._moves[name] = _move(output)
                self._moves.move_to_end(name)
            while len(self._moves) > _MOST_REMEMBERED:
                self._moves.popitem(last=False)


def _split_off(items: list[Any], belongs: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    """The items before the run at the end that `belongs` accepts, and that run."""
    start = len(items) - sum(1 for _ in takewhile(belongs, reversed(items)))
    return items[:start], items[start:]


def _is_the_models(item: object) -> bool:
    kind = _kind(item)
    return as_object(item).get("role") == "assistant" or kind.endswith("_call") or kind in _THOUGHTS


def _move(items: list[Any]) -> str:
    """Its tool calls, since the words around them vary. If it made none, its words."""
    parts: list[Any] = []
    calls: list[Any] = []
    for item in map(as_object, items):
        content = item.get("content", item)
        parts += content if isinstance(content, list) and _kind(item) not in _THOUGHTS else [content]
        calls += filter(None, (item.get("tool_calls"), item.get("function_call")))
    calls += (part for part in parts if _kind(part).endswith(("_call", "tool_use")))
    return _digest(_bare(calls or [part for part in parts if _kind(part) not in _THOUGHTS]))


def _unstamped(text: str) -> str:
    if header := _HEADER.match(text):
        text = _HEADER_STAMP.sub("", header[0]) + text[header.end() :]
    if any(mark in text for mark in _ENVELOPE):
        text = _ENVELOPE_STAMP.sub("", text)
    return text[:-100] + _FOOTER_STAMP.sub("", text[-100:])


def _bare(value: object) -> object:
    if isinstance(value, str):
        return _unstamped(value)
    if isinstance(value, list):
        return [_bare(each) for each in value]
    if not isinstance(value, dict) or _kind(value) == "item_reference":
        return value
    return {key: each if key in _ARGUMENTS else _bare(each) for key, each in value.items() if key not in _INCIDENTAL}


def _kind(item: object) -> str:
    kind = as_object(item).get("type")
    return kind if isinstance(kind, str) else ""


def _name(value: object) -> str:
    name = value.get("id") if isinstance(value, dict) else value
    return name[:200] if isinstance(name, str) else ""


def _digest(value: object) -> str:
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
