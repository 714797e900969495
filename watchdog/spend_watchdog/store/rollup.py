"""Keeps the file bounded: old charges are merged, and the oldest dropped.

    single charges  ->  quarter hours  ->  days  ->  gone

A charge merged into a quarter hour leaves a fingerprint of its id, so that reading it again still adds
nothing. Fingerprints go when no rule can reach that far back, and such charges are then ignored on arrival.
"""

import sqlite3
from collections.abc import Sequence

from spend_watchdog.core.units import DAY, QUARTER_HOUR
from spend_watchdog.core.usage import Usage, summed
from spend_watchdog.store.database import transaction
from spend_watchdog.store.ledger import Ledger
from spend_watchdog.store.rows import decode_usage, encode_usage, fingerprint

KEEP_SINGLE = DAY
KEEP_QUARTERS = 35 * DAY
KEEP_DAYS = 400 * DAY
_BATCH = 1000  # Rows at a time, so that the loop is never away for long.
_FINGERPRINTS_A_BATCH = 100_000
_JOURNAL_ROWS = 100_000
_INCIDENTS = 10_000


def roll_up(
    db: sqlite3.Connection, ledger: Ledger, source: str, single: float, quarters: float, cuts: Sequence[float]
) -> bool:
    """Merge a batch of what ended before `single` and `quarters`, never across a cut. True if more is left."""
    with transaction(db):
        more = _merge(db, ledger, source, single, QUARTER_HOUR, cuts) or _merge(db, ledger, source, quarters, DAY, ())
        ledger.write()
    ledger.written()
    return more


def prune(db: sqlite3.Connection, ledger: Ledger, now: float, quarters: float, after: int | None) -> int | None:
    """Drop a batch of what is too old to keep. Give what it returns as the next `after`, until that is None."""
    first, head = -(2**63) if after is None else after, ledger.head
    query = "SELECT fingerprint FROM rolled WHERE fingerprint >= ? ORDER BY fingerprint LIMIT 1 OFFSET ?"
    (last,) = db.execute(query, (first, _FINGERPRINTS_A_BATCH)).fetchone() or (None,)
    with transaction(db):
        span = first, 2**63 - 1 if last is None else last
        if db.execute(
            "DELETE FROM rolled WHERE fingerprint BETWEEN ? AND ? AND ends < ?", (*span, int(quarters))
        ).rowcount:
            for source in head.rolled_until:
                head.sealed_until[source] = max(int(quarters), head.sealed_until.get(source, 0))
        for source in head.unmerged_from:
            db.execute("DELETE FROM charges WHERE source = ? AND ends < ?", (source, min(quarters, now - KEEP_DAYS)))
        for table, most in (("journal", _JOURNAL_ROWS), ("incidents", _INCIDENTS)):
            db.execute(f"DELETE FROM {table} WHERE id <= (SELECT max(id) FROM {table}) - ?", (most,))
        ledger.write()
    ledger.written()
    return last


def _merge(
    db: sqlite3.Connection, ledger: Ledger, source: str, before: float, grain: int, cuts: Sequence[float]
) -> bool:
    head, stage = ledger.head, int(grain == DAY)
    cursors = head.unmerged_from.setdefault(source, [head.rolled_until.get(source, 0) - DAY, 0])
    # A charge that straddles two cells stays as it is: merging it would move spend across a midnight.
    rows = db.execute(
        """SELECT id, starts, ends, usd, tokens, calls, labels, estimated, serial, usage, grain FROM charges
           WHERE source = :source AND ends >= :since AND ends < :before AND grain < :grain
           AND ends <= (CAST(starts / :grain AS INTEGER) + 1) * :grain ORDER BY ends LIMIT :batch""",
        {"source": source, "since": cursors[stage], "before": before, "grain": grain, "batch": _BATCH},
    ).fetchall()
    cursors[stage] = rows[-1][2] if len(rows) == _BATCH else before
    if not rows:
        return False
    head.rolled_until[source] = max(before, head.rolled_until.get(source, 0))
    db.executemany("DELETE FROM charges WHERE source = ? AND id = ?", ((source, row[0]) for row in rows))
    db.executemany(
        "INSERT OR IGNORE INTO rolled VALUES (?, ?)",
        ((fingerprint(source, row[0]), int(row[2])) for row in rows if not row[-1]),
    )
    cells = []
    used: dict[str, list[Usage]] = {}  # By cell, for those whose price is a guess.
    for _, start, end, usd, tokens, calls, labels, estimated, serial, usage, _ in rows:
        side = max((cut for cut in cuts if start // grain * grain < cut <= start), default=0)
        id = f"~{grain}:{int(start // grain)}:{side}:{estimated}:{fingerprint('', labels):x}"
        if usage:
            id = _cell_with_usage(db, source, id, used)
            used[id] += decode_usage(usage)
        cells.append((source, id, start, end, usd, tokens, calls, labels, estimated, serial, grain))
    db.executemany(
        """INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, NULL) ON CONFLICT DO UPDATE SET
           starts = min(starts, excluded.starts), ends = max(ends, excluded.ends), usd = usd + excluded.usd,
           tokens = tokens + excluded.tokens, calls = calls + excluded.calls,
           serial = max(serial, excluded.serial)""",
        cells,
    )
    db.executemany(
        "UPDATE charges SET usage = ? WHERE source = ? AND id = ?",
        ((encode_usage(summed(usage)), source, id) for id, usage in used.items()),
    )
    return len(rows) == _BATCH


def _cell_with_usage(db: sqlite3.Connection, source: str, id: str, used: dict[str, list[Usage]]) -> str:
    """The id of a cell whose usage accounts for all of its dollars. What it already holds is put in `used`.

    A cell loses its usage when its price becomes known. More usage must not join it then, since pricing that
    again would drop the earlier dollars.
    """
    while (id := f"{id}+") not in used:
        row = db.execute("SELECT usage FROM charges WHERE source = ? AND id = ?", (source, id)).fetchone()
        if row is None or row[0]:
            used[id] = list(decode_usage(row[0])) if row else []
            break
    return id
