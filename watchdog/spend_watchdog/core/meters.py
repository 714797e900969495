"""Meters turn what sources report into verdicts. Time is always an argument."""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import ceil
from typing import Any

from spend_watchdog.core.charges import Charge, Entry, Gauge, Labels
from spend_watchdog.core.rules import EVERYTHING, Resume, Rule, Verdict, latest_resume
from spend_watchdog.core.units import DAY, MINUTE, QUARTER_HOUR, Period
from spend_watchdog.core.windows import PeriodTally, RepeatTally, RollingTally

Allowed = Mapping[str, list[tuple[float, int]]]  # The live map from group to what `allow` has added, and when.


class Meter(ABC):
    """One rule's standing. `resumes` is the live map from group to its latest resume."""

    def __init__(self, rule: Rule, resumes: Mapping[str, Resume]) -> None:
        self.rule = rule
        self.resumes = resumes
        self.changed: dict[str, None] = {}  # The groups with spend that the judge has yet to look at, oldest first.
        self.labels: dict[str, Labels] = {}  # Of each group's latest charge.
        self.sources: dict[str, str] = {}  # Of each group's latest charge.
        self.values: dict[str, int] = {}  # The highest value of each group that has any, as of its latest verdicts.

    def verdicts_of(self, group: str, now: float) -> list[Verdict]:
        """None if it has no spend. For a `per` rule, first the present period and then those that are over."""
        if verdicts := self._verdicts_of(group, now):
            self.values[group] = max(verdict.value for verdict in verdicts)
        else:
            self.values.pop(group, None)
        return verdicts

    def verdicts(self, now: float, most: int | None = None) -> list[Verdict]:
        """Of every group, or of the `most` highest."""
        groups = [*self.values, *self.changed]
        if most is not None and len(groups) > most:
            for group in self.changed if len(self.changed) <= most else self.changed.keys() - self.values.keys():
                self.verdicts_of(group, now)  # The judge is working through any others.
            groups = heapq.nlargest(most, self.values, key=self.values.__getitem__)
        return [verdict for group in dict.fromkeys(groups) for verdict in self.verdicts_of(group, now)]

    @abstractmethod
    def _verdicts_of(self, group: str, now: float) -> list[Verdict]: ...

    @abstractmethod
    def clear(self, group: str) -> None:
        """Forget what was counted so far: the group has been resumed."""

    @abstractmethod
    def is_estimate(self, group: str, now: float) -> bool:
        """Whether a guessed price is part of the group's value."""

    def limit(self, group: str, now: float) -> int:
        return self.rule.limit


class ChargeMeter(Meter):
    """Counts `spend`, `tokens`, `calls` or `repeats`."""

    def __init__(self, rule: Rule, resumes: Mapping[str, Resume], new_tally: Callable[[], object]) -> None:
        super().__init__(rule, resumes)
        self._tallies: defaultdict[str, Any] = defaultdict(new_tally)  # By group.
        self._last_estimate: dict[str, float] = {}

    def add(self, group: str, entry: Entry, sign: int) -> None:
        """Count a charge, or with a `sign` of -1 take it out again."""
        charge, amount = entry.charge, self.counts(entry)
        if amount:
            self._tallies[group].add(self._dated(charge), amount, sign)
            self.changed[group], self.labels[group] = None, charge.labels
            if charge.estimated and self.rule.measure == "spend":
                self._last_estimate[group] = max(self._dated(charge).end, self._last_estimate.get(group, 0))

    def counts(self, entry: Entry) -> int:
        """How much of a charge counts: all of it, unless it is from before a resume."""
        if self.resumes and (resume := latest_resume(self.resumes, self.rule, entry.charge.labels)):
            return resume.counts(entry, self.rule)
        return entry.charge.amount(self.rule.measure)

    def clear(self, group: str) -> None:
        self._tallies.pop(group, None)
        self._last_estimate.pop(group, None)
        self.changed[group] = None

    def is_estimate(self, group: str, now: float) -> bool:
        return self._last_estimate.get(group, -1) >= self.rule.reaches_back_to(now)

    @abstractmethod
    def spent(self, group: str, now: float) -> int:
        """The total of the window or period that is running now, with no look back for late data."""

    def exact_spans(self, now: float, latest: float) -> list[tuple[float, float]]:
        """The spans in which it needs each stored charge with its time. Between two of them, a sum will do.

        `latest` is when the last stored charge ends. A wrong clock can put that after `now`.
        """
        return [(0, now + DAY)]

    def filled(self) -> None:
        """Called once all the stored charges have been added."""

    def _dated(self, charge: Charge) -> Charge:
        return charge

    def _is_empty(self, group: str) -> bool:
        """If so, nothing more is kept for it."""
        if self._tallies.get(group):
            return False
        for kept in (self._tallies, self._last_estimate, self.labels, self.sources):
            kept.pop(group, None)
        return True


class RollingMeter(ChargeMeter):
    """A start need not read the charges in the middle of a long window, which are in every window that it may judge.

    Their sums are counted at the end of that middle. Each quarter hour of it is spread out to its true times just
    before the window begins to leave it behind.
    """

    _tallies: defaultdict[str, RollingTally]
    _middle = 0.0, 0.0
    _has_sums = False
    _newest = 0.0  # A charge from the future makes a window that ends there.

    def exact_spans(self, now: float, latest: float) -> list[tuple[float, float]]:
        self._middle = start, end = self._trailing_edge(max(now, latest)), now - self.rule.lag
        return [(self.rule.reaches_back_to(now), start), (end, max(now + DAY, latest))]

    def filled(self) -> None:
        if not self._has_sums:
            self._middle = 0, 0

    def leaving(self, now: float) -> tuple[float, float] | None:
        """The part of the middle that has to be spread out now."""
        start, end = self._middle
        return (start, min(edge, end)) if start < end and start < (edge := self._trailing_edge(now)) else None

    def spread(self, span: tuple[float, float], entries: list[tuple[str, Entry]]) -> None:
        """`entries` are at least those in the span that `leaving` gave, each with its group."""
        entries = [pair for pair in entries if span[0] <= pair[1].charge.start < span[1] and pair[1].charge.is_brief]
        for group, entry in entries:
            self.add(group, entry, -1)
        self._middle = span[1], self._middle[1]
        for group, entry in entries:
            self.add(group, entry, 1)

    def _trailing_edge(self, now: float) -> float:
        return ceil((max(now, self._newest) - (self.rule.within or 0) + MINUTE) / QUARTER_HOUR) * QUARTER_HOUR

    def _dated(self, charge: Charge) -> Charge:
        start, end = self._middle
        if start <= charge.start and charge.end < end and charge.is_brief:
            self._has_sums = True
            return charge._replace(start=end - 0.001, end=end - 0.001)
        self._newest = max(self._newest, charge.end)
        return charge

    def _verdicts_of(self, group: str, now: float) -> list[Verdict]:
        peak = self._tallies[group].peak(now - self.rule.lag)
        return [] if self._is_empty(group) else [Verdict(group, peak, self.rule.limit)]

    def spent(self, group: str, now: float) -> int:
        return self._tallies[group].total(now) if group in self._tallies else 0


class PeriodMeter(ChargeMeter):
    _tallies: defaultdict[str, PeriodTally]

    def __init__(self, rule: Rule, resumes: Mapping[str, Resume], period: Period, allowed: Allowed) -> None:
        super().__init__(rule, resumes, partial(PeriodTally, period, rule.lag))
        self._period = period
        self._allowed = allowed
        self.changed = dict.fromkeys(group for group in (*resumes, *allowed) if bool(group) == bool(rule.each))

    def _verdicts_of(self, group: str, now: float) -> list[Verdict]:
        current, tally = self._period.start(now), self._tallies[group]
        tally.forget_before(self.rule.reaches_back_to(now))
        # An allowance is worth showing before it is used.
        if self._is_empty(group) and group not in self.resumes and group not in self._allowed:
            return []
        found = [Verdict(group, tally.totals.get(current, 0), self.limit(group, now), current)]
        for start, total in tally.totals.items():
            if start < current:
                limit = self.limit(group, start)
                found.append(Verdict(group, total, limit, start, True, total - tally.last_part[start] >= limit))
        return found

    def exact_spans(self, now: float, latest: float) -> list[tuple[float, float]]:
        """No sum may reach across the start of a period, or the start of its last `lag`."""
        spans, end = [], self.rule.reaches_back_to(now)
        while end <= now + DAY:
            end = self._period.around(end)[1]
            spans += [(end, end), (end - self.rule.lag, end - self.rule.lag)]
        return spans

    def limit(self, group: str, now: float) -> int:
        resume = self.resumes.get(group) or self.resumes.get(EVERYTHING)
        grants = [*self._allowed.get(group, ()), *(self._allowed.get(EVERYTHING, ()) if group else ())]
        limit, since = self.rule.limit, 0.0
        if resume and resume.allow and self._period.start(resume.at) == self._period.start(now):
            limit, since = resume.allow, resume.at
        return limit + sum(n for at, n in grants if at >= since and self._period.start(at) == self._period.start(now))

    def spent(self, group: str, now: float) -> int:
        return self._tallies[group].totals.get(self._period.start(now), 0) if group in self._tallies else 0


class RepeatMeter(ChargeMeter):
    """Its value is the number of times that the most repeated turn was sent."""

    _tallies: defaultdict[str, RepeatTally]

    def _verdicts_of(self, group: str, now: float) -> list[Verdict]:
        highest = self.spent(group, now)
        return [] if self._is_empty(group) else [Verdict(group, highest, self.rule.limit)]

    def spent(self, group: str, now: float) -> int:
        return self._at(group, now).highest

    def repeats(self, group: str, turn: str, now: float) -> int:
        return self._at(group, now).counts[turn]

    def _at(self, group: str, now: float) -> RepeatTally:
        tally = self._tallies[group]
        tally.slide_to(now)
        return tally


class RateMeter(Meter):
    """Adds up the hourly price of what each source last saw running."""

    def __init__(self, rule: Rule, resumes: Mapping[str, Resume]) -> None:
        super().__init__(rule, resumes)
        self._running: dict[str, dict[str, list[Gauge]]] = {}  # By source and group.

    def show(self, source: str, gauges: Iterable[Gauge], seen: float) -> None:
        """Replace a source's fleet with the one it began to list at `seen`."""
        fleet: dict[str, list[Gauge]] = {}
        for gauge in gauges:
            group = self.rule.group_of(gauge.labels)
            if group is not None and (group not in self.resumes or self.resumes[group].at <= seen):
                fleet.setdefault(group, []).append(gauge)
        self.changed |= dict.fromkeys([*self._running.get(source, ()), *fleet])
        self._running[source] = fleet

    def running(self, group: str) -> list[Gauge]:
        return [gauge for fleet in self._running.values() for gauge in fleet.get(group, ())]

    def _verdicts_of(self, group: str, now: float) -> list[Verdict]:
        gauges = self.running(group)
        return [Verdict(group, sum(gauge.hourly for gauge in gauges), self.rule.limit)] if gauges else []

    def clear(self, group: str) -> None:
        for fleet in self._running.values():
            fleet.pop(group, None)
        self.changed[group] = None

    def is_estimate(self, group: str, now: float) -> bool:
        return any(gauge.estimated for gauge in self.running(group))


def meter_for(rule: Rule, resumes: Mapping[str, Resume], allowed: Allowed) -> Meter:
    if rule.per:
        return PeriodMeter(rule, resumes, rule.per, allowed)
    if rule.within and rule.measure == "repeats":
        return RepeatMeter(rule, resumes, partial(RepeatTally, rule.within))
    if rule.within:
        return RollingMeter(rule, resumes, partial(RollingTally, rule.within))
    return RateMeter(rule, resumes)
