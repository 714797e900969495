"""Reads a file of JSON lines from where the last poll stopped, dates its lines and keeps count of the bad ones."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from io import BytesIO
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import msgspec

from spend_watchdog.core.ports import Notice, Poll, Reading
from spend_watchdog.core.units import DAY, MINUTE

MOST_TOKENS = 10**11  # On one line. A larger count is a fault of the writer, and would trip every rule.
MOST_BAD_LINES = 50
_LONGEST_LINE = 16 * 1024 * 1024
_BLOCK = 128 * 1024
_TAIL = 64 * 1024


class Block(NamedTuple):
    """Lines that follow one another, each with its newline."""

    offset: int
    lines: list[bytes]
    finished: bool = True  # False for a last line with no newline yet. It will come again.
    too_long: bool = False  # It is one line, of which only the start is given.

    def with_offsets(self) -> Iterator[tuple[int, bytes]]:
        return zip(accumulate(map(len, self.lines), initial=self.offset), self.lines, strict=False)


@dataclass
class Bookmark:
    offset: int = 0
    tail: str = ""  # A hash of the bytes just before the offset.
    skipping: bool = False  # The offset is inside a line that is too long.

    def fits(self, file: BinaryIO) -> bool:
        """False if the file was cut or rewritten, or is another one."""
        return not self.offset or _tail_before(file, self.offset) == self.tail

    def move(self, file: BinaryIO, offset: int) -> None:
        self.offset, self.tail = offset, _tail_before(file, offset)

    def read_on(self, file: BinaryIO, markers: Sequence[bytes] = ()) -> Iterator[Block]:
        """The bookmark is past each block that it gives. With markers, a block that holds none is given empty."""
        while data := os.pread(file.fileno(), _BLOCK, self.offset):
            size, too_long = data.rfind(b"\n") + 1, False
            if self.skipping:
                data, size, self.skipping = b"", data.find(b"\n") + 1 or len(data), not size
            elif not size and (size := _line_length(file, self.offset)) > _LONGEST_LINE:
                size, too_long, self.skipping = _LONGEST_LINE, True, True
            elif size > len(data):
                data = os.pread(file.fileno(), size, self.offset)
            lines = BytesIO(data).readlines() if not markers or has_any(data, markers) else []
            if lines and size < len(data):
                lines.pop()  # The start of the next block's first line.
            if data and not too_long and b"\n" not in data:
                yield Block(self.offset, lines, finished=False)
                return
            block = Block(self.offset, lines, too_long=too_long)
            self.move(file, self.offset + size)
            yield block


def has_any(text: bytes, markers: Sequence[bytes]) -> bool:
    return any(map(text.__contains__, markers))


def records_in(path: str, markers: Sequence[bytes], end: float = math.inf) -> Iterator[dict[str, Any]]:
    """Those of the lines that hold a marker. Bad ones are left out: they are reported when the log is followed."""
    with open(path, "rb", buffering=0) as file:
        for block in Bookmark().read_on(file, markers):
            for offset, line in block.with_offsets():
                if offset >= end:
                    return
                if has_any(line, markers):
                    with suppress(ValueError):
                        yield parse(line)


def _line_length(file: BinaryIO, start: int) -> int:
    """Measured a block at a time, so that a huge line is never in memory, and only up to just past the limit."""
    size = 0
    while size <= _LONGEST_LINE and (block := os.pread(file.fileno(), _BLOCK, start + size)):
        if b"\n" in block:
            return size + block.index(b"\n") + 1
        size += len(block)
    return size


def _tail_before(file: BinaryIO, offset: int) -> str:
    start = max(0, offset - 1024)
    return digest(os.pread(file.fileno(), offset - start, start))


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=12).hexdigest()


def parse(text: bytes) -> dict[str, Any]:
    """Raises `ValueError` unless it is JSON."""
    try:
        try:
            record = msgspec.json.decode(text)
        except ValueError:
            record = json.loads(text)  # Slower, but it takes a byte order mark, NaN and half of a surrogate pair.
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return record if isinstance(record, dict) else {}


class LogClock(NamedTuple):
    """Dates the lines of a log with one writer, whose clock may differ from this host's."""

    now: float
    lead: float = 0  # Seconds by which the last line's date is later than the moment it was written.
    is_ahead: bool = False  # That date is still to come.
    backlog: bool = False  # The lines were there before the log was first read.

    def corrected(self, time: float) -> float:
        """When a line was written. Counting all future lines as now would pile hours of spend into one moment."""
        # Among live lines, or with a lead of days, a date in the past is more likely from a writer that is right.
        if self.is_ahead and (time > self.now + MINUTE or (self.backlog and self.lead < DAY)):
            time -= self.lead
        return self.now if time > self.now else time if time > 0 else 0


def clock_of(path: str, time_of: Callable[[dict[str, Any]], float], now: float, *, backlog: bool) -> LogClock:
    """Compare the last dated line with the file's modification time. `time_of` raises `ValueError` for no date."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        for text in reversed(BytesIO(os.pread(file.fileno(), _TAIL, max(0, info.st_size - _TAIL))).readlines()):
            with suppress(ValueError, OverflowError):
                time = time_of(parse(text))
                return LogClock(now, time - min(info.st_mtime, now), time > now + MINUTE, backlog)
    return LogClock(now)


class BadLines:
    """One bad line is a warning. A run of them, across polls and restarts, is blindness and must not read as $0."""

    def __init__(self, poll: Poll, most: int = MOST_BAD_LINES) -> None:
        self._most = most
        self._notices: dict[str, Notice] = {}
        self._any_good, self._run, self._why = poll.memo.get("understanding", (False, 0, ""))

    def reset(self) -> None:
        self._any_good, self._run, self._why = True, 0, ""

    def add(self, notice: Notice) -> None:
        self._run, self._why = self._run + 1, notice.text
        self._notices[notice.key] = notice

    def report(self, reading: Reading) -> None:
        reading.notices += self._notices.values()
        reading.memo["understanding"] = [self._any_good, self._run, self._why]
        if self._run >= (self._most if self._any_good else 2):
            reading.sound, reading.error = False, f"none of the last {self._run:,} lines could be read; {self._why}"
