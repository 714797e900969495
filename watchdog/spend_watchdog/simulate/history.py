"""`simulate --history`: the real past against each rule, as lines of text and as JSON."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from spend_watchdog.config.settings import Config
from spend_watchdog.core.names import Names
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import SourceHealth
from spend_watchdog.core.text import counted, listed
from spend_watchdog.core.units import as_number, dollars, duration, quantity
from spend_watchdog.engine import messages
from spend_watchdog.simulate import scenario
from spend_watchdog.simulate.cases import usual_scenarios
from spend_watchdog.simulate.past import Progress, read_past
from spend_watchdog.simulate.play import TooFine, worst
from spend_watchdog.simulate.replay import COLUMNS, Mark, Replay, can_replay, replay, suggestions

_HEIGHT = 6
_TRIPS_SHOWN = 5


class History:
    def __init__(self, config: Config, span: float, now: float, progress: Progress) -> None:
        self._config, self._since = config, now - span
        rules = list(filter(can_replay, config.rules.values()))
        self.pasts = {}
        for name in config.sources:
            # The first windows of the range hold spend from before it.
            if starts := [rule.reaches_back_to(self._since) for rule in rules if name in rule.sources]:
                self.pasts[name] = read_past(config, name, min(starts), now, progress)
        known = (rule for rule in rules if not self._why_unknown(rule))
        self._replays = {rule.name: replay(rule, self.pasts, self._since, now) for rule in known}
        self._suggested = suggestions(each for each in self._replays.values() if not self._unread(each.rule))
        health = {name: SourceHealth(names=past.names) for name, past in self.pasts.items()}
        self._names = Names(lambda: health, bound=list)

    def public(self) -> dict[str, Any]:
        """The documented JSON. Keys may be added to it, and never changed."""
        return {
            "history": {name: self._public(rule) for name, rule in self._config.rules.items()},
            "incomplete": [name for name, past in self.pasts.items() if past.error or past.unrecorded],
        }

    def lines(self, rule: Rule) -> Iterator[str]:
        if not (result := self._replays.get(rule.name)):
            yield f"Not replayed: {self._why_unknown(rule)}."
            return
        if unread := self._unread(rule):
            yield f"There may be more, since not all is known of {listed(unread)}. So no limit is suggested."
        if not result.peak.value:
            yield "It saw no spend."
            return
        yield from self._chart(result)
        yield f"It would have tripped {counted(len(result.trips), 'time')}:" if result.trips else "It never trips."
        yield from (f"  {self._when(rule, trip)}" for trip in result.trips[:_TRIPS_SHOWN])
        if result.trips[_TRIPS_SHOWN:]:
            yield f"  and {len(result.trips) - _TRIPS_SHOWN:,} more, the last on {self._when(rule, result.trips[-1])}"
        subscription = rule.measure == "spend" and any(self.pasts[name].subscription for name in rule.sources)
        peak = _amount(rule, result.peak.value) + (" at API prices" if subscription else "")
        yield f"Peak: {peak}, on {self._when(rule, result.peak)}."
        if result.is_coarse:
            yield "Some spend is known only in steps longer than this window, so the true peak may be higher."
        if limit := self._suggested.get(rule.name):
            yield f"Suggested limit: {_amount(rule, limit)}."
            yield from self._runaways(replace(rule, limit=limit))

    def _public(self, rule: Rule) -> dict[str, Any]:
        result, limit = self._replays.get(rule.name), self._suggested.get(rule.name)
        return {
            "trips": result and len(result.trips),
            "peak": result and as_number(rule.measure, result.peak.value),
            "suggested": limit and as_number(rule.measure, limit),
        }

    def _unread(self, rule: Rule) -> list[str]:
        return [name for name in rule.sources if self.pasts[name].error or self.pasts[name].unrecorded]

    def _why_unknown(self, rule: Rule) -> str | None:
        if not can_replay(rule):
            return f"no past is kept of {rule.measure}"
        if (unread := self._unread(rule)) and not any(self.pasts[name].charges for name in rule.sources):
            if failed := [name for name in unread if self.pasts[name].error]:
                return f"{listed(failed)} cannot be read"
            return f"the past of {listed(unread)} is known only from the daemon's records, and there are none yet"
        return None

    def _when(self, rule: Rule, mark: Mark) -> str:
        moment = datetime.fromtimestamp(mark.time, self._config.zone)
        return f"{moment:%b %d %H:%M}{messages.for_group(rule.each, mark.group, self._names)}"

    def _runaways(self, rule: Rule) -> Iterator[str]:
        """What the built-in incidents would cost with this rule alone."""
        alone = replace(self._config, rules={rule.name: rule})
        for name, incident in scenario.find(usual_scenarios(alone)).items():
            with suppress(TooFine):
                result = worst(alone, incident)[1]
                end = "is not stopped" if result.stopped_at is None else f"ends after {duration(result.stopped_at)}"
                yield f"  With that alone, the {name} runaway {end}, and costs {dollars(result.loss)}."

    def _chart(self, result: Replay) -> Iterator[str]:
        """The highest value in each part of the range. The limit is a line, with a row or more above it if crossed."""
        rule, peak = result.rule, result.peak.value
        under = _HEIGHT - 1 if peak < rule.limit else max(1, (_HEIGHT - 1) * rule.limit // (peak + 1))
        over = _HEIGHT - 1 - under
        floors = [rule.limit * row // under for row in range(under + 1)]  # What a column must reach to fill each row.
        floors += [rule.limit + (peak - rule.limit) * row // over for row in range(1, over + 1)]
        labels = {_HEIGHT - 1: quantity(rule.measure, peak), under: f"limit {quantity(rule.measure, rule.limit)}"}
        margin = max(map(len, labels.values()))
        for row, floor in reversed(list(enumerate(floors))):
            empty = "-" if row == under else " "
            marks = "".join("#" if value and value >= floor else empty for value in result.columns)
            yield f"{labels.get(row, ''):>{margin}} |{marks}".rstrip()
        start = f"{datetime.fromtimestamp(self._since, self._config.zone):%b %d %H:%M}"
        yield f"{'':{margin}}  {start}{'now':>{COLUMNS - len(start)}}"


def limit_in_words(rule: Rule, limit: int) -> str:
    """`$50.00 in 10m, for each session`."""
    window = f" per {rule.per.unit}" if rule.per else f" in {duration(rule.within)}" if rule.within else ""
    return _amount(rule, limit) + window + (f", for each {rule.each}" if rule.each else "")


def _amount(rule: Rule, amount: int) -> str:
    return quantity(rule.measure, amount) + ("" if rule.measure in ("spend", "rate") else f" {rule.measure}")
