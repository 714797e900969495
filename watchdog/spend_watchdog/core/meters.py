"""Meters turn what sources report into verdicts. Time is always an argument."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from spend_watchdog.core.charges import Entry, Gauge
from spend_watchdog.core.rules import EVERYTHING, Resume, Rule, Verdict, latest_resume
from spend_watchdog.core.units import Period
from spend_watchdog.core.windows import PeriodTally, RepeatTally, RollingTally


class Meter(ABC):
    """One rule's standing. `resumes` is the live map from group to its latest resume."""

    def __init__(self, rule: Rule, resumes: Mapping[str, Resume]) -> None:
        self.rule = rule
        self.resumes = resumes

    @abstractmethod
    def verdicts(self, now: float) -> list[Verdict]:
        """One for each group that has any spend, and one more for each ended period still in reach."""

    @abstractmethod
    def clear(self, group: str) -> None:
        """Forget what was counted so far: the group has been resumed."""

    @abstractmethod
    def is_estimate(self, now: float) -> bool:
        """Whether a guessed price is part of the value."""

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
            self._tallies[group].add(charge, amount, sign)
            if charge.estimated and self.rule.measure == "spend":
                self._last_estimate[group] = max(charge.end, self._last_estimate.get(group, 0))

    def counts(self, entry: Entry) -> int:
        """How much of a charge counts: all of it, unless a resume has drawn a line under it."""
        if self.resumes and (resume := latest_resume(self.resumes, self.rule, entry.charge.labels)):
            return resume.counts(entry, self.rule)
        return entry.charge.amount(self.rule.measure)

    def clear(self, group: str) -> None:
        self._tallies.pop(group, None)
        self._last_estimate.pop(group, None)

    def is_estimate(self, now: float) -> bool:
        since = self.rule.reaches_back_to(now)
        self._last_estimate = {group: end for group, end in self._last_estimate.items() if end >= since}
        return bool(self._last_estimate)

    @abstractmethod
    def spent(self, group: str, now: float) -> int:
        """The total of the window or period that is running now, with no look back for late data."""

    def _drop_empty(self) -> None:
        for group in [group for group, tally in self._tallies.items() if not tally]:
            del self._tallies[group]


class RollingMeter(ChargeMeter):
    _tallies: defaultdict[str, RollingTally]

    def verdicts(self, now: float) -> list[Verdict]:
        since, limit = now - self.rule.lag, self.rule.limit
        found = [Verdict(group, tally.peak(since), limit) for group, tally in self._tallies.items()]
        self._drop_empty()
        return found

    def spent(self, group: str, now: float) -> int:
        return self._tallies[group].total(now) if group in self._tallies else 0


class PeriodMeter(ChargeMeter):
    _tallies: defaultdict[str, PeriodTally]

    def __init__(self, rule: Rule, resumes: Mapping[str, Resume], period: Period) -> None:
        super().__init__(rule, resumes, partial(PeriodTally, period, rule.lag))
        self._period = period

    def verdicts(self, now: float) -> list[Verdict]:
        current, oldest = self._period.start(now), self.rule.reaches_back_to(now)
        found = []
        resumed = (group for group in self.resumes if bool(group) == bool(self.rule.each))
        for group in sorted({*self._tallies, *resumed}):
            tally = self._tallies[group]
            tally.forget_before(oldest)
            found.append(Verdict(group, tally.totals.get(current, 0), self.limit(group, now), current))
            for start, total in tally.totals.items():
                if start < current:
                    limit = self.limit(group, start)
                    found.append(Verdict(group, total, limit, start, True, total - tally.last_part[start] >= limit))
            if not tally.totals:
                del self._tallies[group]
        return found

    def limit(self, group: str, now: float) -> int:
        resume = self.resumes.get(group) or self.resumes.get(EVERYTHING)
        if resume and resume.allow and self._period.start(resume.at) == self._period.start(now):
            return resume.allow
        return self.rule.limit

    def spent(self, group: str, now: float) -> int:
        return self._tallies[group].totals.get(self._period.start(now), 0) if group in self._tallies else 0


class RepeatMeter(ChargeMeter):
    """Its value is the number of times that the most repeated turn was sent."""

    _tallies: defaultdict[str, RepeatTally]

    def verdicts(self, now: float) -> list[Verdict]:
        found = [Verdict(group, self.spent(group, now), self.rule.limit) for group in self._tallies]
        self._drop_empty()
        return found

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
        self._running: dict[str, list[tuple[str, Gauge]]] = {}

    def show(self, source: str, gauges: Iterable[Gauge], seen: float) -> None:
        """Replace a source's fleet with the one it began to list at `seen`."""
        self._running[source] = [
            (group, gauge)
            for gauge in gauges
            if (group := self.rule.group_of(gauge.labels)) is not None
            and (group not in self.resumes or self.resumes[group].at <= seen)
        ]

    def running(self) -> list[tuple[str, Gauge]]:
        return [pair for pairs in self._running.values() for pair in pairs]

    def verdicts(self, now: float) -> list[Verdict]:
        rates: Counter[str] = Counter()
        for group, gauge in self.running():
            rates[group] += gauge.hourly
        return [Verdict(group, rate, self.rule.limit) for group, rate in rates.items()]

    def clear(self, group: str) -> None:
        for pairs in self._running.values():
            pairs[:] = [pair for pair in pairs if pair[0] != group]

    def is_estimate(self, now: float) -> bool:
        return any(gauge.estimated for _, gauge in self.running())


def meter_for(rule: Rule, resumes: Mapping[str, Resume]) -> Meter:
    if rule.per:
        return PeriodMeter(rule, resumes, rule.per)
    if rule.within and rule.measure == "repeats":
        return RepeatMeter(rule, resumes, partial(RepeatTally, rule.within))
    if rule.within:
        return RollingMeter(rule, resumes, partial(RollingTally, rule.within))
    return RateMeter(rule, resumes)
