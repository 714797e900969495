"""Fits the limits of a first config to what the user's coding agents have spent. It reads only their local logs.

People often install a watchdog just after a runaway, so the dearest days of the past may be the very thing to stop.
"""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from pathlib import Path
from typing import NamedTuple

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import DAY, DOLLAR, Period
from spend_watchdog.simulate.past import Past, Progress, read_past
from spend_watchdog.simulate.replay import replay, round_up, suggestions

DAYS = 30
_ENOUGH_DAYS = 5  # Spend on fewer is a thin past: it lowers no limit, and no day can be said to stand out from it.
MOST_RAISE = 5  # A thin past raises a limit to at most this many times the usual one.
_MOST_CUT = 2  # No limit is under the usual one divided by this. A light user, too, has a busy day now and then.
_MOST_RUNAWAY_DAYS = 4  # A long weekend.
_RUNAWAY_FACTOR = 5  # A runaway's day costs this many times as much as any ordinary one,
_LEAST_RUNAWAY = 200 * DOLLAR  # and at least this.


class Fitted(NamedTuple):
    rule: Rule
    dollars: int  # Whole ones.
    peak: int


@dataclass
class FirstLimits:
    rules: dict[str, Fitted] = field(default_factory=dict)  # Those that the logs show spend for, by name.
    days: int = 0  # With ordinary spend.
    runaways: dict[date, int] = field(default_factory=dict)  # The days that were left out, each with its spend.
    raised: list[str] = field(default_factory=list)  # Rules given room for what their current period already holds.
    warnings: list[str] = field(default_factory=list)

    @property
    def is_thin(self) -> bool:
        return self.days < _ENOUGH_DAYS


def fit(draft: str, folder: Path, now: float, progress: Progress) -> FirstLimits:
    """`draft` is the config's text, with the usual limits. It lies in `folder` for a moment."""
    with tempfile.NamedTemporaryFile(suffix=".yaml", dir=folder) as file:
        Path(file.name).write_bytes(os.fsencode(draft))
        try:
            config = load(Path(file.name), secrets=False, alerts=False)
        except ConfigError:
            return FirstLimits(warnings=["the config has a mistake, which `check` shows, so its limits are guesses"])
    logs = [name for name, source in config.sources.items() if source.agent_program()]
    rules = [rule for rule in config.rules.values() if set(rule.sources) <= set(logs)]
    since = min([now - DAYS * DAY, *(rule.reaches_back_to(now) for rule in rules)])
    pasts = {name: read_past(config, name, since, now, progress) for name in logs}

    day = Period("day", config.zone)
    by_day = _spend_by_day(pasts.values(), day)
    runaways = _runaway_days(by_day)
    limits = FirstLimits(
        days=len(by_day) - len(runaways),
        runaways={datetime.fromtimestamp(start, day.zone).date(): by_day[start] for start in runaways},
        warnings=[f"source {name}: {past.error}" for name, past in pasts.items() if past.error],
    )
    ordinary = {name: _without(past, runaways, day) for name, past in pasts.items()} if runaways else pasts
    replays = {rule.name: replay(rule, ordinary, since, now) for rule in rules}
    for name, suggested in suggestions(replays.values()).items():
        rule = config.rules[name]
        limit = _bounded(suggested, rule.limit, limits)
        # Otherwise this rule would soon pause every agent, for money that is already gone.
        if rule.per and not rule.each and (spent := _spent_since(pasts, rule.reaches_back_to(now))) > limit / 2:
            limit = round_up(spent + limit)
            limits.raised.append(name)
        limits.rules[name] = Fitted(rule, -(-limit // DOLLAR), replays[name].peak.value)
    return limits


def _spend_by_day(pasts: Iterable[Past], day: Period) -> Counter[float]:
    """By the start of each day that has some."""
    totals: Counter[float] = Counter()
    for past in pasts:
        for charge in past.charges:
            totals[day.start(charge.end)] += charge.usd
    return +totals


def _runaway_days(by_day: Counter[float]) -> list[float]:
    """The few dearest days, if there is a wide gap between them and all the others."""
    ranked = by_day.most_common()
    for count in range(min(_MOST_RUNAWAY_DAYS, len(ranked) - _ENOUGH_DAYS), 0, -1):
        if ranked[count - 1][1] >= max(_LEAST_RUNAWAY, _RUNAWAY_FACTOR * ranked[count][1]):
            return sorted(start for start, _ in ranked[:count])
    return []


def _without(past: Past, starts: list[float], day: Period) -> Past:
    return replace(past, charges=[charge for charge in past.charges if day.start(charge.end) not in starts])


def _bounded(suggested: int, usual: int, limits: FirstLimits) -> int:
    """The less that is known, the nearer to the usual limit. Days that were left out may have been honest work."""
    lowest = usual if limits.is_thin or limits.warnings or limits.runaways else usual // _MOST_CUT
    return max(lowest, min(suggested, MOST_RAISE * usual) if limits.is_thin else suggested)


def _spent_since(pasts: Mapping[str, Past], start: float) -> int:
    return sum(charge.usd for past in pasts.values() for charge in past.charges if charge.end >= start)
