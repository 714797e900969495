"""Where the money went, and what was done about it."""

import sqlite3
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import combinations
from typing import Any, NamedTuple

from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.state import Incident
from spend_watchdog.core.units import DAY, HOUR, MINUTE, as_number, iso
from spend_watchdog.engine.context import Context
from spend_watchdog.store.journal import JournalLine

LABELS = ("key", "model", "instance", "project", "service")
_STEPS = (MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY)
_MOST_STEPS = 62
_TOP = 10


@dataclass
class Spending:
    last_read: float | None = None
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


class Report:
    def __init__(self, context: Context, span: float) -> None:
        config, store = context.config, context.store
        self.until = context.runtime.now()
        self.since = self.until - span
        self.step = next((step for step in _STEPS if span <= step * _MOST_STEPS), _STEPS[-1])
        local = datetime.fromtimestamp(self.since, config.zone).utcoffset()
        self.first = self.since - (self.since + (local.total_seconds() if local else 0)) % self.step
        self.width = self.step_of(self.until) + 1
        self.names = dict(context.names())
        self.sources = {
            name: Spending(s.last_read if (s := store.health.get(name)) else None) for name in config.sources
        }
        # What these have spent lately is unknown, which is not the same as nothing.
        self.unseen = [n for n in config.sources if not (s := store.health.get(n)) or s.error or not s.last_read]
        self.total = None if _may_overlap(config) else Spending()
        try:
            for name, spending in self.sources.items():
                both = [spending, self.total] if self.total else [spending]
                for entry in store.ledger.summary(name, self.since):
                    self._add(both, entry.charge)
                edges = [self.first + step * self.step for step in range(self.width + 1)]
                for entry in store.ledger.summary(name, self.since, zip(edges, edges, strict=True), by_labels=False):
                    self._spread(both, entry.charge)
            incidents = [*store.journal.closed_since(self.since), *((i, None) for i in store.state.incidents)]
            self.stories = [Story(i, closed, store.journal.lines(i.id)) for i, closed in incidents]
        except (sqlite3.Error, ValueError) as error:
            raise Failure(f"cannot read the database in {store.dir}: {error}") from None
        if store.set_aside:
            raise Failure(store.set_aside)
        self.stories.sort(key=lambda story: story.incident.id)

    def step_of(self, time: float) -> int:
        return int((min(max(time, self.since), self.until) - self.first) // self.step)

    def public(self) -> dict[str, Any]:
        """The documented JSON. Keys may be added to it, and never changed."""
        return {
            "since": iso(self.since),
            "until": iso(self.until),
            "usd": self.total and _usd(self.total.usd),
            "incomplete": self.unseen,
            "sources": {name: self._public(spending) for name, spending in self.sources.items()},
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
                for incident, closed, timeline in self.stories
            ],
        }

    def _public(self, spending: Spending) -> dict[str, Any]:
        return {
            "last_read": spending.last_read and iso(spending.last_read),
            "usd": _usd(spending.usd),
            "tokens": spending.tokens,
            "calls": spending.calls,
            "estimated": spending.estimated,
            "series": {iso(self.first + n * self.step): _usd(spending.steps[n]) for n in range(self.width)},
            "top": {label: {k: _usd(usd) for k, usd in top} for label in LABELS if (top := spending.top(label))},
        }

    def _add(self, spendings: list[Spending], charge: Charge) -> None:
        usd, tokens, calls = (n - charge.share_before(self.since, n) for n in (charge.usd, charge.tokens, charge.calls))
        for spending in spendings:
            spending.usd += usd
            spending.tokens += tokens
            spending.calls += calls
            spending.estimated |= charge.estimated
            for label, value in charge.labels:
                spending.by_label[label][value] += usd

    def _spread(self, spendings: list[Spending], charge: Charge) -> None:
        """Share a charge out among the steps of the chart."""
        before, last = charge.share_before(self.since, charge.usd), self.step_of(charge.end)
        for step in range(self.step_of(charge.start), last + 1):
            share = charge.usd if step == last else charge.share_before(self.first + (step + 1) * self.step, charge.usd)
            for spending in spendings:
                spending.steps[step] += share - before
            before = share


def _may_overlap(config: Config) -> bool:
    return any(one.overlap(other) or other.overlap(one) for one, other in combinations(config.sources.values(), 2))


def _usd(amount: int) -> int | float:
    return as_number("spend", amount)
