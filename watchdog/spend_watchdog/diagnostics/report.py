"""Where the money went, and what was done about it."""

import math
import sqlite3
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import combinations
from typing import Any, NamedTuple

from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.state import Incident, SourceHealth
from spend_watchdog.core.units import DAY, HOUR, MINUTE, as_number, iso
from spend_watchdog.engine.context import Context
from spend_watchdog.store.journal import NO_INCIDENT, JournalLine
from spend_watchdog.store.store import Store

LABELS = ("key", "model", "instance", "project", "session", "service")
_STEPS = (MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY)
_MOST_STEPS = 62
_TOP = 10


@dataclass
class Totals:
    last_read: float | None = None  # None too if no reading went back as far as the range.
    subscription: bool = False
    usd: int = 0
    tokens: int = 0
    calls: int = 0
    estimated: bool = False
    steps: Counter[int] = field(default_factory=Counter)
    by_label: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def top(self, label: str) -> list[tuple[str, int]]:
        return (+self.by_label[label]).most_common(_TOP)


class Story(NamedTuple):
    incident: Incident
    closed: float | None
    timeline: list[JournalLine]


class SpendReport:
    def __init__(self, context: Context, since: float, until: float | None = None) -> None:
        """With no `until`, it reaches to the present."""
        config, store = context.config, context.store
        self._ledger = store.ledger
        self.since, self.until = since, until or context.runtime.now()
        self.cut = until or math.inf  # Spend that a fast clock has dated after the present still counts.
        self.step = next((step for step in _STEPS if self.until - since <= step * _MOST_STEPS), _STEPS[-1])
        local = datetime.fromtimestamp(since, config.zone).utcoffset()
        self.first = since - (since + (local.total_seconds() if local else 0)) % self.step
        self.width = max(1, math.ceil((self.until - self.first) / self.step))
        self.names = context.names()
        healths = {name: store.health.get(name) or SourceHealth() for name in config.sources}
        reach = {name: _read_from(config, name, health) for name, health in healths.items()}
        self.sources = {
            name: Totals(health.last_read if reach[name] < self.cut else None, health.subscription)
            for name, health in healths.items()
        }
        # What these have spent is unknown, which is not the same as nothing.
        self.unseen = [name for name, health in healths.items() if health.error or not self.sources[name].last_read]
        self.begin_late = {name: time for name, time in reach.items() if time > since}
        self.total = None if _may_overlap(config) else Totals(subscription=context.on_subscription(config.sources))
        with database_errors(store):
            starts = [since, *(self.first + step * self.step for step in range(1, self.width))]
            for name, totals in self.sources.items():
                both = [totals, self.total] if self.total else [totals]
                for charge in self.charges(name, ()):
                    self._add(both, charge)
                for charge in self.charges(name, starts, by_labels=False):
                    self._spread(both, charge, starts)
            incidents = [*store.journal.closed_since(since), *((i, None) for i in store.state.incidents)]
            self.stories = [Story(i, end, store.journal.lines(i.id)) for i, end in incidents if i.opened < self.cut]
            self.allowances = [line for line in store.journal.lines(NO_INCIDENT) if since <= line.time < self.cut]
        if store.set_aside:
            raise Failure(store.set_aside)
        self.stories.sort(key=lambda story: story.incident.id)
        self.is_unknown = not any(totals.last_read or totals.usd for totals in self.sources.values())
        if self.is_unknown:
            self.total = None

    def step_of(self, time: float) -> int:
        return min(self.width - 1, int((max(time, self.since) - self.first) // self.step))

    def charges(self, source: str, cuts: Sequence[float], by_labels: bool = True) -> Iterator[Charge]:
        """Those in the range, summed where that moves no spend across one of `cuts`."""
        exact = [(cut, cut) for cut in (*cuts, self.until)]
        entries = self._ledger.summary(source, self.since, exact, by_labels)
        return (entry.charge for entry in entries if entry.charge.start < self.cut)

    def parts(self, charge: Charge, starts: Sequence[float]) -> Iterator[tuple[int, Charge]]:
        """Share a charge out among the slots of the range that begin at `starts`. Gives each part with its slot."""
        first, last = (max(0, bisect_right(starts, time) - 1) for time in (charge.start, charge.end))
        for slot in range(first, last + 1):
            end = starts[slot + 1] if slot + 1 < len(starts) else self.cut
            usd, tokens, calls = (
                charge.share_before(end, amount) - charge.share_before(starts[slot], amount)
                for amount in (charge.usd, charge.tokens, charge.calls)
            )
            yield slot, charge._replace(usd=usd, tokens=tokens, calls=calls)

    def public(self) -> dict[str, Any]:
        """The documented JSON. Keys may be added to it, and never changed."""
        return {
            "since": iso(self.since),
            "until": iso(self.until),
            "usd": self.total and _usd(self.total.usd),
            "incomplete": self.unseen,
            "sources": {name: self._public(totals) for name, totals in self.sources.items()},
            "incidents": [
                {
                    "id": incident.id,
                    "rule": incident.rule,
                    "each": incident.group if incident.each else None,
                    "opened": iso(incident.opened),
                    "closed": closed and iso(closed),
                    "targets": {name: stop.state for name, stop in incident.stops.items()},
                    "timeline": [
                        {"time": iso(line.time), "event": line.event, "target": line.target, "detail": line.detail}
                        for line in timeline
                    ],
                }
                | ({"found_nothing": incident.found_nothing} if incident.found_nothing else {})
                for incident, closed, timeline in self.stories
            ],
            "allowances": [{"time": iso(line.time), "detail": line.detail} for line in self.allowances],
        }

    def _public(self, totals: Totals) -> dict[str, Any]:
        return {
            "last_read": totals.last_read and iso(totals.last_read),
            "usd": _usd(totals.usd),
            "tokens": totals.tokens,
            "calls": totals.calls,
            "estimated": totals.estimated,
            "subscription": totals.subscription,
            "series": {iso(self.first + n * self.step): _usd(totals.steps[n]) for n in range(self.width)},
            "top": {label: {k: _usd(usd) for k, usd in top} for label in LABELS if (top := totals.top(label))},
        }

    def _add(self, into: list[Totals], charge: Charge) -> None:
        [(_, part)] = self.parts(charge, [self.since])
        for totals in into:
            totals.usd += part.usd
            totals.tokens += part.tokens
            totals.calls += part.calls
            totals.estimated |= part.estimated
            for label, value in part.labels:
                totals.by_label[label][value] += part.usd

    def _spread(self, into: list[Totals], charge: Charge, starts: Sequence[float]) -> None:
        for step, part in self.parts(charge, starts):
            for totals in into:
                totals.steps[step] += part.usd


@contextmanager
def database_errors(store: Store) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, ValueError) as error:
        raise Failure(f"cannot read the database in {store.dir}: {error}") from None


def _read_from(config: Config, source: str, health: SourceHealth) -> float:
    """From when all its spend is recorded. A first poll goes back only as far as the rules need."""
    if not (health.first_read and config.sources[source].has_history):
        return health.first_read or 0
    rules = (rule for rule in config.rules.values() if source in rule.sources)
    return min((rule.reaches_back_to(health.first_read) for rule in rules), default=health.first_read)


def _may_overlap(config: Config) -> bool:
    return any(one.overlap(other) or other.overlap(one) for one, other in combinations(config.sources.values(), 2))


def _usd(amount: int) -> int | float:
    return as_number("spend", amount)
