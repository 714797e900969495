"""Reads the usage out of a reply as its bytes go by."""

import zlib
from collections.abc import Mapping
from typing import Any

from genai_prices.data_snapshot import get_snapshot

from spend_watchdog.clients.usage import anthropic, openai
from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.clients.usage.report import Report
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.text import safe
from spend_watchdog.gateway import requests
from spend_watchdog.gateway.calls import Settlement
from spend_watchdog.gateway.routes import CHAT, EMBEDDINGS, Route

ENCODINGS = ("gzip", "deflate")  # Those that can be read here.

_LARGEST = 256_000_000  # Of a reply, or of one event in a stream.
_CHARACTERS_PER_TOKEN = 4
_NOT_OUTPUT = frozenset(
    {"type", "role", "id", "signature", "stop_reason", "finish_reason", "native_finish_reason", "error"}
)


def provider_at(url: str) -> str | None:
    """Whose prices apply at this URL, if genai-prices knows."""
    try:
        return get_snapshot().find_provider(None, None, url).id
    except LookupError:
        return None


class Tap:
    def __init__(self, route: Route, headers: Mapping[str, str], *, stream: bool, background: bool) -> None:
        encoding = headers.get("Content-Encoding", "").lower()
        self._route = route
        self._stream = stream
        self._background = background
        self._served = headers.get("x-ms-served-model")  # Azure's body may only repeat the deployment's name.
        self._inflate = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in ENCODINGS else None
        self._pending = bytearray()
        self._unreadable = False
        self._usage: dict[str, Any] = {}
        self._final = not stream  # Anthropic opens a stream with a usage that has yet to count the output.
        self._failed = False
        self._output_seen = 0
        self._items: list[object] = []  # Of a Responses stream, whose last event may not repeat them.
        self._blocks: list[tuple[dict[str, Any], list[str]]] = []  # Of Anthropic's stream: each start, and its pieces.
        self.reply: dict[str, Any] = {}  # Of a stream, the latest state that it gave.
        self.notices: list[Notice] = []

    def feed(self, chunk: bytes) -> None:
        if self._unreadable:
            return
        try:
            chunk = self._inflate.decompress(chunk, _LARGEST) if self._inflate else chunk
        except zlib.error:
            self._unreadable = True
            return
        self._pending += chunk
        if self._stream and b"\n" in chunk:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                self._line(line)
        self._unreadable = len(self._pending) >= _LARGEST

    def finish(self, *, answered: bool) -> Settlement | None:
        """None if the call has cost nothing."""
        if self._stream:
            self._line(self._pending)
            self._assemble()
        else:
            self.reply = requests.parsed(self._pending)
            self._failed = _is_failure(self.reply)
            self._output_seen = len(self._pending) // _CHARACTERS_PER_TOKEN
        report = self._read()
        own, *others = (part._replace(model=part.model and safe(part.model, 200)) for part in report.parts)
        reported = self._final and bool(own.tokens or report.stated)
        if self._failed and not reported and not self._has_output():
            return None  # An error that comes after the status 200 is billed no more than one that comes in its place.
        if not reported and self._route != EMBEDDINGS:
            output = max(self._output_seen, own.counts.get("output_tokens", 0))
            own = own._replace(counts={**own.counts, "output_tokens": output})
        ended = reported or self._failed or self.reply.get("status") not in (None, "queued", "in_progress")
        settlement = Settlement(
            usage=(own, *others),
            stated=report.stated if reported else None,
            reported=reported,
            answered=answered and not self._failed,
            still_running=self._background and not ended,
        )
        self.notices += report.notices
        self._note_estimate(settlement)
        return settlement

    def _assemble(self) -> None:
        """Make of a stream's events what a plain reply would have been."""
        self.reply = self.reply | {"usage": self._usage}
        if self._items and not self.reply.get("output"):
            self.reply["output"] = self._items
        if self._blocks:
            self.reply["content"] = [start | {"streamed": "".join(pieces)} for start, pieces in self._blocks]

    def _read(self) -> Report:
        read = anthropic.read if self._route.vendor == "anthropic" else openai.read
        try:
            return read(self.reply | {"model": self._served} if self._served else self.reply)
        except ValueError as error:
            self.notices.append(Notice("usage unreadable", f"a reply's usage makes no sense: {error}"))
            return read({"model": self._served or self.reply.get("model")})

    def _note_estimate(self, settlement: Settlement) -> None:
        if settlement.still_running:
            text = "the stream of a background response broke off, so it was charged for the longest answer allowed"
            self.notices.append(Notice("background", text))
        elif settlement.answered and not settlement.reported:
            hint = ". Ask for it with stream_options.include_usage" if self._stream and self._route == CHAT else ""
            self.notices.append(Notice("no usage", f"a reply reported no usage, so it was charged an estimate{hint}"))

    def _has_output(self) -> bool:
        if self._stream:
            return bool(self._output_seen or self.reply.get("output"))
        return any(_length(self.reply.get(name)) for name in ("choices", "output", "content"))

    def _line(self, line: bytearray) -> None:
        if not line.startswith(b"data:") or not (event := requests.parsed(line[5:])):
            return
        state = as_object(event.get("response") or event.get("message")) or event
        if state is not event or state.get("model"):
            self.reply = state
        if usage := as_object(state.get("usage")):
            # Counts only grow, so a later null or 0 means that this event leaves one out.
            self._usage |= {name: value for name, value in usage.items() if value or name not in self._usage}
            self._final = event.get("type") != "message_start"
        self._failed |= _is_failure(state) or event.get("type") == "response.failed"
        if length := _length(event.get("delta") or event.get("choices")):
            self._output_seen += max(1, round(length / _CHARACTERS_PER_TOKEN))
        if event.get("type") == "response.output_item.done":
            self._items.append(event.get("item"))
        elif event.get("type") == "content_block_start":
            self._blocks.append((as_object(event.get("content_block")), []))
        elif event.get("type") == "content_block_delta" and self._blocks:
            delta = as_object(event.get("delta"))
            self._blocks[-1][1].append(str(delta.get("text") or delta.get("partial_json") or ""))


def _is_failure(state: dict[str, Any]) -> bool:
    return bool(state.get("error")) or state.get("type") == "error" or state.get("status") == "failed"


def _length(value: object) -> int:
    """Of all the text that a delta carries."""
    if isinstance(value, dict):
        return sum(_length(each) for name, each in value.items() if name not in _NOT_OUTPUT)
    if isinstance(value, list):
        return sum(map(_length, value))
    return len(value) if isinstance(value, str) else 0
