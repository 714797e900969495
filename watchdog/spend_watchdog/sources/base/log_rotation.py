"""Follows a `usage-log` through rotation, truncation, copies and edits. A file is known by its inode.

A line with no id is known by its family, its offset and its text. So there are these ways to count it once:

    the same file, grown             go on from the offset, if the bytes before it are what they were
    trimmed or edited under one name go on after the last line that was read, wherever that now is
    the same, with that line gone    go on from the first line that is dated later than any that was read
    a copy                           go on from where the original was read to, in its family
    appended to an archive           from the original's first line on, take its family and its offsets
"""

import glob
import os
import re
import stat
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Poll, Reading
from spend_watchdog.core.units import DAY
from spend_watchdog.sources.base.log_reader import Bookmark, digest

_FILE, _FORMER, _WAITING = "file ", "former ", "waiting"  # In the memo.
_MOST_FORMER = 200
_RECENT_LINES = 8
_HEAD = 4096  # Bytes of the first line by which a file is recognized.
_COPY_WAIT = 2  # Seconds, for the original of what may be a copy to be truncated.
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".lz4")
_BYTES_PER_READING = 8 * 1024 * 1024
_LINES_PER_READING = 300

_Files = dict[str, tuple[str, os.stat_result]]  # By the memo's key: the path, and its status.


@dataclass(kw_only=True)
class Place(Bookmark):
    """How far one file has been read. It holds hashes, never the file's text."""

    path: str
    origin: str  # The path at which it was first seen.
    family: str  # Shared with its copies.
    head: str  # A hash of the first line.
    line: int = 0  # How many have been read.
    anchor: str = ""  # A hash of the last line that was read well.
    recent: list[str] = field(default_factory=list)  # Of the last few, since an edit may delete that one.
    stamp: list[int] = field(default_factory=list)  # Size and modification time when last read to its end.
    start: int = 0  # The lines before this offset were counted in another family, before a trim or an edit.
    shift: int = 0  # In an archive: the offset at which the lines of its present family begin.
    newest: float = 0  # The latest date of any line, leaving out those in the future.
    counted_until: float = 0  # After an edit that lost the place: the lines up to this date were read before.
    extra: dict[str, Any] = field(default_factory=dict)  # For the parser.

    @classmethod
    def restored(cls, known: dict[str, Any], path: str) -> "Place":
        """A copy to work on: the memo itself changes only when a reading is filed."""
        return replace(cls(**known), path=path, extra=dict(known["extra"]))

    def note_read(self, text: bytes, finished: bool) -> None:
        hashed = digest(text)
        self.recent = [*self.recent[1 - _RECENT_LINES :], hashed]
        if finished:
            self.anchor = hashed

    def is_new(self, line: "Line", date: float, now: float) -> bool:
        """False for a line that was counted under another identity. It is asked of each good line, in order."""
        if self.counted_until and self.counted_until < date <= now:
            self.counted_until = 0
        elif self.counted_until:
            self.start = line.offset + len(line.text)
        if date <= now and line.finished:
            self.newest = max(self.newest, date)
        return line.offset >= self.start


class Line(NamedTuple):
    place: Place  # Its `line` counts those before this one.
    offset: int
    text: bytes
    finished: bool  # This and the next are as in a `Block`.
    too_long: bool

    @property
    def identity(self) -> bytes:
        return f"{self.place.family} {self.offset - self.place.shift} ".encode() + self.text


def places_in(memo: Mapping[str, Any]) -> list[Place]:
    """Of the files that are followed, and then of those that were."""
    return [Place(**known) for prefix in (_FILE, _FORMER) for key, known in memo.items() if key.startswith(prefix)]


class RotatedLogs:
    """One poll's worth of following. It notes its progress in the reading's memo."""

    def __init__(self, poll: Poll, reading: Reading) -> None:
        self._poll, self._reading = poll, reading
        self._memo = ChainMap(reading.memo, dict(poll.memo))  # As it will be once the reading is filed.
        self._waiting: dict[str, float] = {}
        self._unlisted: set[str] = set()  # Known files that the config no longer names.
        self._bytes = self._lines = 0

    def lines(self, paths: Iterable[str]) -> Iterator[Line]:
        memo, listed = self._poll.memo, _regular_files(paths)
        files, errors = listed | self._departed(listed), []
        # Known files first, and short names before long, so that an original comes before its copy.
        for key, (path, info) in sorted(files.items(), key=lambda f: (f[0] not in memo, len(f[1][0]), f[1][0])):
            known = memo.get(key)
            is_unchanged = known and known["path"] == path and known["stamp"] == [info.st_size, info.st_mtime_ns]
            if is_unchanged or (not known and info.st_mtime < self._poll.since) or self._is_full():
                continue
            try:
                with suppress(FileNotFoundError):
                    yield from self._follow(key, path)
            except OSError as error:
                errors.append(f"cannot read {path}: {error.strerror}")
        self._memo[_WAITING] = self._waiting or None
        former = sorted(self._known(_FORMER), key=lambda key: self._memo[key]["stamp"][1:])
        self._memo.update(dict.fromkeys(former[:-_MOST_FORMER]))
        if errors:
            self._reading.error = errors[0] + (f", and {len(errors) - 1} more" if errors[1:] else "")
            if len(errors) == len(files):
                raise Failure(self._reading.error)

    def _is_full(self) -> bool:
        self._reading.more = self._bytes >= _BYTES_PER_READING or self._lines >= _LINES_PER_READING
        return self._reading.more

    def _departed(self, listed: _Files) -> _Files:
        """Known files that were rotated out of the listing. Their writer may not have noticed yet."""
        found = {}
        for key, known in self._known(_FILE).items():
            path = known["path"]
            if (file := listed.get(key)) is None:
                file = _regular_files([path]).get(key) or _files_beside(path).get(key)
                if not file or (file[0] == path and file[1].st_mtime <= self._poll.now - DAY):
                    self._retire(known)
                    self._memo[key] = None
                    continue
                found[key] = file
                if file[0] == path:
                    self._unlisted.add(key)
            if path != file[0] and known["head"] != known["anchor"]:
                self._retire(known)  # An editor, too, renames the old file and writes a new one in its place.
        return found

    def _follow(self, key: str, path: str) -> Iterator[Line]:
        with open(path, "rb") as file:
            info = os.fstat(file.fileno())
            if _key(info) != key:
                return  # Rotated this very moment. The next poll sorts it out.
            place = None
            if known := self._poll.memo.get(key):
                place = Place.restored(known, path)
                if not place.fits(file):
                    self._retire(known)
                    yield from self._rest_from_copy(place)
                    self._memo[key] = place = None
            if place := place or self._first_place(key, file, path):
                yield from self._read(key, file, place, [info.st_size, info.st_mtime_ns])

    def _rest_from_copy(self, place: Place) -> Iterator[Line]:
        """Copy-and-truncate leaves the lines written since the last poll in the copy alone: the longest one."""
        for key, (path, _) in sorted(_files_beside(place.path).items(), key=lambda file: -file[1][1].st_size):
            if path != place.path and key not in self._poll.memo and _is_named_after(path, place.origin):
                with suppress(OSError), open(path, "rb") as file:
                    if _head_of(file) == place.head and place.fits(file):
                        yield from self._read(key, file, replace(place, path=path), [])
                        return

    def _read(self, key: str, file: BinaryIO, place: Place, stamp: list[int]) -> Iterator[Line]:
        if not place.offset:
            place.head = _head_of(file)  # The first line may have been torn when it was last seen.
        before = place.offset - self._bytes
        heads = self._heads
        for block in place.read_on(file):
            for offset, text in block.with_offsets():
                if self._is_full():
                    place.move(file, offset)
                    place.skipping = False
                    break
                if heads and (head := digest(text[:_HEAD].strip())) in heads and head != place.head:
                    self._note_archived(place, offset, heads[head])
                yield Line(place, offset, text, block.finished, block.too_long)
                place.line += block.finished
                self._lines += 1
            self._bytes = place.offset - before
            if self._is_full():
                stamp = []
                break
        self._memo[key] = asdict(replace(place, stamp=stamp))

    @cached_property
    def _heads(self) -> dict[str, list[Place]]:
        """The places as the last poll left them, by their first line."""
        heads = defaultdict(list)
        for place in places_in(self._poll.memo):
            heads[place.head].append(place)
        return heads

    def _note_archived(self, place: Place, offset: int, alike: list[Place]) -> None:
        """Another file began with the line at `offset`. If it was appended here, its lines keep their ids."""
        for other in alike:
            # Workers can write identical lines, but at about the same time, and they leave them where they are.
            came_later = other.head != other.anchor and (place.stamp or place.shift)
            if other.origin != place.origin and (came_later or _head_at(other.path) != other.head):
                place.family, place.shift, place.start = other.family, offset - other.shift, offset + other.start
                return

    def _first_place(self, key: str, file: BinaryIO, path: str) -> Place | None:
        """Where to start in a file with no known past. None if it is too early to say."""
        if not (head := _head_of(file)):
            return None
        place = Place(path=path, origin=path, family=digest(os.fsencode(f"{path} {self._poll.now}")), head=head)
        if known := self._memo.get(_FORMER + digest(os.fsencode(path))):
            former = Place.restored(known, path)
            if former.head == head and former.fits(file):
                return former
            # A file of one repeated line cannot be told from a new one that starts the same way.
            if former.head != former.anchor and (_skip_to(file, former, place) or former.head == head):
                place.newest = former.newest
                if not place.start or place.anchor not in (former.anchor, *former.recent[-1:]):
                    place.counted_until = former.newest  # Its end is gone, or is yet to be written back.
        others = self._known(_FILE) | self._known(_FORMER)
        alike = {name: other for name, other in others.items() if other["head"] == head and other["origin"] != path}
        for name, other in alike.items():
            if name.startswith(_FORMER) or name in self._unlisted or _is_named_after(path, other["origin"]):
                if (original := Place.restored(other, path)).fits(file):
                    return replace(original, origin=path, extra={})
                # The original has grown since. Its lines have the same ids here, except those that it inherited.
                place.move(file, min(original.start, os.fstat(file.fileno()).st_size))
                return replace(place, family=original.family, start=place.offset)
        if alike.keys() & self._poll.memo.keys():
            # Workers can write identical files, so content alone proves no copy. Truncating the original does.
            since = self._poll.memo.get(_WAITING, {}).get(key, self._poll.now)
            if abs(self._poll.now - since) < _COPY_WAIT:
                self._waiting[key] = since
                return None
        return place

    def _retire(self, known: dict[str, Any]) -> None:
        """The file is no longer at its path. What comes there next may be an edited copy of it."""
        self._memo[_FORMER + digest(os.fsencode(known["path"]))] = known

    def _known(self, prefix: str) -> dict[str, dict[str, Any]]:
        return {key: known for key, known in self._memo.items() if known and key.startswith(prefix)}


def _key(info: os.stat_result) -> str:
    return f"{_FILE}{info.st_dev}:{info.st_ino}"


def _regular_files(paths: Iterable[str]) -> _Files:
    """By inode, so that a link to a file is not a second file."""
    files: _Files = {}
    for path in sorted(paths):
        with suppress(OSError):
            if stat.S_ISREG((info := os.stat(path)).st_mode) and not path.endswith(_COMPRESSED):
                files.setdefault(_key(info), (path, info))
    return files


def _files_beside(path: str) -> _Files:
    return _regular_files(glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*"), include_hidden=True))


def _head_of(file: BinaryIO) -> str:
    file.seek(0)
    first = file.readline(_HEAD)
    return digest(first.strip()) if first else ""


def _head_at(path: str) -> str:
    if _regular_files([path]):
        with suppress(OSError), open(path, "rb") as file:
            return _head_of(file)
    return ""


def _is_named_after(path: str, original: str) -> bool:
    """`usage.jsonl.1` and `usage-old.jsonl` after `usage.jsonl`; not `worker2.jsonl` after `worker.jsonl`."""
    return bool(re.match(re.escape(os.path.splitext(original)[0]) + r"[-._ ]", path))


def _skip_to(file: BinaryIO, former: Place, place: Place) -> bool:
    """Move `place` past the last line that was read before the file was edited or trimmed, if it is there."""
    anchors = {former.anchor, *former.recent}
    lines = (line for block in Bookmark().read_on(file) for line in block.with_offsets())
    for number, (offset, text) in enumerate(lines, 1):
        if (hashed := digest(text.strip())) in anchors:
            place.start, place.line, place.anchor, place.recent = offset + len(text), number, hashed, former.recent
    place.move(file, place.start)
    return bool(place.start)
