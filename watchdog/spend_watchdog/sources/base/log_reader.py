"""Follows log files line by line, through rotation, truncation, copies and edits. A file is known by its inode."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import BinaryIO, NamedTuple

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Poll, Reading
from spend_watchdog.core.units import DAY
from spend_watchdog.sources.base.log_rotation import FILE, Lineage, Place, head_of, is_named_after, tail_before

LONGEST_LINE = 16 * 1024 * 1024
MOST_TOKENS = 10**11  # On one line. A larger count is a fault of the writer, and would trip every rule.
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".lz4")
_CHUNK = 1024 * 1024
_BYTES_PER_READING = 8 * _CHUNK
_LINES_PER_READING = 5000

_Files = dict[str, tuple[str, os.stat_result]]  # By key: the path, and its status.


class Line(NamedTuple):
    place: Place
    number: int
    offset: int
    text: bytes | None  # None for one that is too long.
    finished: bool  # False for a last line with no newline yet. It will come again.


class Follower:
    """One poll's worth of following. It notes its progress in the reading's memo."""

    def __init__(self, poll: Poll, reading: Reading) -> None:
        self._poll = poll
        self._reading = reading
        self._lineage = Lineage(poll, reading)
        self._files_in = cache(_files_in)
        self._bytes = self._lines = 0

    def lines(self, paths: Iterable[str]) -> Iterator[Line]:
        listed = _regular_files(paths)
        files = listed | self._departed(listed)
        errors = []
        # Known files first, and short names before long, so that an original comes before its copy.
        for key, (path, info) in sorted(
            files.items(), key=lambda f: (f[0] not in self._poll.memo, len(f[1][0]), f[1][0])
        ):
            known = self._poll.memo.get(key)
            if known and known["path"] == path and known["stamp"] == [info.st_size, info.st_mtime_ns]:
                continue
            if not known and info.st_mtime < self._poll.since:
                continue
            if self._is_full():
                break
            try:
                yield from self._follow(key, path)
            except FileNotFoundError:
                continue
            except OSError as error:
                errors.append(f"cannot read {path}: {error.strerror}")
        self._lineage.close()
        if errors:
            self._reading.error = errors[0] + (f", and {len(errors) - 1} more" if errors[1:] else "")
            if len(errors) == len(files):
                raise Failure(self._reading.error)

    def _is_full(self) -> bool:
        if self._bytes >= _BYTES_PER_READING or self._lines >= _LINES_PER_READING:
            self._reading.more = True
        return self._reading.more

    def _departed(self, listed: _Files) -> _Files:
        """Known files that were rotated out of the listing. Their writer may not have noticed yet."""
        found = {}
        for key, known in self._poll.memo.items():
            if not key.startswith(FILE):
                continue
            if (file := listed.get(key)) is None:
                file = _regular_files([known["path"]]).get(key) or self._beside(known["path"]).get(key)
                if not file or (file[0] == known["path"] and file[1].st_mtime <= self._poll.now - DAY):
                    self._lineage.retire(key, known)
                    continue
                found[key] = file
                if file[0] == known["path"]:
                    self._lineage.unlisted.add(key)
            if known["path"] != file[0] and known["head"] != known["anchor"]:
                # An editor, too, renames the old file and writes a new one in its place.
                self._lineage.retire(None, known)
        return found

    def _beside(self, path: str) -> _Files:
        return self._files_in(os.path.dirname(path))

    def _follow(self, key: str, path: str) -> Iterator[Line]:
        with open(path, "rb", buffering=_CHUNK) as file:
            info = os.fstat(file.fileno())
            if _key(info) != key:
                return  # Rotated this very moment. The next poll sorts it out.
            place = None
            if known := self._poll.memo.get(key):
                place = Place.restored(known, path)
                if not place.continues_in(file):
                    self._lineage.retire(key, known)
                    yield from self._rest_from_copy(place)
                    place = None
            if place := place or self._lineage.first_sight(key, file, path):
                yield from self._read(file, place)
                place.stamp = [] if self._reading.more else [info.st_size, info.st_mtime_ns]
                self._lineage.keep(key, place)

    def _rest_from_copy(self, place: Place) -> Iterator[Line]:
        """Copy-and-truncate leaves the lines written since the last poll in the copy alone: the longest one."""
        for key, (path, _) in sorted(self._beside(place.path).items(), key=lambda file: -file[1][1].st_size):
            if path != place.path and key not in self._poll.memo and is_named_after(path, place.origin):
                with suppress(OSError), open(path, "rb", buffering=_CHUNK) as file:
                    if place.offset and head_of(file) == place.head and place.continues_in(file):
                        copy = replace(place, path=path, stamp=[])
                        yield from self._read(file, copy)
                        self._lineage.keep(key, copy)
                        return

    def _read(self, file: BinaryIO, place: Place) -> Iterator[Line]:
        file.seek(place.offset)
        while not self._is_full():
            text = file.readline(_CHUNK)
            finished, size, too_long = text.endswith(b"\n"), len(text), place.skipping
            if size == _CHUNK and not finished and not too_long:
                size = _length_of_line(file, place.offset)
                too_long = size > LONGEST_LINE
                text = b"" if too_long else file.read(size)
                finished = text.endswith(b"\n")
                if too_long:
                    place.line += 1
                    yield Line(place, place.line, place.offset, None, finished=True)
                    file.seek(place.offset + LONGEST_LINE)
                    size = LONGEST_LINE
            if too_long:
                place.skipping = not finished
            elif finished:
                place.line += 1
                yield Line(place, place.line, place.offset, text, finished=True)
            elif text:
                yield Line(place, place.line + 1, place.offset, text, finished=False)
            if not size or not (finished or too_long):
                break
            place.offset += size
            self._bytes += size
            self._lines += 1
        place.tail = tail_before(file, place.offset)


def _key(info: os.stat_result) -> str:
    return f"{FILE}{info.st_dev}:{info.st_ino}"


def _regular_files(paths: Iterable[str]) -> _Files:
    """By inode, so that a link to a file is not a second file."""
    files: _Files = {}
    for path in sorted(paths):
        with suppress(OSError):
            if stat.S_ISREG((info := os.stat(path)).st_mode) and not path.endswith(COMPRESSED):
                files.setdefault(_key(info), (path, info))
    return files


def _files_in(folder: str) -> _Files:
    try:
        return _regular_files(os.path.join(folder, name) for name in os.listdir(folder))
    except OSError:
        return {}


def _length_of_line(file: BinaryIO, start: int) -> int:
    """Measured a chunk at a time, up to just past the limit. The file is left at `start`."""
    file.seek(start)
    size = 0
    while size <= LONGEST_LINE and (chunk := file.readline(_CHUNK)):
        size += len(chunk)
        if chunk.endswith(b"\n"):
            break
    file.seek(start)
    return size
