"""Follows a table in an agent's SQLite store as if it were a log, without making the agent wait or changing a file."""

import errno
import os
import sqlite3
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

import msgspec

from spend_watchdog.core.text import safe
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_files import WAL, Stamp
from spend_watchdog.sources.base.log_format import Call, LogFormat, Record, State, logged_cost, text_at
from spend_watchdog.sources.base.log_reader import Block, Bookmark, digest

DEEPEST_SUB_AGENT = 16
_ROWS_PER_BLOCK = 250
_BYTES_PER_BLOCK = 4 * 1024 * 1024
_LATEST_WATCHED = 20  # So many of the last rows are looked at again for changes, finished or not.
_MOST_WATCHED = 200  # A killed agent leaves a row that is never finished, so the oldest are given up.
_MOST_ANCHORS = 20
_LOCAL_PROVIDERS = ("ollama", "lmstudio", "llama.cpp", "vllm")  # Their models run on the user's own hardware.


class Session(NamedTuple):
    """What a row's record is told about the session that it belongs to."""

    root: str
    project: str | None = None  # The root's folder.
    opened: float | None = None  # When the root began.
    created: float | None = None  # When this session did.


class StoreFormat(LogFormat):
    """`calls` is given a record of `id`, `time` (Unix milliseconds), the fields of `Session`, and the JSON as `data`.

    New rows are found by their rowid. SQLite gives a deleted row's rowid to the next one, so the state holds
    `anchors`: the rowids and ids of the last row that was read and of some before it. Reading goes on after the
    latest that is still there. For rows that may be updated in place, `watched` holds a hash by rowid.
    `share` is about how much of the table has been read.
    """

    table: ClassVar[str]
    columns: ClassVar[str]  # SQL for a row's `id`, `session` and `time`, and for what `data` needs.
    is_store = True
    markers = (b"{",)  # Any row that cannot be read may hide a call.
    most_bad_lines = 3  # No row is torn, as a line may be.

    @abstractmethod
    def data(self, row: sqlite3.Row) -> bytes:
        """The row's JSON."""

    @abstractmethod
    def session(self, db: sqlite3.Connection, id: str) -> Session: ...

    def is_unfinished(self, data: bytes) -> bool:
        """Whether the agent has yet to write the counts into this row."""
        return False

    def check(self, db: sqlite3.Connection) -> None:
        """Raise `sqlite3.Error` if the agent now keeps its calls in another table."""

    def read_on(self, file: BinaryIO, bookmark: Bookmark, state: State) -> Iterator[Block]:
        path = os.path.realpath(file.name)
        while True:
            before, error = Stamp.of(os.fstat(file.fileno())), None
            at_rest = not (_has_bytes(path + WAL) or _has_bytes(path + "-journal"))
            try:
                with closing(_connect(path, at_rest)) as db:
                    lines, progress = self._next_rows(db, state)
            except sqlite3.Error as raised:
                error = OSError(errno.EIO, f"{safe(str(raised), 100)}. Has {self.agent} changed how it stores calls?")
            if at_rest and Stamp.of(os.fstat(file.fileno())) != before:
                return  # It changed while it was read with no lock. The next poll sees that, and reads it again.
            if error:
                raise error
            state.update(progress)
            if not lines:
                return
            yield Block(0, lines)

    def _next_rows(self, db: sqlite3.Connection, state: State) -> tuple[list[bytes], State]:
        """Watched rows that have changed, and a block of new ones. Also what the state is to be after them."""
        self.check(db)
        select = f"SELECT rowid AS number, {self.columns} FROM {self.table} WHERE rowid"
        anchors, known = list(state.get("anchors", ())), state.get("watched", {})
        while anchors and [row["id"] for row in db.execute(f"{select} = ?", anchors[-1][:1])] != anchors[-1][1:]:
            anchors.pop()
        after = anchors[-1][0] if anchors else 0
        again = ",".join(number for number in known if int(number) <= after)
        old = db.execute(f"{select} IN ({again}) ORDER BY rowid")
        new = db.execute(f"{select} > ? ORDER BY rowid LIMIT {_ROWS_PER_BLOCK}", (after,))
        session_of = cache(partial(self._session_or_alone, db))
        lines, seen, size = [], [], 0
        for row in (row for rows in (old, new) for row in rows):
            data = self.data(row)
            seen.append((str(row["number"]), data))
            if row["number"] > after or known[str(row["number"])] != _hash(data):
                lines.append(_line(row, data, session_of))
            if row["number"] > after:
                if len(anchors) > 1 and anchors[-1][0] - anchors[-2][0] < _ROWS_PER_BLOCK:
                    anchors.pop()
                anchors.append([row["number"], row["id"]])
                if (size := size + len(data)) >= _BYTES_PER_BLOCK:
                    break
        unfinished = [(number, data) for number, data in seen[:-_LATEST_WATCHED] if self.is_unfinished(data)]
        hashes = {number: _hash(data) for number, data in (unfinished + seen[-_LATEST_WATCHED:])[-_MOST_WATCHED:]}
        (last,) = db.execute(f"SELECT max(rowid) FROM {self.table}").fetchone()
        share = anchors[-1][0] / last if anchors and last else 1
        return lines, {"anchors": anchors[-_MOST_ANCHORS:], "watched": hashes, "share": share}

    def _session_or_alone(self, db: sqlite3.Connection, id: str) -> Session:
        """If the table of sessions has changed, the calls can still be counted."""
        with suppress(sqlite3.OperationalError, ValueError, TypeError):
            return self.session(db, id)
        return Session(id)


def call_of(
    record: Record,
    id: str,
    time: float,
    model: str | None,
    provider: str | None,
    found: Mapping[str, int],
    cost: object,
) -> Call:
    """The call of an agent that works with any provider, and logs input without the cache."""
    read, written = found.get("read", 0), found.get("written", 0)
    counts = {
        "input_tokens": found.get("uncached", 0) + read + written,
        "cache_read_tokens": read,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": found.get("written 1h", 0),
        "output_tokens": found.get("output", 0) + found.get("reasoning", 0),
    }
    call = Call(id, time, text_at(record, "project"), (Usage(model, counts, provider),), logged=logged_cost(cost))
    call.stated = 0 if provider in _LOCAL_PROVIDERS and not call.logged else None
    call.session, call.opened = text_at(record, "root"), record["opened"]
    return call


def _line(row: sqlite3.Row, data: bytes, session_of: Callable[[str], Session]) -> bytes:
    record = {"id": row["id"], "time": row["time"], **session_of(row["session"])._asdict()}
    return msgspec.json.encode(record | {"data": msgspec.Raw(data)})


def _hash(data: bytes) -> str:
    return digest(data)[:8]


def _connect(path: str, at_rest: bool) -> sqlite3.Connection:
    """Even a read-only connection would create a write-ahead log and its index, or write to the index."""
    options = "immutable=1" if at_rest else "mode=ro&readonly_shm=1"
    db = sqlite3.connect(f"{Path(path).as_uri()}?{options}", uri=True, timeout=1)
    db.row_factory, db.text_factory = sqlite3.Row, lambda text: text.decode(errors="replace")
    return db


def _has_bytes(path: str) -> bool:
    try:
        return os.path.getsize(path) > 0
    except FileNotFoundError:
        return False
