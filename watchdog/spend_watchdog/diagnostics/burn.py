"""How fast each rule's sources are spending, and where that leads. For a person to read: no rule acts on it."""

import sqlite3
from contextlib import closing
from typing import NamedTuple

from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.daemon.snapshot import RuleView, Snapshot
from spend_watchdog.store.ledger import Ledger
from spend_watchdog.store.store import Store

_SPAN = 5 * MINUTE


class Burn(NamedTuple):
    hourly: int
    limit_in: float | None  # Seconds, if it gets there at this pace.


def burns(config: Config, seen: Snapshot, now: float) -> dict[str, Burn]:
    """Worked out when asked, so that it costs the daemon nothing. Rules that are idle or unknown are left out."""
    found = {}
    try:
        with closing(Store.open(config.state_dir, writable=False)) as store:
            for name, view in seen.rules.items():
                if (rule := config.rules.get(name)) and rule.measure == view.measure not in ("rate", "repeats"):
                    pace = sum(_pace(config, store.ledger, rule, view.group, source, now) for source in rule.sources)
                    if pace > 0:
                        found[name] = Burn(round(pace * HOUR), _limit_in(rule, view, pace, now))
    except (Failure, sqlite3.Error):
        return {}
    return found


def _pace(config: Config, ledger: Ledger, rule: Rule, group: str, source: str, now: float) -> float:
    """Per second, over the last minutes for which there is data: the ones after them may only be late."""
    settings = config.sources[source]
    span, late = max(settings.resolution, min(_SPAN, rule.within or _SPAN)), settings.lag + settings.every
    entries = ledger.entries(source, now - late - span)
    charges = [e.charge for e in entries if rule.group_of(e.charge.labels) == group and e.charge.amount(rule.measure)]
    edge = min(now, max((charge.end for charge in charges), default=0))
    if edge < now - late:
        return 0
    amounts = ((charge, charge.amount(rule.measure)) for charge in charges)
    return sum(amount - charge.share_before(edge - span, amount) for charge, amount in amounts) / span


def _limit_in(rule: Rule, view: RuleView, pace: float, now: float) -> float | None:
    seconds = (view.limit - view.value) / pace
    if view.state == "tripped" or seconds <= 0:
        return None
    if rule.per:
        return seconds if now + seconds < rule.per.around(now)[1] else None
    return seconds if pace * (rule.within or 0) >= view.limit else None
