"""Running totals that cost the same to read however many charges went into them."""

import heapq
from bisect import bisect_right, insort
from collections import Counter, defaultdict
from itertools import accumulate, islice
from operator import mul, sub

from spend_watchdog.core.charges import Charge
from spend_watchdog.core.units import Period

TURN = "/"  # In the id of a gateway's charge, what follows this is the fingerprint of the turn that was sent.

_STEPS_MS = (900_000, 300_000, 60_000, 15_000, 5_000, 1_000, 100, 10, 1)
_STEPS_PER_WINDOW = 600
_FEW = 64  # More new bends than this are quicker to sort afresh than to insert.
_FINE = 1 << 30  # Amounts are kept in these fractions, so that spreading one over many steps rounds nothing.


def step_of(within: float) -> int:
    """The milliseconds by which a window of so many seconds slides."""
    width = round(within * 1000)
    return next((ms for ms in _STEPS_MS if width % ms == 0 and ms * _STEPS_PER_WINDOW <= width), _STEPS_MS[-1])


class RollingTally:
    """The total of a window as it slides forward in small steps. A position is the number of the step where it ends.

    Drawn against the position, the total is a line of straight pieces. Only its bends are kept: how much the slope
    changes at a position. Take a window of 10 steps and a charge of 7 at step 100:

        position   99  100  101  ...  109  110  111
        total       0    7    7  ...    7    0    0
        slope       0    7    0  ...    0   -7    0
        bend            +7   -7             -7   +7

    A charge that spans many steps also makes only a few bends. Adding it again with the other sign takes it out
    exactly, since all are integers. Summing the bends gives the slopes, and summing those gives the totals. Every
    position is a true window, so the tally never reads higher than the truth.
    """

    def __init__(self, within: float) -> None:
        self._step = step_of(within)
        self._width = round(within * 1000) // self._step
        self._bends: defaultdict[int, int] = defaultdict(int)
        self._order: list[int] = []  # The positions of the bends, sorted. Newer ones wait at the end of the dict.
        self._peak: tuple[int, int] | None = None  # The last answer, and the position up to which it holds.
        self._cursor: list[int] | None = None  # The position of the last `total`, with the total and the slope there.
        self._newest = 0  # The last position with any spend. From there on, the total only falls.

    def __bool__(self) -> bool:
        return bool(self._bends)

    def add(self, charge: Charge, amount: int, sign: int) -> None:
        self._peak = None
        amount *= _FINE
        first = self._position(charge.start)
        last = first if charge.end == charge.start else self._position(charge.end - 0.001)
        self._newest = max(self._newest, first, last)
        if last <= first:
            self._fill(first, first + 1, sign * amount)
            return
        head = charge.share_before((first + 1) * self._step / 1000, amount)
        body = charge.share_before(last * self._step / 1000, amount) - head
        between = last - first - 1
        each, spare = divmod(body, between) if between else (0, 0)
        self._fill(first, first + 1, sign * head)
        self._fill(first + 1, last, sign * each)
        self._fill(last - 1, last, sign * spare)
        self._fill(last, last + 1, sign * (amount - head - body))

    def peak(self, since: float) -> int:
        """The highest total of any window that ends after `since`. Earlier windows are forgotten."""
        first = self._position(since)
        if self._peak is None or self._peak[1] < first:
            self._sort_in()
            self._forget_before(first)
            positions = self._order
            if self._newest >= first:  # Most bends are where recent spend will leave the window, and hold no peak.
                positions = positions[: bisect_right(positions, self._newest) + 1]
            slopes = accumulate(map(self._bends.__getitem__, positions))
            totals = list(accumulate(map(mul, slopes, map(sub, positions[1:], positions))))
            highest = max(totals, default=0)
            latest = positions[len(totals) - totals[::-1].index(highest)] - 1 if totals else first
            self._peak = _whole(highest), latest
        return self._peak[0]

    def total(self, at: float) -> int:
        """The total of the one window that ends at `at`."""
        here = self._position(at)
        self._sort_in()
        if self._cursor is None or self._cursor[0] > here:
            self._cursor = [min([here, *self._order[:1]]) - 1, 0, 0]
        position, total, slope = self._cursor
        total += slope * (here - position)
        for when in self._order[bisect_right(self._order, position) : bisect_right(self._order, here)]:
            total += self._bends[when] * (here - when + 1)
            slope += self._bends[when]
        self._cursor = [here, total, slope]
        return _whole(total)

    def _position(self, time: float) -> int:
        return round(time * 1000) // self._step

    def _fill(self, first: int, until: int, each: int) -> None:
        if each:
            bends, width = self._bends, self._width
            bends[first] += each
            bends[until] -= each
            bends[first + width] -= each
            bends[until + width] += each
            if cursor := self._cursor:
                for when, bend in ((first, each), (until, -each), (first + width, -each), (until + width, each)):
                    if when <= cursor[0]:
                        cursor[1] += bend * (cursor[0] - when + 1)
                        cursor[2] += bend

    def _sort_in(self) -> None:
        if (new := len(self._bends) - len(self._order)) > _FEW:
            self._order = sorted(self._bends)
            return
        for position in islice(reversed(self._bends), new):
            insort(self._order, position)

    def _forget_before(self, first: int) -> None:
        """Fold the bends up to `first` into two that give the same line from there on."""
        if self._cursor and self._cursor[0] <= first:
            self._cursor = None
        total = slope = 0
        past = bisect_right(self._order, first)
        for position in self._order[:past]:
            bend = self._bends.pop(position)
            total += bend * (first - position + 1)
            slope += bend
        del self._order[:past]
        if total or slope:
            self._order[:0] = [first] if first + 1 in self._bends else [first, first + 1]
            self._bends[first] = total
            self._bends[first + 1] += slope - total


def _whole(fine: int) -> int:
    return (fine + _FINE // 2) // _FINE


class PeriodTally:
    """The total of each calendar period, by the period's start."""

    def __init__(self, period: Period, lag: float) -> None:
        self._period = period
        self._lag = lag
        self.totals: defaultdict[float, int] = defaultdict(int)
        # Of each total, what was spent in the period's last `lag`, and so may be reported after its end.
        self.last_part: defaultdict[float, int] = defaultdict(int)

    def __bool__(self) -> bool:
        return bool(self.totals)

    def add(self, charge: Charge, amount: int, sign: int) -> None:
        start, end = self._period.around(charge.start)
        before = 0
        while True:
            share = charge.share_before(end, amount)
            self.totals[start] += sign * (share - before)
            if charge.end >= end - self._lag:
                self.last_part[start] += sign * (share - max(before, charge.share_before(end - self._lag, amount)))
            if charge.end <= end:
                return
            before = share
            start, end = self._period.around(end)

    def forget_before(self, first: float) -> None:
        for start in [start for start in self.totals if start < first]:
            del self.totals[start]
            self.last_part.pop(start, None)


class RepeatTally:
    """How often each turn was sent in a window that only moves forward."""

    def __init__(self, within: float) -> None:
        self._within = within
        self._sent: list[tuple[float, str]] = []  # A heap.
        self.counts: Counter[str] = Counter()
        self._turns_sent: Counter[int] = Counter()  # By number of times, so that the highest needs no search.

    def __bool__(self) -> bool:
        return bool(self._sent)

    @property
    def highest(self) -> int:
        return max(self._turns_sent, default=0)

    def add(self, charge: Charge, amount: int, sign: int) -> None:
        """A gateway never revises a charge, so none is taken out again."""
        if turn := charge.id.partition(TURN)[2]:
            heapq.heappush(self._sent, (charge.end, turn))
            self._change(turn, 1)

    def slide_to(self, now: float) -> None:
        while self._sent and self._sent[0][0] <= now - self._within:
            self._change(heapq.heappop(self._sent)[1], -1)

    def _change(self, turn: str, by: int) -> None:
        before = self.counts[turn]
        self._turns_sent[before] -= 1
        self._turns_sent[before + by] += 1
        self.counts[turn] += by
        if not self._turns_sent[before]:
            del self._turns_sent[before]
        if not self.counts[turn]:
            del self.counts[turn]
