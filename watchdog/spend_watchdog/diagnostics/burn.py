"""How fast each rule's sources are spending, and where that leads. For a person to read: no rule acts on it."""

import sqlite3
from contextlib import closing
from typing import NamedTuple

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.rules import EVERYTHING, Rule
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.daemon.snapshot import RuleView, Snapshot
from spend_watchdog.store.store import Store

_SPAN = 5 * MINUTE
_ENOUGH_CALLS = 4  # With this many in the last minute, that minute gives the pace.
_SHORTEST = 5  # Seconds. Calls that are closer together may have been made side by side.


class Burn(NamedTuple):
    hourly: int
    limit_in: float | None  # Seconds, if it gets there at this pace.


def burns(config: Config, seen: Snapshot, now: float) -> dict[str, Burn]:
    """Worked out when asked, so that it costs the daemon nothing. Rules that are idle or unknown are left out."""
    found = {}
    try:
        with closing(Store.open(config.state_dir, writable=False)) as store:
            recent = {name: _recent(config, store, seen, name, now) for name in config.sources}
    except (Failure, sqlite3.Error):
        return {}
    for name, view in seen.rules.items():
        if (rule := config.rules.get(name)) and rule.measure == view.measure not in ("rate", "repeats"):
            pace = sum(_pace(rule, view.group, config.sources[source], recent[source], now) for source in rule.sources)
            if pace > 0:
                found[name] = Burn(round(pace * HOUR), _limit_in(rule, view, pace, now))
    return found


def _recent(config: Config, store: Store, seen: Snapshot, source: str, now: float) -> list[Charge]:
    """The source's latest charges, leaving out those that a stopped group made before its stop."""
    settings = config.sources[source]
    since = now - settings.lag - settings.every - max(settings.resolution, _SPAN)
    charges = [entry.charge for entry in store.ledger.entries(source, since)]
    for incident in seen.incidents:
        rule = config.rules.get(incident.rule)
        if rule and source in rule.sources and set(incident.targets.values()) == {"stopped"}:
            group, stopped = incident.each or EVERYTHING, incident.opened
            charges = [charge for charge in charges if charge.start > stopped or rule.group_of(charge.labels) != group]
    return charges


def _pace(rule: Rule, group: str, source: SourceSettings, recent: list[Charge], now: float) -> float:
    """Per second, over the last minutes for which there is data: the ones after them may only be late."""
    charges = [charge for charge in recent if rule.group_of(charge.labels) == group and charge.amount(rule.measure)]
    edge = min(now, max((charge.end for charge in charges), default=0))
    if edge < now - source.lag - source.every:
        return 0
    span = max(source.resolution, min(_SPAN, rule.within or _SPAN))
    if sum(charge.start == charge.end > edge - MINUTE for charge in charges) >= _ENOUGH_CALLS:
        span = min(span, MINUTE)
    charges = [charge for charge in charges if charge.end > edge - span]
    start = max(edge - span, min(charge.start for charge in charges))
    if start == edge:
        return 0
    # The calls at the start only begin the clock: three calls have two gaps between them.
    amounts = ((charge, charge.amount(rule.measure)) for charge in charges if charge.end > start)
    return sum(amount - charge.share_before(start, amount) for charge, amount in amounts) / max(_SHORTEST, edge - start)


def _limit_in(rule: Rule, view: RuleView, pace: float, now: float) -> float | None:
    seconds = (view.limit - view.value) / pace
    if view.state == "tripped" or seconds <= 0:
        return None
    if rule.per:
        return seconds if now + seconds < rule.per.around(now)[1] else None
    return seconds if pace * (rule.within or 0) >= view.limit else None
