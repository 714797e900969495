"""Fingerprints of a conversation's newest turn: what the model last did, and what it was told since.

An agent in a loop never sends the same request twice, because its context grows and every tool call gets
a new id. Its newest turn is the same each time.

Mere words, such as "OK", say little of what is being worked on. So a turn that follows them also depends on all
that the model has been told. A loop adds nothing new to that, while each new document does.
"""

import re
from collections import OrderedDict
from collections.abc import Callable
from hashlib import sha256
from itertools import takewhile
from typing import Any, NamedTuple

from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.gateway import requests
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


class _Move(NamedTuple):
    """What the model did: its tool calls, since the words around them vary. If it made none, its words."""

    digest: str
    only_words: bool


class Turns:
    def __init__(self) -> None:
        # Where the provider keeps the conversation, the model's last move was seen only in its reply.
        # Each comes with the fingerprint of the turn that it answered.
        self._moves: OrderedDict[str, tuple[_Move, str]] = OrderedDict()

    def fingerprint(self, request: Request) -> str:
        """Empty if the request is no conversation."""
        if not (items := request.messages):
            return ""
        # A request may end in a prefill, the first words of the answer. Many different prompts share one.
        earlier, prefill = _split_off(items if isinstance(items, list) else [items], _is_the_models)
        earlier, since = _split_off(earlier, lambda item: not _is_the_models(item))
        earlier, last = _split_off(earlier, _is_the_models)
        try:
            # A loop that never quotes the model grows by saying the same again.
            said = [request.model, _distinct(since), list(dict.fromkeys(_move([item]) for item in prefill))]
            if not last and (stored := _name(request.continues)):
                return self._continuing(stored, said)
            if not last:
                return _digest([said, request.preamble])
            if not (move := _move(last)).only_words:
                return _digest([said, move])
            told = [item for item in earlier if not _is_the_models(item)]
            return _digest([said, move, request.preamble, _distinct(told + since)])
        except RecursionError:
            return ""

    def _continuing(self, stored: str, said: list[object]) -> str:
        """Of a conversation that the provider keeps. The turn before stands for all that the model has been told."""
        if stored not in self._moves:
            return _digest([said, stored])
        move, before = self._moves[stored]
        newest = _digest([said, move])
        if not move.only_words:
            return newest
        return before if before.startswith(newest) else newest + _digest(before)

    def remember(self, reply: dict[str, Any], turn: str) -> None:
        output = [reply] if reply.get("role") == "assistant" else reply.get("output")  # Anthropic's is one message.
        if isinstance(output, list):
            for name in filter(None, (_name(reply.get("id")), _name(reply.get("conversation")))):
                self._moves[name] = _move(output), turn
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


def _distinct(items: list[Any]) -> list[str]:
    return list(dict.fromkeys(_digest(_bare(item)) for item in items))


def _move(items: list[Any]) -> _Move:
    parts: list[Any] = []
    calls: list[Any] = []
    for item in map(as_object, items):
        content = item.get("content", item)
        parts += content if isinstance(content, list) and _kind(item) not in _THOUGHTS else [content]
        calls += filter(None, (item.get("tool_calls"), item.get("function_call")))
    calls += (part for part in parts if _kind(part).endswith(("_call", "tool_use")))
    return _Move(_digest(_bare(calls or [part for part in parts if _kind(part) not in _THOUGHTS])), not calls)


def _unstamped(text: str) -> str:
    if header := _HEADER.match(text):
        text = _HEADER_STAMP.sub("", header[0]) + text[header.end() :]
    if any(mark in text for mark in _ENVELOPE):
        text = _ENVELOPE_STAMP.sub("", text)
    if _FOOTER_STAMP.search(end := text[-100:]):  # Only then is a long text copied.
        text = text[:-100] + _FOOTER_STAMP.sub("", end)
    return text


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
    return sha256(requests.encoded(value, order="deterministic")).hexdigest()[:16]
