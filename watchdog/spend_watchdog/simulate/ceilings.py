"""The most that can be spent with no rule tripping: a spender who takes all the room that the meters show."""

import heapq
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from spend_watchdog.core.charges import Charge, Entry
from spend_watchdog.core.meters import ChargeMeter, meter_for
from spend_watchdog.core.rules import EVERYTHING, Rule
from spend_watchdog.core.units import DAY, HOUR, MINUTE
from spend_watchdog.simulate.cases import Case, longest_wait
from spend_watchdog.simulate.feeds import START

MONTH = 31 * DAY

# Months of 31 days that begin on each day of the week, since some touch six weeks.
_MONTHS = [
    datetime(year, month, 1, tzinfo=UTC).timestamp()
    for year, month in ((2024, 1), (2024, 10), (2024, 5), (2024, 8), (2024, 3), (2025, 3), (2024, 12))
]


class Ceilings(NamedTuple):
    hour: int
    hour_over_midnight: int
    month: int
    scope: str  # What the figures are limited to, such as "for each key".


def ceilings(case: Case) -> Ceilings | None:
    """None if no rule limits dollars. Tokens and calls can cost any amount."""
    counting = (_as_seen(rule, case) for rule in case.rules.values() if rule.measure in ("spend", "rate"))
    rules = [rule for rule in counting if rule]
    if not rules:
        return None
    # Another key or project gets past a rule with `each` or `where`.
    rules = [rule for rule in rules if not rule.each and not rule.where] or rules
    months = _MONTHS if any(rule.per and rule.per.unit == "week" for rule in rules) else _MONTHS[:1]
    scope = [f"for each {rule.each}" for rule in rules if rule.each]
    scope += [f"where {label} is {case.labels[label]}" for rule in rules for label in rule.where]
    return Ceilings(
        hour=_most(rules, START, HOUR, grain=10),
        hour_over_midnight=_most(rules, START - 30 * MINUTE, HOUR, grain=10),
        month=max(_most(rules, start, MONTH, grain=HOUR) for start in months),
        scope=", ".join(dict.fromkeys(scope)),
    )


def _as_seen(rule: Rule, case: Case) -> Rule | None:
    """Data later than `lag` shortens a window, and polls far apart let bursts fall between them."""
    if not rule.within:
        return rule
    source = case.sources[rule.sources[0]]
    if longest_wait(source) > rule.within + rule.lag:
        return None
    return replace(rule, within=rule.within - max(0, source.delay - rule.lag))


def _most(rules: list[Rule], start: float, length: float, grain: float) -> int:
    """Spending as early as possible is never worse, since old spend leaves every window first."""
    made = (meter_for(_coarse(rule, grain), {}, {}) for rule in rules)
    meters = [meter for meter in made if isinstance(meter, ChargeMeter)]
    moments, spent, last = [start], 0, None
    while moments and (now := heapq.heappop(moments)) < start + length:
        if now == last:
            continue
        last = now
        room = min(meter.rule.limit - meter.spent(EVERYTHING, now) for meter in meters)
        spent += room
        for meter in meters:
            rule = meter.rule
            meter.add(EVERYTHING, Entry(Charge("", now, now, room), 0), 1)
            if rule.per:
                heapq.heappush(moments, rule.per.around(now)[1])
            elif rule.within and room:
                heapq.heappush(moments, now + rule.within)
                meter.verdicts(now)  # Lets it forget old windows.
    return spent


def _coarse(rule: Rule, grain: float) -> Rule:
    """A rate, or a window shorter than `grain`, as its share of `grain`: few steps, and nearly the same answer."""
    window = HOUR if rule.measure == "rate" else rule.within
    if window and (rule.measure == "rate" or window < grain):
        return replace(rule, measure="spend", limit=round(rule.limit * grain / window), within=grain, lag=0)
    return replace(rule, lag=0)
