"""Counts a LiteLLM proxy's spend logs, one row for each call, and checks them against its keys' running totals.

The rows have the history, the teams and models, and the keys that came and went between two polls. But a proxy may keep
none, or lose some. So each row earns its key a credit, and a total's growth is charged only beyond that credit. If rows
of $3 are followed by growth of $5, the other $2 is charged. If a row of $2 then arrives late, it takes that $2's place.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import HAS_HISTORY, Finding, Poll, Reading, Source
from spend_watchdog.core.units import DAY, HOUR

_LONGEST_CALL = 2 * HOUR  # Rows are asked for by when a call began, but written when it ends.
_MOST_PAGES = 100  # Of recent rows, in one poll.
_LONGEST_READ = 60  # Seconds, for those pages. A poll that passed its deadline would start over, again and again.
_PATIENCE = HOUR  # For a credit to be used, and for logs that have stopped answering.
_MEMO = "spend logs"


class Row(NamedTuple):
    charge: Charge  # Dated at the call's end.
    began: float
    key: str


class Page(NamedTuple):
    rows: list[Row]
    has_more: bool
    names: dict[str, str]
    date: float | None  # By the proxy's clock.


# Gives a page of the calls that began between two times, latest first by `startTime` or by `endTime`.
Fetch = Callable[[float, float, str, int], Page]


class _State(msgspec.Struct):
    after: float = 0  # Calls that ended by then were counted from the totals alone.
    read: float | None = None  # When the recent rows were last read.
    ahead: float = 0  # The most by which the proxy's clock, which dates the rows, was then ahead of ours.
    seen: list[str] = []  # The ids of those rows, since each poll overlaps the last.
    credit: dict[str, tuple[int, float]] = {}  # By key, with when it last grew.
    unlogged: list[Charge] = []  # Growth for which rows may yet arrive.
    has_rows: bool | None = None  # False once growth has waited for them in vain.
    reaches: float | None = None  # How far back the history has been asked for.
    gap: tuple[float, float, int] | None = None  # Older rows to read: from when, until when, and the page.


class SpendLogs(Source):
    def __init__(self, totals: Source, fetch: Fetch, lag: float, every: float, needed_by: Sequence[str]) -> None:
        """`needed_by` names the rules that the totals cannot answer."""
        self._totals, self._fetch, self._lag, self._every, self._needed_by = totals, fetch, lag, every, needed_by
        self._ask_again = 0.0
        self._gap_until: float | None = None  # When older rows must make way for the recent ones again.

    def read(self, poll: Poll) -> Reading:
        # A source that has counted only totals so far goes on from its last reading of them.
        state = msgspec.convert(poll.memo.get(_MEMO) or {"after": poll.memo.get("read", 0)}, _State)
        self._gap_until = (self._gap_until or poll.now + self._every) if poll.continued else None
        if self._gap_until and poll.now < self._gap_until:
            reading = Reading()
            self._read_gap(state, reading, poll)
        else:
            self._gap_until = None
            reading = self._totals.read(poll)  # First, so that the rows have had longest to arrive.
            self._read_recent(state, reading, poll)
        if state.has_rows and not state.after:
            reading.memo[HAS_HISTORY] = True
        reading.memo[_MEMO] = msgspec.json.decode(msgspec.json.encode(state))
        return reading

    def probe(self) -> list[Finding]:
        return self._totals.probe()

    def _read_recent(self, state: _State, reading: Reading, poll: Poll) -> None:
        growth, reading.charges = reading.charges, []
        since = (state.read or state.after or poll.now) - self._lag
        try:
            rows, is_whole = self._recent_rows(state, reading, since, poll.now)
        except Failure as failure:
            self._do_without(state, reading, poll, failure)
        else:
            seen, state.seen = set(state.seen), [row.charge.id for row in rows]
            for row in rows:
                if row.charge.id not in seen and _count(row, state, reading, poll.now):
                    _earn(row, state, reading, poll.now)
            if not is_whole:  # So many rows that they are read as history is, and take the place of all growth.
                reading.withdrawn += [charge.id for charge in state.unlogged]
                growth, state.unlogged = [], []
                reading.error = reading.error or "the spend logs have more new calls than one poll can read"
                _widen_gap(state, since - _LONGEST_CALL, poll.now)
            if not state.after and poll.since < (reached := state.reaches or poll.now):
                _widen_gap(state, poll.since - _LONGEST_CALL, reached)
                state.reaches = poll.since
            if not rows and any(charge.end < since for charge in state.unlogged):
                state.has_rows = False
            state.read, state.unlogged = poll.now, [charge for charge in state.unlogged if charge.end >= since]
            reading.more = state.gap is not None
        for charge in growth:
            _spend_credit(charge, state, reading)
        state.credit = {key: own for key, own in state.credit.items() if own[0] and own[1] > poll.now - _PATIENCE}
        if state.has_rows is False:
            fault = "needs the proxy's spend logs, and there are none to be read. Only dollars by key are counted"
            reading.faults = [*(reading.faults or ()), *(f"rule {rule} {fault}" for rule in self._needed_by)]

    def _recent_rows(self, state: _State, reading: Reading, since: float, now: float) -> tuple[list[Row], bool]:
        """Those that ended since then, and whether that is all of them."""
        if now < self._ask_again <= now + _PATIENCE:
            raise Failure("the proxy does not give its spend logs")
        rows: dict[str, Row] = {}
        give_up = time.monotonic() + _LONGEST_READ
        for number in range(1, _MOST_PAGES + 1):
            page = self._fetch(since - _LONGEST_CALL, now + DAY, "endTime", number)
            if number == 1:
                state.ahead = max(0, page.date + 1 - now) if page.date else 0  # Its date is cut to the second.
                if state.read is None and state.after and state.ahead > 5:
                    state.after += state.ahead
            reading.names = page.names | reading.names
            rows |= {row.charge.id: row for row in page.rows if row.charge.end >= since}
            ends = [row.charge.end for row in page.rows]
            # An older proxy sorts by the start whatever it is asked, and then all its pages are needed.
            if not page.has_more or (len(ends) > 1 and ends[-1] < since and ends == sorted(ends, reverse=True)):
                return list(rows.values()), True
            if time.monotonic() >= give_up:
                break
        return list(rows.values()), False

    def _do_without(self, state: _State, reading: Reading, poll: Poll, failure: Failure) -> None:
        if not (state.read or state.after or failure.permanent):
            state.read = poll.now  # The very first poll. Giving up on the logs now would give up their history.
        if state.read and state.read > poll.now - _PATIENCE:
            reading.error = reading.error or f"the spend logs are unread, so only keys' totals count: {failure}"
            return
        if failure.permanent and not poll.now < self._ask_again <= poll.now + _PATIENCE:
            self._ask_again = poll.now + _PATIENCE  # Each refusal is an error in the proxy's own log.
        state.after, state.read, state.unlogged, state.gap, state.has_rows = poll.now, None, [], None, False

    def _read_gap(self, state: _State, reading: Reading, poll: Poll) -> None:
        """One page, working backwards. Asking for ever earlier times spares the database a deep page."""
        if not state.gap:
            return
        start, end, number = state.gap
        page = self._fetch(start, end, "startTime", number)
        reading.names = page.names
        for row in page.rows:
            _count(row, state, reading, poll.now)
        starts = [row.began for row in page.rows]
        if not page.has_more:
            state.gap = None
        elif starts and starts == sorted(starts, reverse=True) and math.ceil(starts[-1]) < math.floor(end):
            state.gap = start, math.ceil(starts[-1]), 1
        else:
            state.gap = start, end, number + 1
        reading.more = state.gap is not None


def _count(row: Row, state: _State, reading: Reading, now: float) -> bool:
    charge = row.charge
    if charge.end <= state.after or not (charge.usd or charge.calls):
        return False
    reading.charges.append(charge._replace(start=now, end=now) if charge.end > now else charge)
    state.has_rows = True
    return True


def _earn(row: Row, state: _State, reading: Reading, now: float) -> None:
    """The row takes the place of growth that was charged after its call had ended. The rest is credit."""
    usd = row.charge.usd + 1  # Rows and totals are rounded apart, which must not leave crumbs of growth.
    ended = min(row.charge.end - state.ahead, now)
    for index, charge in enumerate(state.unlogged):
        if usd and charge.usd and dict(charge.labels)["key"] == row.key and charge.end >= ended:
            state.unlogged[index] = smaller = charge._replace(usd=max(0, charge.usd - usd))
            usd -= charge.usd - smaller.usd
            reading.charges.append(smaller)
            reading.withdrawn += [] if smaller.usd else [smaller.id]
    state.credit[row.key] = state.credit.get(row.key, (0, now))[0] + usd, now


def _spend_credit(growth: Charge, state: _State, reading: Reading) -> None:
    key = dict(growth.labels)["key"]
    credit, earned = state.credit.get(key, (0, 0))
    state.credit[key] = max(0, credit - growth.usd), earned
    if growth.usd > credit:
        reading.charges.append(rest := growth._replace(usd=growth.usd - credit))
        state.unlogged += [rest] if state.read else []


def _widen_gap(state: _State, start: float, end: float) -> None:
    known_start, known_end, _ = state.gap or (start, end, 1)
    state.gap = min(start, known_start), max(end, known_end), 1
