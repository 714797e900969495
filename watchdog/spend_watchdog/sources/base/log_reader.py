"""Reads a file of JSON lines from where the last poll stopped, dates its lines and keeps count of the bad ones."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from spend_watchdog.core.ports import Notice, Poll, Reading
from spend_watchdog.core.units import DAY, MINUTE

MOST_TOKENS = 10**11  # On one line. A larger count is a fault of the writer, and would trip every rule.
EVERY_LINE = (b"",)  # As markers.
_LONGEST_LINE = 16 * 1024 * 1024
_BLOCK = 256 * 1024
_LAST_LINES = 64 * 1024


class Line(NamedTuple):
    offset: int
    text: bytes
    finished: bool = True  # False for a last line with no newline yet. It will come again.
    too_long: bool = False  # `text` is only its start.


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

    def read_on(self, file: BinaryIO, markers: Sequence[bytes] = EVERY_LINE) -> Iterator[list[Line]]:
        """Block by block, the lines that hold a marker. The bookmark is past each block that it gives."""
        while block := os.pread(file.fileno(), _BLOCK, self.offset):
            size = block.rfind(b"\n") + 1
            if self.skipping:
                lines, self.skipping = [], not size
                size = block.find(b"\n") + 1 or len(block)
            elif size:
                lines = _marked(block, size, self.offset, markers)
            elif (size := _line_length(file, self.offset)) > _LONGEST_LINE:
                lines = [line._replace(too_long=True) for line in _marked(block, len(block), self.offset, markers)]
                size, self.skipping = _LONGEST_LINE, True
            else:
                block = os.pread(file.fileno(), size, self.offset)
                lines = _marked(block, len(block), self.offset, markers)
                if not block.endswith(b"\n"):
                    yield [line._replace(finished=False) for line in lines]
                    return
            self.move(file, self.offset + size)
            yield lines


def records_in(path: str, markers: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    """Bad lines are left out. They are reported when the log is followed."""
    with open(path, "rb") as file:
        for line in chain.from_iterable(Bookmark().read_on(file, markers)):
            with suppress(ValueError):
                yield parse(line.text)


def _marked(block: bytes, size: int, offset: int, markers: Sequence[bytes]) -> list[Line]:
    """Searching a block is much faster than splitting it, when few of its lines matter."""
    ends = {}
    for marker in markers:
        end = 0
        while end < size and (at := block.find(marker, end, size)) >= 0:
            end = ends[block.rfind(b"\n", 0, at) + 1] = block.find(b"\n", at) + 1 or size
    return [Line(offset + start, block[start:end]) for start, end in sorted(ends.items())]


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
        record = json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return record if isinstance(record, dict) else {}


class LogClock(NamedTuple):
    """Dates the lines of a log whose writer's clock differs from this host's."""

    now: float
    lead: float = 0  # Seconds by which the last line's date is later than the moment it was written.
    is_ahead: bool = False  # That date is still to come.
    backlog: bool = False  # The lines were there before the log was first read.

    def corrected(self, time: float) -> float:
        """When a line was written. Counting all future lines as now would pile hours of spend into one moment."""
        # Among live lines, or with a lead of days, a date in the past is more likely from a writer that is right.
        if self.is_ahead and (time > self.now + MINUTE or (self.backlog and self.lead < DAY)):
            time -= self.lead
        return max(0, min(time, self.now))


def clock_of(path: str, time_of: Callable[[dict[str, Any]], float], now: float, *, backlog: bool) -> LogClock:
    """Compare the last dated line with the file's modification time. `time_of` raises `ValueError` for no date."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        for text in reversed(os.pread(file.fileno(), _LAST_LINES, max(0, info.st_size - _LAST_LINES)).split(b"\n")):
            with suppress(ValueError, OverflowError):
                time = time_of(parse(text))
                return LogClock(now, time - min(info.st_mtime, now), time > now + MINUTE, backlog)
    return LogClock(now)


class BadLines:
    """One bad line is a warning. A run of them, across polls and restarts, is blindness and must not read as $0."""

    def __init__(self, poll: Poll) -> None:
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
        if self._run >= (50 if self._any_good else 2):
            reading.sound, reading.error = False, f"none of the last {self._run:,} lines could be read; {self._why}"
