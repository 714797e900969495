"""Which log is this? Tells a file that is new from one that was renamed, copied, trimmed or edited.

A line's identity is its family, its offset and its text. So there are three ways to count it once:

    the same file, grown             go on from the offset, if the bytes before it are what they were
    trimmed or edited under one name go on after the last line that was read, wherever that now is
    a copy                           go on from where the original was read to, in its family
"""

import os
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, BinaryIO

from spend_watchdog.core.ports import Poll, Reading

FILE = "file "
_FORMER, _WAITING = "former ", "waiting"
_MOST_FORMER = 200
_COPY_WAIT = 2  # Seconds, for the original of what may be a copy to be truncated.
_CHUNK = 1024 * 1024


@dataclass
class Place:
    """How far one file has been read. It holds hashes, never the file's text."""

    path: str
    origin: str  # The path at which it was first seen.
    family: str  # Shared with its copies.
    head: str  # Of the first line.
    offset: int = 0
    line: int = 0
    tail: str = ""  # Of the bytes just before the offset.
    anchor: str = ""  # Of the last line that was read well.
    stamp: list[int] = field(default_factory=list)  # Size and modification time when last read to its end.
    skipping: bool = False  # The offset is inside a line that is too long.
    start: int = 0  # The lines before this offset were counted in another family, before a trim or an edit.
    extra: dict[str, Any] = field(default_factory=dict)  # For the parser.

    @classmethod
    def restored(cls, known: dict[str, Any], path: str) -> "Place":
        """A copy to work on: the memo itself changes only when a reading is filed."""
        return replace(cls(**known), path=path, extra=dict(known["extra"]))

    def continues_in(self, file: BinaryIO) -> bool:
        if not self.offset:
            self.head = head_of(file)  # The first line may have been torn when it was last seen.
        return tail_before(file, self.offset) == self.tail


class Lineage:
    """The files that the memo knows, present and former, during one poll."""

    def __init__(self, poll: Poll, reading: Reading) -> None:
        self._poll = poll
        self._reading = reading
        self._waiting: dict[str, float] = {}
        self.unlisted: set[str] = set()  # Known files that the config no longer names. None can be a new one's twin.

    def keep(self, key: str, place: Place) -> None:
        known = self._reading.memo[key] = asdict(place)
        if key not in self._poll.memo:
            self._by_head[place.head][key] = known

    def retire(self, key: str | None, known: dict[str, Any]) -> None:
        """What `known` describes is no longer at its path. `key` is its file's, if that has ended too."""
        if key:
            self._reading.memo[key] = None
        former = _FORMER + digest(os.fsencode(known["path"]))
        self._reading.memo[former] = self._by_head[known["head"]][former] = known

    def first_sight(self, key: str, file: BinaryIO, path: str) -> Place | None:
        """Where to start in a file with no known past. None if it is too early to say."""
        if not (head := head_of(file)):
            return None
        place = Place(path, path, digest(os.fsencode(f"{path} {self._poll.now}")), head)
        former_key = _FORMER + digest(os.fsencode(path))
        if known := self._reading.memo.get(former_key, self._poll.memo.get(former_key)):
            former = Place.restored(known, path)
            if former.head == head and former.continues_in(file):
                return former
            # A file of one repeated line cannot be told from a new one that starts the same way.
            if former.head != former.anchor and not _skip_to(file, former.anchor, place) and former.head == head:
                place.family = former.family
        alike = {name: other for name, other in self._by_head[head].items() if other["origin"] != path}
        for name, other in alike.items():
            if name.startswith(_FORMER) or name in self.unlisted or is_named_after(path, other["origin"]):
                return _place_in_copy(file, place, Place.restored(other, path))
        if alike.keys() & self._poll.memo.keys():
            # Workers can write identical files, so content alone proves no copy. Truncating the original does.
            since = self._poll.memo.get(_WAITING, {}).get(key, self._poll.now)
            if abs(self._poll.now - since) < _COPY_WAIT:
                self._waiting[key] = since
                return None
        return place

    def close(self) -> None:
        """Note who is still waiting, and forget the oldest of the former files."""
        memo = self._reading.memo
        memo[_WAITING] = self._waiting or None
        if any(key.startswith(_FORMER) for key in memo):
            former = {key: known for key, known in {**self._poll.memo, **memo}.items() if key.startswith(_FORMER)}
            memo.update(dict.fromkeys(sorted(former, key=lambda key: former[key]["stamp"][1:])[:-_MOST_FORMER]))

    @cached_property
    def _by_head(self) -> defaultdict[str, dict[str, dict[str, Any]]]:
        index: defaultdict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        for key, known in self._poll.memo.items():
            if key.startswith((FILE, _FORMER)):
                index[known["head"]][key] = known
        return index


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=12).hexdigest()


def head_of(file: BinaryIO) -> str:
    file.seek(0)
    first = file.readline(4096).strip()
    return digest(first) if file.tell() else ""


def tail_before(file: BinaryIO, offset: int) -> str:
    start = max(0, offset - 1024)
    return digest(os.pread(file.fileno(), offset - start, start))


def is_named_after(path: str, original: str) -> bool:
    """`usage.jsonl.1` and `usage-old.jsonl` after `usage.jsonl`; not `worker2.jsonl` after `worker.jsonl`."""
    return bool(re.match(re.escape(os.path.splitext(original)[0]) + r"[-._ ]", path))


def _place_in_copy(file: BinaryIO, place: Place, original: Place) -> Place:
    if original.continues_in(file):
        return replace(original, origin=place.origin, stamp=[], extra={})
    # The original has grown since. Its lines have the same ids here, except those that it inherited.
    start = min(original.start, os.fstat(file.fileno()).st_size)
    return replace(place, family=original.family, offset=start, start=start)


def _skip_to(file: BinaryIO, anchor: str, place: Place) -> bool:
    """Move `place` past the last line that was read before the file was edited or trimmed, if it is there."""
    file.seek(0)
    number = 0
    while anchor and (text := file.readline(_CHUNK)):
        number += text.endswith(b"\n")
        if digest(text.strip()) == anchor:
            place.offset, place.line, place.anchor = file.tell(), number, anchor
    place.start = place.offset
    return bool(place.offset)
