"""Sums of the charges by time and labels, so that a total can be read without reading its charges.

Triggers keep them equal to the charges, whatever writes those. A charge is summed if it lies within one quarter
hour. It then counts in one cell of each grain. The few others, such as a day of a bill, are read one by one.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from math import ceil
from typing import Any

from spend_watchdog.core.units import DAY, HOUR, QUARTER_HOUR

Span = tuple[float, float]

FOR_EVER = 10**6 * DAY
_GRAINS = (DAY, 2 * HOUR, QUARTER_HOUR)  # Each divides the one before. Stored, so another takes a migration.
_BATCH = 10_000


def is_summed(row: str = "") -> str:
    """In SQL, what `Charge.is_brief` says in Python."""
    return f"{row}ends <= (CAST({row}starts / {QUARTER_HOUR} AS INTEGER) + 1) * {QUARTER_HOUR}"


# The charges that are summed. Parameters: the source, the earliest and latest end, and a time they start before.
BRIEF = f"WHERE source = ? AND ends BETWEEN ? AND ? AND starts < ? AND {is_summed()}"

_CELLS = """SELECT labels, charges, estimates, usd, tokens, calls FROM sums
            WHERE source = ? AND grain = ? AND starts >= ? AND starts < ?"""
_TAKEN_OUT = f"SELECT labels, -1, -estimated, -usd, -tokens, -calls FROM charges {BRIEF}"
_ADD = """ON CONFLICT DO UPDATE SET charges = charges + excluded.charges, estimates = estimates + excluded.estimates,
          usd = usd + excluded.usd, tokens = tokens + excluded.tokens, calls = calls + excluded.calls"""


def _trigger(event: str, row: str, sign: int) -> str:
    cells = [
        f"{row}.source, {grain}, CAST({row}.starts / {grain} AS INTEGER) * {grain}, {row}.labels" for grain in _GRAINS
    ]
    amounts = ", ".join(f"{sign} * {row}.{column}" for column in ("estimated", "usd", "tokens", "calls"))
    steps = [f"INSERT INTO sums VALUES {', '.join(f'({cell}, {sign}, {amounts})' for cell in cells)} {_ADD};"]
    if sign < 0:
        steps += [
            f"DELETE FROM sums WHERE (source, grain, starts, labels) = ({cell}) AND NOT charges;" for cell in cells
        ]
    return f"""CREATE TRIGGER sum_{event}_{row} AFTER {event} ON charges
               WHEN {is_summed(f"{row}.")}
               AND NOT EXISTS (SELECT 1 FROM unsummed WHERE source = {row}.source AND {row}.ends < until)
               BEGIN {" ".join(steps)} END;"""


# It leaves the charges that are there already to `catch_up`, so that it is quick however many they are.
MIGRATION = f"""
    CREATE TABLE sums (
        source TEXT NOT NULL, grain INTEGER NOT NULL, starts INTEGER NOT NULL, labels TEXT NOT NULL,
        charges INTEGER NOT NULL, estimates INTEGER NOT NULL,
        usd INTEGER NOT NULL, tokens INTEGER NOT NULL, calls INTEGER NOT NULL,
        PRIMARY KEY (source, grain, starts, labels)
    ) WITHOUT ROWID;
    CREATE TABLE unsummed (source TEXT PRIMARY KEY, until REAL NOT NULL);
    INSERT INTO unsummed SELECT source, max(ends) + 1 FROM charges GROUP BY source;
    CREATE INDEX long_charges ON charges (source, ends) WHERE NOT {is_summed()};
    {_trigger("insert", "new", 1)} {_trigger("update", "new", 1)}
    {_trigger("update", "old", -1)} {_trigger("delete", "old", -1)}
    SELECT 1"""


def is_behind(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM unsummed").fetchone() is not None


def catch_up(db: sqlite3.Connection) -> None:
    """Sum a batch of the charges that an earlier format stored, the newest first. Call it inside a transaction."""
    source, until = db.execute("SELECT source, until FROM unsummed").fetchone()
    query = "SELECT ends FROM charges WHERE source = ? AND ends < ? ORDER BY ends DESC LIMIT 1 OFFSET ?"
    last = db.execute(query, (source, until, _BATCH)).fetchone()
    grains = ", ".join(f"({grain})" for grain in _GRAINS)
    db.execute(
        f"""INSERT INTO sums
            SELECT source, column1, CAST(starts / column1 AS INTEGER) * column1 AS cell, labels,
                   count(), sum(estimated), total(usd), total(tokens), total(calls)
            FROM charges CROSS JOIN (VALUES {grains})
            WHERE source = ? AND ends >= ? AND ends < ? AND {is_summed()} GROUP BY column1, cell, labels {_ADD}""",
        (source, last[0] if last else -FOR_EVER, until),
    )
    if last:
        db.execute("UPDATE unsummed SET until = ? WHERE source = ?", (last[0], source))
    else:
        db.execute("DELETE FROM unsummed WHERE source = ?", (source,))


def between(db: sqlite3.Connection, source: str, span: Span, by_labels: bool) -> Iterable[tuple[Any, ...]]:
    """Of the brief charges in a span: each set of labels, with its charges, estimates, dollars, tokens and calls.

    The span starts on a quarter hour. It may end inside one, whose later charges are then taken out of its sum.
    """
    start, end, whole = *span, _up(span[1], QUARTER_HOUR)
    if start >= whole:
        return ()
    parts = [*((_CELLS, piece) for piece in _pieces(start, whole, _GRAINS)), (_TAKEN_OUT, (end, whole, whole))]
    cells = " UNION ALL ".join(query for query, _ in parts)
    amounts = "sum(charges), sum(estimates), total(usd), total(tokens), total(calls)"  # `total` cannot overflow.
    query = (
        f"SELECT labels, {amounts} FROM ({cells}) GROUP BY labels"
        if by_labels
        else f"SELECT '{{}}', {amounts} FROM ({cells})"
    )
    return (row for row in db.execute(query, [value for _, values in parts for value in (source, *values)]) if row[1])


def widened(spans: Iterable[Span]) -> list[Span]:
    """Each to the end of its last quarter hour, in order. Those with no whole quarter hour between them are joined."""
    joined: list[Span] = []
    for start, end in sorted((start, _up(end, QUARTER_HOUR)) for start, end in spans):
        if joined and start < joined[-1][1] + QUARTER_HOUR:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def _pieces(start: float, end: float, grains: tuple[int, ...]) -> Iterator[tuple[int, float, float]]:
    """Cover a span with as few cells as can be: the coarsest in the middle, and finer ones towards its ends."""
    if start < end:
        first, last = _up(start, grains[0]), end // grains[0] * grains[0]
        if first < last:
            yield grains[0], first, last
            yield from (*_pieces(start, first, grains[1:]), *_pieces(last, end, grains[1:]))
        else:
            yield from _pieces(start, end, grains[1:])


def _up(time: float, grain: int) -> int:
    return ceil(time / grain) * grain
