"""Finds the rules that look healthy but see less than they seem to: a `where` that fits nothing, a young source."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache

from spend_watchdog.core.ports import HAS_HISTORY
from spend_watchdog.core.rules import WHOLE_RUN, Rule, spelling
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import HOUR, iso
from spend_watchdog.engine.context import Context

_NEAR_MISS = 0.85  # How alike two values must be for one to pass as a slip for the other.


def warnings(context: Context) -> Iterator[str]:
    for meter in context.totals.meters.values():
        yield from (f"rule {meter.rule.name}: {text}" for text in _unmatched(context, meter.rule))
        yield from (f"rule {meter.rule.name} {text}" for text in _uncovered(context, meter.rule))


def counts_nothing(context: Context, rule: Rule) -> bool:
    """Whether the rule's sources have reported spend, and its `where` leaves all of it out."""
    values = [context.totals.label_values[source] for source in rule.sources]
    return any(each.has_spend for each in values) and not any(each.has_matched(rule) for each in values)


def _unmatched(context: Context, rule: Rule) -> Iterator[str]:
    slips = list(_slips(context, rule))
    if not slips and counts_nothing(context, rule):
        absent = [label for label in rule.where if not _values(context, rule, label)]
        why = f"none of it has a {listed(absent)}" if absent else "its values never occur together"
        slips.append(f"where matches none of the spend so far: {why}")
    yield from slips


def _slips(context: Context, rule: Rule) -> Iterator[str]:
    for label, wanted in rule.wanted.items():
        values = _values(context, rule, label)
        others = values - wanted
        for value in sorted(context.config.rules[rule.name].where[label]) if others else ():
            if spelling(value) in values or any(value in ids for ids in context.key_ids().values()):
                continue
            # In a list that matches otherwise, a value with no spend yet is usual. Only a likely slip is worth a word.
            if nearest := _nearest(value, others, _NEAR_MISS if values & wanted else 0):
                yield f'where {label} "{value}" matches none of the spend so far. The nearest value is "{nearest}"'


def _uncovered(context: Context, rule: Rule) -> Iterator[str]:
    window_began = rule.reaches_back_to(context.runtime.now() + rule.lag)
    for name in rule.sources:
        health = context.store.health.get(name)
        if health and health.last_read is None and health.error:
            yield f"does not count source {name}, which has never been read"
        has_history = context.config.sources[name].has_history or context.store.ledger.memo(name).get(HAS_HISTORY)
        if has_history or rule.within == WHOLE_RUN:
            continue
        if health and health.first_read and health.first_read - window_began > HOUR:
            yield (
                f"covers only part of its window: source {name} has no history, so what was spent there "
                f"before {iso(health.first_read)} is not counted"
            )


def _values(context: Context, rule: Rule, label: str) -> frozenset[str]:
    return frozenset().union(*(context.totals.label_values[source].seen[label] for source in rule.sources))


@lru_cache(maxsize=256)
def _nearest(value: str, others: frozenset[str], cutoff: float) -> str | None:
    by_case = {other.casefold(): other for other in sorted(others)}
    return next((by_case[match] for match in get_close_matches(value.casefold(), by_case, 1, cutoff)), None)
