"""Charges by source and id. Changes wait in memory until a write succeeds, and count from the start."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from spend_watchdog.core.charges import Charge, Entry, Revision
from spend_watchdog.core.ports import Cover, Reading
from spend_watchdog.core.units import DAY, QUARTER_HOUR
from spend_watchdog.store import sums
from spend_watchdog.store.rows import COLUMNS, decode_labels, fingerprint, from_row, to_row
from spend_watchdog.store.sums import FOR_EVER, Span

_UPDATES = ", ".join(f"{column} = excluded.{column}" for column in COLUMNS.split(", ")[1:])
# Rows in the form of `COLUMNS`: one for all the calls in each step of a window, and one for each charge that lasts a
# while. Its parameters are those of `sums.BRIEF`, then the step in milliseconds.
_BY_STEP = f"""SELECT '', max(starts), max(ends), CAST(total(usd) AS INTEGER), CAST(total(tokens) AS INTEGER),
                      CAST(total(calls) AS INTEGER), '{{}}', max(estimated), max(serial), NULL, NULL
               FROM charges {sums.BRIEF} GROUP BY CAST(starts / {QUARTER_HOUR} AS INTEGER),
               CASE WHEN starts = ends THEN CAST(round(starts * 1000) AS INTEGER) / ? ELSE id END"""
_IDS_A_QUERY = 500
# A seal any nearer than this was set by a clock that ran ahead, and would swallow new spend.
_NEVER_SEALED = 34 * DAY

Change = tuple[Entry | None, Entry | None]  # Before and after.


@dataclass
class Head:
    """What the ledger remembers besides its charges and memos. It is stored as JSON, so add fields with defaults."""

    serial: int = 0  # Of the latest reading.
    newest: float = 0  # The latest start of any charge.
    redated: float = 0  # The latest start that a charge got when it was read again under a later date.
    tidied: float | None = None  # What the last tidying took to be the time.
    # The others are by source.
    rolled_until: dict[str, float] = field(default_factory=dict)  # Older charges may have been merged.
    sealed_until: dict[str, float] = field(default_factory=dict)  # Of older ones, even the fingerprints are gone.
    unmerged_from: dict[str, list[float]] = field(default_factory=dict)  # Where merging goes on: to quarters, to days.
    priced_with: dict[str, str] = field(
        default_factory=dict
    )  # Stands for the prices that its estimates were made with.


class Ledger:
    def __init__(self, db: sqlite3.Connection, key_of: Callable[[str], str] = str) -> None:
        """`key_of` gives what a source is filed under, which outlives its name."""
        self.db = db
        self.key_of = key_of
        self.head = Head()
        # By source and id: what the database has, and what it is to have.
        self._unsaved: defaultdict[str, dict[str, Change]] = defaultdict(dict)
        self._unsaved_memo: dict[tuple[str, str], Any] = {}
        self._memos: dict[str, dict[str, Any]] = {}

    def load(self) -> None:
        """Every memo is read now, so that scheduling a poll never depends on the file."""
        for source, key, value in self.db.execute("SELECT source, key, value FROM memos"):
            self._memos.setdefault(source, {})[key] = json.loads(value)
        if row := self.db.execute("SELECT body FROM documents WHERE name = 'ledger'").fetchone():
            vars(self.head).update(json.loads(row[0]))

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved_memo) or any(self._unsaved.values())

    def memo(self, source: str) -> dict[str, Any]:
        return self._memos.setdefault(self.key_of(source), {})

    def record(self, source: str, reading: Reading, now: float) -> list[Change]:
        """Take a reading in, and give what it changes. Reading the same again changes nothing."""
        self.head.serial += 1
        memo, source = self.memo(source), self.key_of(source)
        changes = self._record_charges(source, reading, now) if reading.charges or reading.covers else []
        for id, old in self._look_up(source, reading.withdrawn).items() if reading.withdrawn else ():
            changes.append(self._change(source, id, old, None))
        for key, value in reading.memo.items():
            if memo.get(key) != value:
                self._unsaved_memo[source, key] = memo[key] = value
                if value is None:
                    del memo[key]
        return changes

    def reprice(self, source: str, entry: Entry, charge: Charge) -> Entry:
        """Its earlier figures move in step with the price, or the change would pass for new spend."""
        before = entry.charge.usd or 1
        revisions = tuple(past._replace(usd=past.usd * charge.usd // before) for past in entry.revisions)
        self._change(self.key_of(source), charge.id, entry, new := Entry(charge, entry.serial, revisions))
        return new

    def entries(self, source: str, since: float, until: float = FOR_EVER) -> Iterator[Entry]:
        """Those that end from `since` to `until`, in no order."""
        return self._between(self.key_of(source), since, until)

    def latest(self, source: str) -> float:
        """When its last charge ends, or 0. One that has been changed but not saved counts under both dates."""
        source = self.key_of(source)
        (stored,) = self.db.execute("SELECT max(ends) FROM charges WHERE source = ?", (source,)).fetchone()
        return float(max([stored or 0, *(new.charge.end for _, new in self._unsaved[source].values() if new)]))

    def estimates(self, source: str, after: str, most: int) -> tuple[list[Entry], str | None]:
        """A batch of the stored estimates, in the order of their ids, and the `after` for the next batch."""
        source = self.key_of(source)
        query = f"""SELECT {COLUMNS} FROM charges INDEXED BY estimates
                    WHERE source = ? AND id > ? AND estimated ORDER BY id LIMIT ?"""
        rows, unsaved = self.db.execute(query, (source, after, most)).fetchall(), self._unsaved[source]
        latest = (unsaved[row[0]][1] if row[0] in unsaved else from_row(row) for row in rows)
        return [entry for entry in latest if entry], rows[-1][0] if len(rows) == most else None

    def summary(
        self, source: str, since: float, exact: Iterable[Span] = (), by_labels: bool = True, step: int = 0
    ) -> Iterator[Entry]:
        """What `entries` adds up to, at a cost that does not grow with their number.

        Charges in a span of `exact`, and in the rest of its last quarter hour, come one by one. Between those, brief
        charges come as one sum for each set of labels, dated at the start of the gap. No sum reaches across even an
        empty span. With `step`, the calls in those spans may come as one sum for each so many milliseconds, unlabelled.
        """
        source, serial = self.key_of(source), self.head.serial + 1
        spans = sums.widened([(since, since), *((max(start, since), end) for start, end in exact if end >= since)])
        gaps = [(end, following) for (_, end), (following, _) in zip(spans, [*spans[1:], (FOR_EVER, 0)], strict=True)]
        gaps = [(start, end) for start, end in gaps if start < end]
        for start, end in gaps:
            for labels, _, estimates, usd, tokens, calls in sums.between(self.db, source, (start, end), by_labels):
                amounts = int(usd), int(tokens), int(calls)
                yield Entry(Charge("", start, start, *amounts, decode_labels(labels), estimates > 0), serial)
        for start, end in spans:
            if step and not self._unsaved[source]:
                yield from map(from_row, self.db.execute(_BY_STEP, (source, start, end, end, step)))
            else:
                yield from self._stored(source, sums.BRIEF, start, end, end)
        long = f"INDEXED BY long_charges WHERE source = ? AND ends >= ? AND NOT {sums.is_summed()}"
        yield from self._stored(source, long, since)
        for stored, new in list(self._unsaved[source].values()):
            if stored and (old := stored.charge).is_brief and any(a <= old.start and old.end < b for a, b in gaps):
                # A sum still has it, so this takes it out again.
                yield Entry(old._replace(usd=-old.usd, tokens=-old.tokens, calls=-old.calls, estimated=False), serial)
            if new and new.charge.end >= since:
                yield new

    def count(self, source: str, span: Span) -> int:
        """About how many stored charges there are in the quarter hours that a span touches."""
        whole = span[0] // QUARTER_HOUR * QUARTER_HOUR, sums.widened([span])[0][1]
        return sum(row[1] for row in sums.between(self.db, self.key_of(source), whole, False))

    def write(self) -> None:
        """Call inside a transaction, and `written` once it has committed."""
        for source, changes in self._unsaved.items():
            self.db.executemany(
                # Not a REPLACE, which would forget the grain of a merged charge that is priced again.
                f"""INSERT INTO charges (source, {COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                    ON CONFLICT DO UPDATE SET {_UPDATES}""",
                (to_row(source, new) for _, new in changes.values() if new),
            )
            if gone := [(source, id) for id, (_, new) in changes.items() if new is None]:
                self.db.executemany("DELETE FROM charges WHERE source = ? AND id = ?", gone)
        for key, value in self._unsaved_memo.items():
            if value is None:
                self.db.execute("DELETE FROM memos WHERE source = ? AND key = ?", key)
            else:
                query = "INSERT INTO memos VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
                self.db.execute(query, (*key, json.dumps(value)))
        query = "INSERT INTO documents VALUES ('ledger', ?) ON CONFLICT DO UPDATE SET body = excluded.body"
        self.db.execute(query, (json.dumps(vars(self.head)),))

    def written(self) -> None:
        self._unsaved.clear()
        self._unsaved_memo.clear()

    def _record_charges(self, source: str, reading: Reading, now: float) -> list[Change]:
        changes: list[Change] = []
        ids = {charge.id for charge in reading.charges}
        known = self._covered(source, reading.covers)
        for id in known.keys() - ids:
            changes.append(self._change(source, id, known[id], None))
        if not reading.all_new:
            known |= self._look_up(source, list(ids - known.keys()))
        for charge in reading.charges:
            if charge.start <= now < charge.end:
                charge = charge._replace(end=now)
            if (old := known.get(charge.id)) is None:
                if self._was_rolled_up(source, charge, now, restamped=reading.keep_largest):
                    continue
            elif reading.keep_largest:  # A log may repeat a call under a later date.
                start, end = min(old.charge.start, charge.start), min(old.charge.end, charge.end)
                charge = _fuller(old.charge, charge)._replace(start=start, end=end)
            if old and old.charge == charge:
                continue
            if old and charge.start > old.charge.start:
                self.head.redated = max(self.head.redated, charge.start)
            revisions = old.revisions if old else ()
            if charge.is_long and (not revisions or revisions[-1][1:] != _size(charge)):
                revisions = (*revisions, Revision(now, *_size(charge)))
            known[charge.id] = Entry(charge, old.serial if old else self.head.serial, revisions)
            changes.append(self._change(source, charge.id, old, known[charge.id]))
        if starts := [new.charge.start for _, new in changes if new]:
            self.head.newest = max(self.head.newest, *starts)
            if cursors := self.head.unmerged_from.get(source):
                cursors[:] = [min(cursor, *starts) for cursor in cursors]
        return changes

    def _change(self, source: str, id: str, old: Entry | None, new: Entry | None) -> Change:
        unsaved = self._unsaved[source]
        unsaved[id] = unsaved[id][0] if id in unsaved else old, new
        return old, new

    def _stored(self, source: str, condition: str, *values: object) -> Iterator[Entry]:
        """Less those that have changed since."""
        rows = self.db.execute(f"SELECT {COLUMNS} FROM charges {condition}", (source, *values))
        unsaved = self._unsaved[source]
        return (from_row(row) for row in rows if row[0] not in unsaved)

    def _between(self, source: str, since: float, until: float) -> Iterator[Entry]:
        yield from self._stored(source, "WHERE source = ? AND ends BETWEEN ? AND ?", since, until)
        yield from [new for _, new in self._unsaved[source].values() if new and since <= new.charge.end <= until]

    def _look_up(self, source: str, ids: list[str]) -> dict[str, Entry]:
        unsaved = self._unsaved[source]
        found = [unsaved[id][1] for id in ids if id in unsaved]
        for start in range(0, len(ids), _IDS_A_QUERY):
            batch = ids[start : start + _IDS_A_QUERY]
            found += self._stored(source, f"WHERE source = ? AND id IN ({','.join('?' * len(batch))})", *batch)
        return {entry.charge.id: entry for entry in found if entry}

    def _covered(self, source: str, covers: list[Cover]) -> dict[str, Entry]:
        if not covers:
            return {}
        return {
            entry.charge.id: entry
            for entry in self._between(source, min(cover.start for cover in covers), FOR_EVER)
            if any(start <= entry.charge.start < end and entry.charge.id.startswith(p) for p, start, end in covers)
        }

    def _was_rolled_up(self, source: str, charge: Charge, now: float, *, restamped: bool) -> bool:
        rolled_until = self.head.rolled_until.get(source)
        if rolled_until is None or (charge.start >= rolled_until and not restamped):
            return False
        if charge.end < min(self.head.sealed_until.get(source, 0), now - _NEVER_SEALED):
            return True
        found = self.db.execute("SELECT 1 FROM rolled WHERE fingerprint = ?", (fingerprint(source, charge.id),))
        return found.fetchone() is not None


def _fuller(old: Charge, new: Charge) -> Charge:
    """Of two readings of one call, the one that shows more of it. A guess's dollars say nothing about that."""
    if old.estimated or new.estimated:
        return max(new, old, key=lambda c: (c.tokens, c.calls, not c.estimated, bool(c.usage), c.usd))
    return max(old, new, key=_size)


def _size(charge: Charge) -> tuple[int, int, int]:
    return charge.usd, charge.tokens, charge.calls
