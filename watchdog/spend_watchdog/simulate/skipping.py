"""How long a rule surely stays under its limit. This only saves polls: every verdict is the engine's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import ceil, inf

from spend_watchdog.core.meters import Meter
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import HOUR
from spend_watchdog.simulate.cases import Case
from spend_watchdog.simulate.feeds import START, Feed, Gateway
from spend_watchdog.simulate.spending import Flow

_WINDOW_STEP = 1 / 600  # A rolling window slides by at most this much of itself.


def earliest_trip(meter: Meter, feed: Feed, flows: Sequence[Flow], case: Case, now: float) -> float:
    """No later than the rule could trip, if no other flow starts. Infinity if it cannot."""
    rule = meter.rule
    begun = [flow for flow in flows if flow.start <= now]
    if rule.measure == "rate":
        return now if any(flow.start >= feed.polled for flow in begun) else inf
    seen = feed.polled - feed.source.delay
    one_call = case.scenario.call.spend * case.scenario.per_micro(rule.measure)
    reserved = one_call if isinstance(feed, Gateway) else 0
    values: defaultdict[str, int] = defaultdict(int)
    for verdict in meter.verdicts(START + now):
        if not (verdict.late and verdict.crossed):
            values[verdict.group] = max(values[verdict.group], verdict.value)
    in_reach = _paces(rule, case, (flow for flow in begun if flow.end > seen - (rule.within or 0)))
    steady_for = seen - max((flow.start for flow in begun), default=0)
    earliest = inf
    for group, pace in _paces(rule, case, (flow for flow in begun if flow.end > seen)).items():
        room = rule.limit - values[group] - reserved - 1
        if rule.within and room >= -reserved:
            if _fullest(rule, feed, in_reach[group], one_call) < rule.limit - 0.5:
                continue
            # A hair under the limit, where rounding decides: what two whole windows have not shown, no later one will.
            if steady_for > 2 * (rule.within + feed.source.every + one_call / pace):
                continue
        if rule.measure == "repeats":
            return now  # Only a call that is put to the gateway has a turn.
        earliest = min(earliest, feed.polled + room / pace)
    # Less one poll, so that the call is filed at its own time and not spread over the wait.
    return max(earliest, feed.next_call - feed.source.every) if rule.measure == "calls" else earliest


def _paces(rule: Rule, case: Case, flows: Iterable[Flow]) -> dict[str, float]:
    """By group, the most that these flows add in a second, in the rule's measure."""
    paces: defaultdict[str, list[float]] = defaultdict(list)
    for flow in flows:
        paces[rule.group_of(flow.labels) or ""].append(flow.hourly / HOUR * case.scenario.per_micro(rule.measure))
    return {group: sum(each) if case.provider == "ec2" else max(each) for group, each in paces.items()}


def _fullest(rule: Rule, feed: Feed, pace: float, one_call: float) -> float:
    """The most that a window can show at this pace. Of data later than `lag`, it shows only a part."""
    assert rule.within
    unseen = max(0, feed.source.delay - rule.lag - rule.within * _WINDOW_STEP)
    amount = pace * max(0, rule.within - unseen)
    is_whole = isinstance(feed, Gateway) or rule.measure == "calls"
    return ceil(amount / one_call) * one_call if is_whole else amount
