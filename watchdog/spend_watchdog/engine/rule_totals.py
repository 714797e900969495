"""Keeps every rule's meter equal to the ledger, so that judging never reads the database."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Charge, Entry, Labels
from spend_watchdog.core.meters import ChargeMeter, Meter, RateMeter, meter_for
from spend_watchdog.core.ports import KEY_IDS, Reading
from spend_watchdog.core.rules import Rule, spelling
from spend_watchdog.core.state import Incident
from spend_watchdog.core.units import MINUTE
from spend_watchdog.store.store import Store

# Calls in flight at a stop, and the rest of its minute's bucket, are no sign that it failed.
SETTLING = MINUTE
_MOST_VALUES = 1000  # Of one label, kept to suggest what a `where` may have meant.

_Routes = Callable[[str, Labels], list[tuple[ChargeMeter, str]]]


@dataclass
class _Leak:
    """What an incident's group has spent although its stops had been made."""

    incident: Incident
    since: float
    total: int = 0


class RuleTotals:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._clock_ahead: dict[str, float] = {}
        self.meters: dict[str, Meter] = {}
        self._leaks: dict[tuple[str, str], _Leak] = {}  # By rule and group.
        self._grown: dict[int, _Leak] = {}  # By incident: those that have changed since `new_leaks`.
        # By source and label, for the labels that a `where` names: the values that have been reported.
        self.label_values: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        # The meters that count a source's charges with these labels, each with the group that they fall in.
        self.routes: _Routes = lru_cache(maxsize=4096)(self._find_routes)

    def rebuild(self, now: float) -> None:
        """Count everything afresh from the ledger."""
        state = self._store.state
        self.meters = {
            name: meter_for(self._widened(rule), state.memory_of(name).resumes)
            for name, rule in self._config.rules.items()
        }
        self.routes = lru_cache(maxsize=4096)(self._find_routes)
        self._leaks, self._grown = {}, {}
        for incident in state.incidents:
            self.watch_for_leak(incident)
        leaks_since = min((leak.since for leak in self._leaks.values()), default=now)
        for source in self._config.sources:
            for entry in self._store.ledger.entries(source, min(leaks_since, self.needed_since(source, now))):
                self._count(source, entry, 1)
            self.show_running(source)

    def needed_since(self, source: str, now: float) -> float:
        rules = (meter.rule for meter in self.meters.values() if source in meter.rule.sources)
        return min((rule.reaches_back_to(now) for rule in rules), default=now)

    def record(self, source: str, reading: Reading, now: float) -> None:
        key_ids = self._key_ids(source)
        for old, new in self._store.ledger.record(source, reading, now):
            if old:
                self._count(source, old, -1)
            if new:
                self._count(source, new, 1)
        if reading.running is not None:
            self.show_running(source)
        if abs(reading.clock_ahead - self._clock_ahead.get(source, 0)) > MINUTE:
            self._clock_ahead[source] = reading.clock_ahead
            self.rebuild(now)
        elif self._key_ids(source) != key_ids:
            self.rebuild(now)

    def watch_for_leak(self, incident: Incident) -> None:
        if incident.stopped_at is not None and incident.cause == "limit" and incident.holds_something:
            self._leaks[incident.rule, incident.group] = _Leak(incident, incident.stopped_at + SETTLING)

    def new_leaks(self) -> list[tuple[Incident, int]]:
        """The incidents whose spend after the stop has changed since the last call, each with that spend."""
        grown, self._grown = self._grown, {}
        return [(leak.incident, leak.total) for leak in grown.values()]

    def forget_leak(self, incident: Incident) -> None:
        if incident.cause == "limit":
            self._leaks.pop((incident.rule, incident.group), None)

    def forgive(self, incidents: list[Incident], now: float) -> None:
        """These have been resumed, so what their groups have spent no longer counts."""
        for incident in incidents:
            if incident.cause == "limit" and (meter := self.meters.get(incident.rule)):
                if meter.rule.each != incident.each:  # Its `each` has been edited, so the spend is in other groups.
                    self.rebuild(now)
                    return
                meter.clear(incident.group)
                self.forget_leak(incident)

    def shares(self, incident: Incident) -> Counter[Labels]:
        """What the spend behind an incident went on."""
        shares: Counter[Labels] = Counter()
        meter = self.meters.get(incident.rule)
        if isinstance(meter, RateMeter):
            for gauge in meter.running(incident.group):
                shares[gauge.labels] += gauge.hourly
        elif isinstance(meter, ChargeMeter):
            rule = meter.rule
            since = rule.reaches_back_to(incident.opened) if incident.period is None else incident.period
            for source in rule.sources:
                for entry in self._store.ledger.entries(source, since):
                    amount = meter.counts(entry)
                    shares[entry.charge.labels] += amount - entry.charge.share_before(since, amount)
            shares = Counter({key: n for key, n in shares.items() if rule.group_of(key) == incident.group})
        return +shares

    def _widened(self, rule: Rule) -> Rule:
        """The rule with what only its sources can tell: the ids of the keys that it names, and the clock's error."""
        where = dict(rule.where)
        if keys := where.get("key"):
            where["key"] = keys | {id for s in rule.sources for name, id in self._key_ids(s).items() if name in keys}
        # To a host whose clock runs ahead, fresh data looks that much later than it is.
        return replace(rule, where=where, lag=rule.lag + max(self._clock_ahead.get(s, 0) for s in rule.sources))

    def _key_ids(self, source: str) -> dict[str, str]:
        return dict(self._store.ledger.memo(source).get(KEY_IDS, {}))

    def _note_values(self, source: str, labels: Labels) -> None:
        for meter in self.meters.values():
            for label, value in labels if source in meter.rule.sources else ():
                if (wanted := meter.rule.wanted.get(label)) is not None:
                    values, value = self.label_values[source, label], spelling(value)
                    if value in wanted or len(values) < _MOST_VALUES:
                        values.add(value)

    def _find_routes(self, source: str, labels: Labels) -> list[tuple[ChargeMeter, str]]:
        self._note_values(source, labels)
        return [
            (meter, group)
            for meter in self.meters.values()
            if isinstance(meter, ChargeMeter) and source in meter.rule.sources
            if (group := meter.rule.group_of(labels)) is not None
        ]

    def _count(self, source: str, entry: Entry, sign: int) -> None:
        for meter, group in self.routes(source, entry.charge.labels):
            meter.add(group, entry, sign)
            leak = self._leaks.get((meter.rule.name, group)) if self._leaks else None
            if leak and (spent := _spent_after(leak.since, entry.charge, meter.rule)):
                leak.total += sign * spent
                self._grown[leak.incident.id] = leak

    def show_running(self, source: str) -> None:
        if health := self._store.health.get(source):
            for gauge in health.running:
                self._note_values(source, gauge.labels)
            for meter in self.meters.values():
                if isinstance(meter, RateMeter) and source in meter.rule.sources:
                    meter.show(source, health.running, health.running_seen)


def _spent_after(time: float, charge: Charge, rule: Rule) -> int:
    if charge.is_long and charge.start < time:
        return 0  # A day's bill keeps growing from what ran before the stop.
    amount = charge.amount(rule.measure)
    return amount - charge.share_before(time, amount)
