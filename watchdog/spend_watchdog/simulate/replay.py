"""How a rule would have judged the real past, had it stopped nothing, and a limit that fits that past.

The daemon's meters are built to answer after every charge. Here all charges are known beforehand, so running totals
give the same figures many times faster. A test holds the two to each other.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, count, pairwise
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from spend_watchdog.core.charges import Charge
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import DAY, MINUTE
from spend_watchdog.simulate.past import Past

COLUMNS = 60
_HEADROOM = 2  # A suggested limit is at least this many times the peak.
_ROUND_NUMBERS = (100, 125, 150, 200, 250, 300, 400, 500, 600, 800)  # Times a power of ten.
_MOST_PIECES = 60
_PERIOD_LENGTHS = {"day": DAY, "week": 7 * DAY, "month": 31 * DAY}

Point = tuple[float, int]  # A time, and the amount spent then.


class Mark(NamedTuple):
    """Where one group stood at one moment."""

    value: int
    time: float
    group: str


@dataclass
class Replay:
    rule: Rule
    trips: list[Mark] = field(default_factory=list)  # Each separate crossing, in order.
    peak: Mark = field(default=Mark(0, 0, ""))
    columns: list[int] = field(default_factory=lambda: [0] * COLUMNS)  # The highest value in each part of the range.
    expected: int = 0  # The most that the window should be expected to hold. At least the peak.
    is_coarse: bool = False  # Some spend is known only over spans longer than the window, so the peak may be higher.


def can_replay(rule: Rule) -> bool:
    """No source keeps a past of what was running, or of which turns were sent."""
    return rule.measure not in ("rate", "repeats")


def replay(rule: Rule, pasts: Mapping[str, Past], since: float, now: float) -> Replay:
    result, groups = Replay(rule), _by_group(rule, pasts)
    edges = [since + (now - since) * column / COLUMNS for column in range(1, COLUMNS)]
    window = _PERIOD_LENGTHS[rule.per.unit] if rule.per else rule.within or 0
    for group, charges in groups.items():
        line = _Line(rule, _points(rule, charges, now))
        first = bisect_left(line.times, since)
        if first == len(line.times):
            continue
        highest = max(line.values[first:])
        result.peak = max(result.peak, Mark(highest, line.times[line.values.index(highest, first)], group))
        result.trips += [Mark(line.values[at], line.times[at], group) for at in line.crossings(first)]
        cuts = [first, *(bisect_left(line.times, edge) for edge in edges), len(line.times)]
        for column, (start, end) in enumerate(pairwise(cuts)):
            if start < end:
                result.columns[column] = max(result.columns[column], *line.values[start:end])
        # A past that is shorter than the window, or that falls across two periods, has filled no window.
        at_this_pace = (line.sums[-1] - line.sums[first]) * window / max(DAY, now - line.times[first])
        result.expected = max(result.expected, highest, round(at_this_pace))
        if rule.within and (coarse := [c for c in charges if c.end - c.start > rule.within and c.end >= since]):
            result.expected = max(result.expected, _largest_span(rule, coarse))
            result.is_coarse |= _largest_span(rule, coarse) > highest
    result.trips.sort(key=lambda trip: trip.time)
    return result


def suggestions(replays: Iterable[Replay]) -> dict[str, int]:
    """A limit by the name of each rule that has seen spend."""
    used = [each for each in replays if each.expected]
    limits = {each.rule.name: round_up(_HEADROOM * each.expected) for each in used}
    # One runaway should meet its own limit first, while the others work on. So a shared limit leaves room for both.
    for shared in (each for each in used if not each.rule.each):
        for own in (each for each in used if each.rule.each and _counts_the_same(each.rule, shared.rule)):
            limits[shared.rule.name] = max(limits[shared.rule.name], round_up(limits[own.rule.name] + shared.expected))
    return limits


def round_up(amount: int) -> int:
    """To a number that a person would choose: 122 gives 125, and 160 gives 200."""
    numbers: Iterator[int] = (number * 10**power // 100 for power in count() for number in _ROUND_NUMBERS)
    return next(number for number in numbers if number >= amount)


class _Line:
    """The value of one group's window just after each of its points."""

    def __init__(self, rule: Rule, points: list[Point]) -> None:
        self._rule = rule
        self.times = times = [time for time, _ in points]
        self.sums = sums = [0, *accumulate(amount for _, amount in points)]  # Of the points before each index.
        self.values: list[int] = []
        if rule.per:
            while (start := len(self.values)) < len(times):
                end = bisect_left(times, rule.per.around(times[start])[1])
                self.values += [total - sums[start] for total in sums[start + 1 : end + 1]]
        else:
            within = rule.within or 0
            self.values = [sums[n] - sums[bisect_right(times, time - within)] for n, time in enumerate(times, 1)]

    def crossings(self, first: int) -> Iterator[int]:
        over = [at for at in range(first, len(self.times)) if self.values[at] >= self._rule.limit]
        yield from over[:1]
        yield from (at for last, at in pairwise(over) if self._cleared_between(last, at))

    def _cleared_between(self, last: int, at: int) -> bool:
        """As in the daemon, a rolling rule clears once it has been under its limit for its `lag`."""
        rule, times = self._rule, self.times
        if rule.per:
            return rule.per.start(times[last]) != rule.per.start(times[at])
        then = times[at] - rule.lag
        start, end = bisect_right(times, then - (rule.within or 0)), min(at, bisect_right(times, then))
        return times[last] < then and self.sums[end] - self.sums[start] < rule.limit


def _by_group(rule: Rule, pasts: Mapping[str, Past]) -> dict[str, list[Charge]]:
    if keys := rule.where.get("key"):
        ids = {id for source in rule.sources for name, id in pasts[source].key_ids.items() if name in keys}
        rule = replace(rule, where={**rule.where, "key": keys | ids})
    group_of, groups = cache(rule.group_of), defaultdict(list)
    for source in rule.sources:
        for charge in pasts[source].charges:
            if (group := group_of(charge.labels)) is not None:
                groups[group].append(charge)
    return groups


def _points(rule: Rule, charges: list[Charge], now: float) -> list[Point]:
    """In order. A charge that has a span is cut into pieces, each at its own middle."""
    amount_of = attrgetter("usd" if rule.measure == "spend" else rule.measure)
    points = [(charge.start, amount_of(charge)) for charge in charges if charge.end == charge.start]
    for charge in (charge for charge in charges if charge.end > charge.start):
        span, amount = charge.end - charge.start, amount_of(charge)
        pieces = min(_MOST_PIECES, ceil(span / MINUTE))
        for piece in range(pieces):
            share = amount * (piece + 1) // pieces - amount * piece // pieces
            points.append((min(now, charge.start + span * (piece + 0.5) / pieces), share))
    return sorted(points)


def _largest_span(rule: Rule, charges: list[Charge]) -> int:
    """The most that was spent in one span. For all that is known, it fell in a single window."""
    totals: defaultdict[tuple[float, float], int] = defaultdict(int)
    for charge in charges:
        totals[charge.start, charge.end] += charge.amount(rule.measure)
    return max(totals.values())


def _counts_the_same(one: Rule, other: Rule) -> bool:
    shape = attrgetter("sources", "measure", "within", "per", "where")
    return bool(shape(one) == shape(other))
