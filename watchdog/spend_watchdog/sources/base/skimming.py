"""Picks the few lines that matter out of a log of gigabytes, without splitting the rest into lines."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from spend_watchdog.sources.base.log_reader import LONGEST_LINE
from spend_watchdog.sources.base.log_rotation import tail_before

_BLOCK = 1024 * 1024


class Marked(NamedTuple):
    offset: int
    text: bytes | None  # None for a line that is too long.
    finished: bool = True  # False for a last line with no newline yet. It will come again.


@dataclass
class Bookmark:
    offset: int = 0
    tail: str = ""  # A hash of the bytes just before the offset.
    skipping: bool = False  # The offset is inside a line that is too long.

    def fits(self, file: BinaryIO) -> bool:
        """False if the file was cut or rewritten, or is another one."""
        return not self.offset or tail_before(file, self.offset) == self.tail

    def skim(self, file: BinaryIO, markers: Sequence[bytes]) -> Iterator[list[Marked]]:
        """Block by block, the lines that hold a marker. The bookmark is past each block that it gives."""
        size = _BLOCK
        while block := os.pread(file.fileno(), size, self.offset):
            start = (block.find(b"\n") + 1 or len(block)) if self.skipping else 0
            end = max(start, block.rfind(b"\n") + 1)
            if end:
                lines = [Marked(self.offset + a, block[a:b]) for a, b in _marked(block, start, end, markers)]
                self.skipping = not block.endswith(b"\n", 0, end)
            elif len(block) < size:
                if any(marker in block for marker in markers):
                    yield [Marked(self.offset, block, finished=False)]
                return
            elif size < LONGEST_LINE:
                size *= 4
                continue
            else:
                lines = [Marked(self.offset, None)] if any(marker in block for marker in markers) else []
                end, self.skipping = len(block), True
            self.offset, size = self.offset + end, _BLOCK
            self.tail = tail_before(file, self.offset)
            yield lines


def _marked(block: bytes, start: int, end: int, markers: Sequence[bytes]) -> list[tuple[int, int]]:
    spans = set()
    for marker in markers:
        after = start
        while (at := block.find(marker, after, end)) >= 0:
            after = block.find(b"\n", at)
            spans.add((block.rfind(b"\n", 0, at) + 1, after))
    return sorted(spans)
