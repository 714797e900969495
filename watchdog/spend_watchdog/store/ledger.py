"""Charges by source and id. Changes wait in memory until a write succeeds, and count from the start."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from spend_watchdog.core.charges import Charge, Entry, Labels, Revision
from spend_watchdog.core.ports import Cover, Reading
from spend_watchdog.core.units import DAY
from spend_watchdog.core.usage import Usage

_COLUMNS = "id, starts, ends, usd, tokens, calls, labels, estimated, serial, revisions, usage"
_UPDATES = ", ".join(f"{column} = excluded.{column}" for column in _COLUMNS.split(", ")[1:])
# A seal any nearer than this was set by a clock that ran ahead, and would swallow new spend.
_NEVER_SEALED = 34 * DAY

Change = tuple[Entry | None, Entry | None]  # Before and after.


class Ledger:
    def __init__(self, db: sqlite3.Connection, key_of: Callable[[str], str] = str) -> None:
        """`key_of` gives what a source is filed under, which outlives its name."""
        self.db = db
        self._key_of = key_of
        self._unsaved: dict[tuple[str, str], Entry | None] = {}
        self._unsaved_memo: dict[tuple[str, str], Any] = {}
        # All at once, so that scheduling a poll never depends on the file.
        self._memos: dict[str, dict[str, Any]] = {}
        for source, key, value in db.execute("SELECT source, key, value FROM memos"):
            self._memos.setdefault(source, {})[key] = json.loads(value)
        row = db.execute("SELECT body FROM documents WHERE name = 'ledger'").fetchone()
        head = json.loads(row[0]) if row else {}
        self.serial: int = head.get("serial", 0)
        # By source: up to when ids may have been rolled up, and up to when even their fingerprints are gone.
        self.rolled_until: dict[str, float] = head.get("rolled_until", {})
        self.sealed_until: dict[str, float] = head.get("sealed_until", {})
        self.tidied: float | None = head.get("tidied")  # What the last tidying took to be the time.

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved or self._unsaved_memo)

    def memo(self, source: str) -> dict[str, Any]:
        return self._memos.setdefault(self._key_of(source), {})

    def record(self, source: str, reading: Reading, now: float) -> Iterator[Change]:
        """Take a reading in, and yield what it changes. Reading the same again changes nothing."""
        self.serial += 1
        memo, source = self.memo(source), self._key_of(source)
        covered = self._covered(source, reading.covers)
        for id in covered.keys() - {charge.id for charge in reading.charges} if covered else ():
            self._unsaved[source, id] = None
            yield covered[id], None
        for charge in reading.charges:
            if charge.start <= now < charge.end:
                charge = charge._replace(end=now)
            old = covered.pop(charge.id, None) or self._entry(source, charge.id)
            if old is None and self._was_rolled_up(source, charge, now, restamped=reading.keep_largest):
                continue
            if old and reading.keep_largest:  # A log may repeat a call under a later date.
                start, end = min(old.charge.start, charge.start), min(old.charge.end, charge.end)
                charge = _fuller(old.charge, charge)._replace(start=start, end=end)
            if old and old.charge == charge:
                continue
            revisions = old.revisions if old else ()
            if charge.is_long and (not revisions or revisions[-1][1:] != _size(charge)):
                revisions = (*revisions, Revision(now, *_size(charge)))
            new = self._unsaved[source, charge.id] = Entry(charge, old.serial if old else self.serial, revisions)
            yield old, new
        for key, value in reading.memo.items():
            if memo.get(key) != value:
                self._unsaved_memo[source, key] = memo[key] = value
                if value is None:
                    del memo[key]

    def entries(self, source: str, since: float) -> Iterator[Entry]:
        """Those that end at `since` or later, in no order."""
        return self._entries(self._key_of(source), since)

    def estimates(self, source: str) -> list[Entry]:
        source = self._key_of(source)
        rows = self.db.execute(f"SELECT {_COLUMNS} FROM charges WHERE source = ? AND estimated", (source,))
        saved = [_from_row(row) for row in rows if (source, row[0]) not in self._unsaved]
        unsaved = [entry for (owner, _), entry in self._unsaved.items() if owner == source and entry]
        return saved + [entry for entry in unsaved if entry.charge.estimated]

    def reprice(self, source: str, entry: Entry, charge: Charge) -> None:
        """Its earlier figures move in step with the price, or the change would pass for new spend."""
        revisions = tuple(
            past._replace(usd=past.usd * charge.usd // (entry.charge.usd or 1)) for past in entry.revisions
        )
        self._unsaved[self._key_of(source), charge.id] = Entry(charge, entry.serial, revisions)

    def _entries(self, source: str, since: float) -> Iterator[Entry]:
        for row in self.db.execute(f"SELECT {_COLUMNS} FROM charges WHERE source = ? AND ends >= ?", (source, since)):
            if (source, row[0]) not in self._unsaved:
                yield _from_row(row)
        for (owner, _), entry in self._unsaved.items():
            if owner == source and entry and entry.charge.end >= since:
                yield entry

    def write(self) -> None:
        """Call inside a transaction, and `written` once it has committed."""
        self.db.executemany(
            # Not a REPLACE, which would forget the grain of a merged charge that is priced again.
            f"""INSERT INTO charges (source, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                ON CONFLICT DO UPDATE SET {_UPDATES}""",
            (_to_row(source, entry) for (source, _), entry in self._unsaved.items() if entry),
        )
        self.db.executemany(
            "DELETE FROM charges WHERE source = ? AND id = ?",
            (key for key, entry in self._unsaved.items() if entry is None),
        )
        for key, value in self._unsaved_memo.items():
            if value is None:
                self.db.execute("DELETE FROM memos WHERE source = ? AND key = ?", key)
            else:
                self.db.execute("INSERT OR REPLACE INTO memos VALUES (?, ?, ?)", (*key, json.dumps(value)))
        head = {name: getattr(self, name) for name in ("serial", "rolled_until", "sealed_until", "tidied")}
        self.db.execute("INSERT OR REPLACE INTO documents VALUES ('ledger', ?)", (json.dumps(head),))

    def written(self) -> None:
        self._unsaved.clear()
        self._unsaved_memo.clear()

    def _entry(self, source: str, id: str) -> Entry | None:
        if (source, id) in self._unsaved:
            return self._unsaved[source, id]
        row = self.db.execute(f"SELECT {_COLUMNS} FROM charges WHERE source = ? AND id = ?", (source, id)).fetchone()
        return _from_row(row) if row else None

    def _covered(self, source: str, covers: list[Cover]) -> dict[str, Entry]:
        if not covers:
            return {}
        return {
            entry.charge.id: entry
            for entry in self._entries(source, min(cover.start for cover in covers))
            if any(start <= entry.charge.start < end and entry.charge.id.startswith(p) for p, start, end in covers)
        }

    def _was_rolled_up(self, source: str, charge: Charge, now: float, *, restamped: bool) -> bool:
        if source not in self.rolled_until or (charge.start >= self.rolled_until[source] and not restamped):
            return False
        if charge.end < min(self.sealed_until.get(source, 0), now - _NEVER_SEALED):
            return True
        found = self.db.execute("SELECT 1 FROM rolled WHERE fingerprint = ?", (fingerprint(source, charge.id),))
        return found.fetchone() is not None


def fingerprint(source: str, id: str) -> int:
    return int.from_bytes(blake2b(f"{source}\0{id}".encode(), digest_size=8).digest(), signed=True)


def encode_usage(usage: Iterable[Usage]) -> str | None:
    rows = [(part.model, dict(part.counts), part.provider, part.variant, part.request_size) for part in usage]
    return json.dumps(rows, separators=(",", ":")) if rows else None


def decode_usage(text: str | None) -> tuple[Usage, ...]:
    try:
        return tuple(
            Usage(model, dict(counts), provider, tuple(map(tuple, variant)), size)
            for model, counts, provider, variant, size in (json.loads(text) if text else ())
        )
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("a charge is garbled") from None


def _fuller(old: Charge, new: Charge) -> Charge:
    """Of two readings of one call, the one that shows more of it. A guess's dollars say nothing about that."""
    if old.estimated or new.estimated:
        return max(
            new,
            old,
            key=lambda charge: (charge.tokens, charge.calls, not charge.estimated, bool(charge.usage), charge.usd),
        )
    return max(old, new, key=_size)


def _size(charge: Charge) -> tuple[int, int, int]:
    return charge.usd, charge.tokens, charge.calls


@lru_cache(maxsize=4096)
def _encode(labels: Labels) -> str:
    return json.dumps(dict(labels), separators=(",", ":"))


@lru_cache(maxsize=4096)
def _decode(text: str) -> Labels:
    return tuple(json.loads(text).items())


def _to_row(source: str, entry: Entry) -> tuple[Any, ...]:
    charge, serial, revisions = entry
    history = json.dumps(revisions) if revisions else None
    return source, *charge[:6], _encode(charge.labels), charge.estimated, serial, history, encode_usage(charge.usage)


def _from_row(row: tuple[Any, ...]) -> Entry:
    id, start, end, usd, tokens, calls, labels, estimated, serial, history, usage = row
    try:
        revisions = tuple(Revision(*revision) for revision in json.loads(history)) if history else ()
        charge = Charge(id, start, end, usd, tokens, calls, _decode(labels), bool(estimated), decode_usage(usage))
        return Entry(charge, serial, revisions)
    except (ValueError, TypeError, AttributeError):
        raise sqlite3.DatabaseError("a charge is garbled") from None  # SQLite checks its structure, not the cells.
