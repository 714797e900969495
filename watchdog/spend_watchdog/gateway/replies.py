"""Reads the usage out of a reply as its bytes go by."""

import zlib
from collections.abc import Mapping

from genai_prices.data_snapshot import get_snapshot

from spend_watchdog.clients.usage.fields import as_object, objects
from spend_watchdog.clients.usage.report import Report
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.text import safe
from spend_watchdog.gateway import requests
from spend_watchdog.gateway.calls import Call, Settlement
from spend_watchdog.gateway.dialects.base import Dialect, Json, is_failure, text_length

ENCODINGS = ("gzip", "deflate")  # Those that can be read here.

_LARGEST = 256_000_000  # Of a reply, or of one event in a stream.
_CHARACTERS_PER_TOKEN = 4


def provider_at(url: str) -> str | None:
    """Whose prices apply at this URL, if genai-prices knows."""
    try:
        return get_snapshot().find_provider(None, None, url).id
    except LookupError:
        return None


class Tap:
    def __init__(
        self, dialect: Dialect, call: Call, headers: Mapping[str, str], *, stream: bool, hide_usage: bool = False
    ) -> None:
        encoding = headers.get("Content-Encoding", "").lower()
        self._dialect = dialect
        self.call = call
        self._stream = dialect.stream() if stream else None
        self._served = headers.get("x-ms-served-model")  # Azure's body may only repeat the deployment's name.
        self._inflate = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in ENCODINGS else None
        self.hides = hide_usage and stream and not encoding  # Whether the agent gets less than the provider sends.
        self._just_hid = False
        self._pending = bytearray()
        self._unreadable = False
        self.reply: Json = {}  # Known once it has finished.
        self.notices: list[Notice] = []

    def feed(self, chunk: bytes) -> bytes:
        """Gives what the agent should get. While usage is hidden, a line is kept back until it is whole."""
        if self._unreadable:
            return chunk
        try:
            plain = self._inflate.decompress(chunk, _LARGEST) if self._inflate else chunk
        except zlib.error:
            self._unreadable = True
            return chunk
        self._pending += plain
        shown = []
        if self._stream and b"\n" in plain:
            *lines, self._pending = self._pending.split(b"\n")
            shown = [line for line in lines if self._take_line(line)]
        self._unreadable = len(self._pending) >= _LARGEST
        return b"\n".join([*shown, b""]) if self.hides else chunk

    def rest(self) -> bytes:
        """What `feed` has kept back of a reply that has ended."""
        line = self._pending
        if not self.hides:
            return b""
        self._pending = bytearray()
        return bytes(line) if self._take_line(line) else b""

    def add(self, event: Json) -> None:
        if self._stream:
            self._stream.add(event)

    def finish(self, *, answered: bool) -> Settlement | None:
        """None if the call has cost nothing."""
        whole = None if self._stream else requests.decoded(self._pending)
        if isinstance(whole, list):  # Gemini streams one array, unless it is asked for server-sent events.
            self._stream = self._dialect.stream()
            for event in objects(whole):
                self.add(event)
        if stream := self._stream:
            self._take_line(self._pending)
            self.reply, failed, seen = stream.whole(), stream.failed, stream.output
            has_output = seen or self.reply.get("output")
        else:
            self.reply = as_object(whole)
            failed, seen = is_failure(self.reply), len(self._pending) // _CHARACTERS_PER_TOKEN
            has_output = failed and any(text_length(self.reply.get(name)) for name in ("choices", "output", "content"))
        report = self._read()
        own, *others = (part._replace(model=part.model and safe(part.model, 200)) for part in report.parts)
        reported = (not stream or stream.final) and bool(own.tokens or report.stated)
        if failed and not reported and not has_output:
            return None  # An error that comes after the status 200 is billed no more than one that comes in its place.
        if not reported and self.call.max_output != 0:
            output = max(seen, own.counts.get("output_tokens", 0))
            own = own._replace(counts={**own.counts, "output_tokens": output})
        ended = reported or failed or self.reply.get("status") not in (None, "queued", "in_progress")
        settlement = Settlement(
            usage=(own, *others),
            stated=report.stated if reported else None,
            reported=reported,
            answered=answered and not failed,
            still_running=self.call.background and not ended,
        )
        self.notices += report.notices
        self._note_estimate(settlement)
        return settlement

    def _read(self) -> Report:
        read = self._dialect.usage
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
            self.notices.append(Notice("no usage", "a reply reported no usage, so it was charged an estimate"))

    def _take_line(self, line: bytearray) -> bool:
        """Whether the agent should get it. The blank line that ends a hidden event is hidden too."""
        event = requests.parsed(line[5:]) if line.startswith(b"data:") else {}
        if event:
            self.add(event)
        ends_hidden = self._just_hid and not line.strip()
        self._just_hid = self.hides and bool(event.get("usage")) and not event.get("choices") and "error" not in event
        return not (self._just_hid or ends_hidden)
