"""Keeps every rule's meter equal to the ledger, so that judging never reads the database."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import LABELS_CACHED, Charge, Entry, Labels
from spend_watchdog.core.meters import ChargeMeter, Meter, RateMeter, RollingMeter, meter_for
from spend_watchdog.core.ports import KEY_IDS, Notice, Reading
from spend_watchdog.core.rules import Resume, Rule
from spend_watchdog.core.state import Incident
from spend_watchdog.core.units import DAY, MINUTE, QUARTER_HOUR
from spend_watchdog.core.windows import step_of
from spend_watchdog.engine.label_values import LabelValues
from spend_watchdog.store.store import Store

_SETTLING = MINUTE  # Calls in flight at a stop, and the rest of its minute's bucket, are no sign that it failed.
_BATCH = 10_000  # Charges that are counted between two passes, at a start.


@dataclass
class Leak:
    """What an incident's group has spent although its stops had been made."""

    incident: Incident
    stopped_at: float
    total: int = 0
    late: int = 0  # The part that came after `_SETTLING`, and so proves that the stop missed something.
    shares: Counter[Labels] = field(default_factory=Counter)  # What the total went on.


class RuleTotals:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._clock_ahead: dict[str, float] = {}
        self.meters: dict[str, Meter] = {}
        self.label_values: dict[str, LabelValues] = {}  # By source.
        self._day = 0.0
        self._leaks: dict[tuple[str, str], Leak] = {}  # By rule and group.
        self._grown: dict[int, Leak] = {}  # By incident: those that have changed since `new_leaks`.
        self._routes: Callable[[str, Labels], tuple[Labels, list[tuple[ChargeMeter, str]]]] = self._find_routes

    @property
    def has_unjudged(self) -> bool:
        return any(meter.changed for meter in self.meters.values())

    def reset(self) -> None:
        """Start from empty meters."""
        state, rules = self._store.state, self._config.rules
        memories = {name: state.memory_of(name) for name in rules}
        self.meters = {
            name: meter_for(self._widened(rules[name]), m.resumes, m.allowed) for name, m in memories.items()
        }
        self.label_values = {source: LabelValues(self._rules_of(source)) for source in self._config.sources}
        self._routes = lru_cache(maxsize=LABELS_CACHED)(self._find_routes)
        self._leaks, self._grown = {}, {}

    def count_stored(self, now: float) -> Iterator[None]:
        """Count the ledger afresh, a batch at a time. It must not change meanwhile."""
        self.reset()
        for incident in self._store.state.incidents:
            self.watch_for_leak(incident)
        self._day, counted = now // DAY * DAY, 0
        for source, values in self.label_values.items():
            for entry in self._store.ledger.summary(source, self._day):
                values.note(values.pooled(entry.charge.labels))
            self.show_running(source)
        for meter in self.meters.values():
            if isinstance(meter, ChargeMeter):
                for _ in self._fill(meter, now):
                    if (counted := counted + 1) % _BATCH == 0:
                        yield

    def rebuild(self, now: float) -> None:
        for _ in self.count_stored(now):
            pass

    def advance(self, now: float) -> None:
        """Do what the passing of time asks for. Call it before judging."""
        if self._day != now // DAY * DAY:
            self._day, self._routes = now // DAY * DAY, lru_cache(maxsize=LABELS_CACHED)(self._find_routes)
            for values in self.label_values.values():
                values.today.clear()
        for meter in self.meters.values():
            if isinstance(meter, RollingMeter) and (span := meter.leaving(now)):
                if span[1] - span[0] > QUARTER_HOUR:  # The host has slept.
                    self.rebuild(now)
                    return
                meter.spread(span, list(self._grouped(meter, *span)))

    def routes(self, source: str, labels: Labels) -> list[tuple[ChargeMeter, str]]:
        """The meters that count a source's charges with these labels, each with the group that they fall in."""
        return self._routes(source, labels)[1]

    def needed_since(self, source: str, now: float) -> float:
        return min((rule.reaches_back_to(now) for rule in self._rules_of(source)), default=now)

    def record(self, source: str, reading: Reading, now: float) -> list[Notice]:
        """File a reading, and give any warnings about its labels."""
        new_keys = KEY_IDS in reading.memo and (reading.memo[KEY_IDS] or {}) != self._key_ids(source)
        for index, charge in enumerate(reading.charges):
            if (labels := self._routes(source, charge.labels)[0]) != charge.labels:
                reading.charges[index] = charge._replace(labels=labels)
        for old, new in self._store.ledger.record(source, reading, now):
            self.replace(source, old, new)
        notices, self.label_values[source].notices = self.label_values[source].notices, {}
        if reading.running is not None:
            self.show_running(source)
        if abs(reading.clock_ahead - self._clock_ahead.get(source, 0)) > MINUTE:
            self._clock_ahead[source] = reading.clock_ahead
            self.rebuild(now)
        elif new_keys:
            self.rebuild(now)
        return list(notices.values())

    def replace(self, source: str, old: Entry | None, new: Entry | None) -> None:
        if old:  # Its labels are as they were stored, whatever would be pooled today.
            for meter, group in self._groups(source, old.charge.labels):
                self._add(source, meter, group, old, -1)
        if new:
            pooled, groups = self._routes(source, new.charge.labels)
            for meter, group in groups if pooled == new.charge.labels else self._groups(source, new.charge.labels):
                self._add(source, meter, group, new, 1)

    def show_running(self, source: str) -> None:
        if health := self._store.health.get(source):
            for gauge in health.running:
                self.label_values[source].note(gauge.labels)
            for meter in self.meters.values():
                if isinstance(meter, RateMeter) and source in meter.rule.sources:
                    meter.show(source, health.running, health.running_seen)

    def watch_for_leak(self, incident: Incident) -> None:
        if incident.stopped_at is not None and incident.cause != "blind" and incident.holds_something:
            self._leaks.setdefault((incident.rule, incident.group), Leak(incident, incident.stopped_at))

    def new_leaks(self) -> list[Leak]:
        """Those that have changed since the last call."""
        grown, self._grown = self._grown, {}
        return list(grown.values())

    def forget_leak(self, incident: Incident) -> None:
        if (leak := self._leaks.get((incident.rule, incident.group))) and leak.incident is incident:
            del self._leaks[incident.rule, incident.group]

    def forgive(self, incidents: list[Incident], now: float) -> None:
        """These have been resumed, so what their groups have spent no longer counts."""
        for incident in incidents:
            if meter := self.meters.get(incident.rule):
                if meter.rule.each != incident.each:  # Its `each` has been edited, so the spend is in other groups.
                    self.rebuild(now)
                    return
                meter.clear(incident.group)

    def shares(self, incident: Incident) -> Counter[Labels]:
        """What the spend behind an incident went on."""
        shares: Counter[Labels] = Counter()
        meter, ledger = self.meters.get(incident.rule), self._store.ledger
        if isinstance(meter, RateMeter):
            for gauge in meter.running(incident.group):
                shares[gauge.labels] += gauge.hourly
        elif isinstance(meter, ChargeMeter):
            rule, resume = meter.rule, meter.resumes.get(incident.group)
            group_of = lru_cache(maxsize=None)(partial(self._group_of, rule))
            for source in rule.sources:
                since = rule.reaches_back_to(incident.opened) if incident.period is None else incident.period
                exact = [self._doubtful(resume)] if resume else []
                if sum(ledger.count(source, span) for span in [(since, since), *exact]) > _BATCH:
                    # Too many to read one by one. Whole quarter hours name the same spender.
                    since, exact = max(since, resume.at if resume else 0) // QUARTER_HOUR * QUARTER_HOUR, []
                    entries = ((e.charge, e.charge.amount(rule.measure)) for e in ledger.summary(source, since))
                else:
                    entries = ((e.charge, meter.counts(e)) for e in ledger.summary(source, since, exact))
                for charge, amount in entries:
                    if group_of(source, charge.labels) == incident.group:
                        shares[charge.labels] += amount - charge.share_before(since, amount)
        return +shares

    def _fill(self, meter: ChargeMeter, now: float) -> Iterator[None]:
        """Count what is stored into one meter: from the sums, except where the time of each charge matters."""
        rule = meter.rule
        stops = {leak.stopped_at for (name, _), leak in self._leaks.items() if name == rule.name}
        leaks = {*stops, *(time + _SETTLING for time in stops)}
        since = min([rule.reaches_back_to(now), *leaks])
        exact = meter.exact_spans(now, max(map(self._store.ledger.latest, rule.sources)))
        exact += [*map(self._doubtful, meter.resumes.values()), *((t, t) for t in leaks)]
        group_of = lru_cache(maxsize=None)(partial(self._group_of, rule))
        by_labels = bool(rule.each or rule.where or any(meter.resumes) or leaks)
        # If nothing but its time tells one call from another, those of one step of the window count as one.
        alike = not by_labels and all(self._doubtful(resume)[1] < since for resume in meter.resumes.values())
        step = step_of(rule.within) if alike and rule.within and isinstance(meter, RollingMeter) else 0
        for source in rule.sources:
            for entry in self._store.ledger.summary(source, since, exact, by_labels, step):
                if rule.where:
                    self.label_values[source].note(entry.charge.labels)
                if (group := group_of(source, entry.charge.labels)) is not None:
                    self._add(source, meter, group, entry, 1)
                yield
        meter.filled()
        # Groups below every limit and warning are left to the judge's quiet turns, so new spend need not wait for them.
        for group in list(meter.changed):
            if not any(v.crossed or rule.warning_reached(v.value, v.limit) for v in meter.verdicts_of(group, now)):
                del meter.changed[group]
            yield

    def _doubtful(self, resume: Resume) -> tuple[float, float]:
        """To the resume, charges before this span are old and those after it new. In it, they may be either."""
        return resume.at, max(resume.at, resume.newest, self._store.ledger.head.redated) + 0.001

    def _grouped(self, meter: ChargeMeter, since: float, until: float) -> Iterator[tuple[str, Entry]]:
        group_of = lru_cache(maxsize=None)(partial(self._group_of, meter.rule))
        for source in meter.rule.sources:
            for entry in self._store.ledger.entries(source, since, until):
                if (group := group_of(source, entry.charge.labels)) is not None:
                    yield group, entry

    def _group_of(self, rule: Rule, source: str, labels: Labels) -> str | None:
        if rule.each in self._config.sources[source].mixed_labels and rule.each not in dict(labels):
            return None
        return rule.group_of(labels)

    def _widened(self, rule: Rule) -> Rule:
        """The rule with what only its sources can tell: the ids of the keys that it names, and the clock's error."""
        where = dict(rule.where)
        if keys := where.get("key"):
            where["key"] = keys | {id for s in rule.sources for name, id in self._key_ids(s).items() if name in keys}
        # To a host whose clock runs ahead, fresh data looks that much later than it is.
        return replace(rule, where=where, lag=rule.lag + max(self._clock_ahead.get(s, 0) for s in rule.sources))

    def _key_ids(self, source: str) -> dict[str, str]:
        return dict(self._store.ledger.memo(source).get(KEY_IDS, {}))

    def _rules_of(self, source: str) -> Iterator[Rule]:
        return (meter.rule for meter in self.meters.values() if source in meter.rule.sources)

    def _find_routes(self, source: str, labels: Labels) -> tuple[Labels, list[tuple[ChargeMeter, str]]]:
        labels = self.label_values[source].pooled(labels)
        self.label_values[source].note(labels)
        return labels, self._groups(source, labels)

    def _groups(self, source: str, labels: Labels) -> list[tuple[ChargeMeter, str]]:
        return [
            (meter, group)
            for meter in self.meters.values()
            if isinstance(meter, ChargeMeter) and source in meter.rule.sources
            if (group := self._group_of(meter.rule, source, labels)) is not None
        ]

    def _add(self, source: str, meter: ChargeMeter, group: str, entry: Entry, sign: int) -> None:
        meter.add(group, entry, sign)
        if group in meter.labels:
            meter.sources[group] = source
        leak = self._leaks.get((meter.rule.name, group)) if self._leaks else None
        if leak and (spent := _spent_after(leak.stopped_at, entry.charge, meter.rule)):
            leak.total += sign * spent
            leak.late += sign * _spent_after(leak.stopped_at + _SETTLING, entry.charge, meter.rule)
            leak.shares[entry.charge.labels] += sign * spent
            self._grown[leak.incident.id] = leak


def _spent_after(time: float, charge: Charge, rule: Rule) -> int:
    if charge.is_long and charge.start < time:
        return 0  # A day's bill keeps growing from what ran before the stop.
    amount = charge.amount(rule.measure)
    return amount - charge.share_before(time, amount)
