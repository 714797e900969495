"""The money that leaves: a scenario's plan, less what stops have cut from it.

Times are seconds from the scenario's start, and amounts are micro-dollars.
"""

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from spend_watchdog.config.traits import Activity
from spend_watchdog.core.charges import Labels, labels
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.simulate.cases import Case

_LEAST_BILLED = MINUTE  # For an instance.


class Flow(NamedTuple):
    """Spend at an even rate."""

    start: float
    end: float
    hourly: float
    labels: Labels

    def until(self, time: float) -> float:
        return self.hourly * max(0, min(time, self.end) - self.start) / HOUR


class Block(NamedTuple):
    """A stop that holds from `since`."""

    ends: tuple[Activity, ...]
    since: float
    sweep: float = 0

    def end_of(self, flow: Flow) -> float:
        if "calls" in self.ends:
            return self.since
        if flow.start > self.since and "launches" in self.ends:
            return flow.start
        if "instances" not in self.ends:
            return inf
        # At worst, a launch comes just after a sweep.
        swept = self.since if flow.start <= self.since else flow.start + self.sweep
        return max(swept, flow.start + _LEAST_BILLED)


def planned(case: Case) -> Iterator[Flow]:
    """In the order of their starts. Only instances overlap."""
    singly = any(rule.each == "instance" for rule in case.rules.values())
    start, launched = 0.0, 0
    for phase in case.scenario.phases:
        parts = phase.instances if singly else 1
        for launch in range(phase.launches):
            for _ in range(parts):
                launched += 1
                tags = {"instance": f"i-{launched}", **case.labels} if singly else case.labels
                since = start + launch * (phase.again_every or 0)
                yield Flow(since, start + phase.length, phase.hourly / parts, labels(**tags))
        start += phase.length


def capped(flows: Iterable[Flow], since: float, hourly: float) -> Iterator[Flow]:
    for flow in flows:
        if flow.start < since:
            yield flow._replace(end=min(flow.end, since))
        if flow.end > since:
            yield flow._replace(start=max(flow.start, since), hourly=min(flow.hourly, hourly))


def total(flows: Iterable[Flow], time: float = inf) -> float:
    return sum(flow.until(time) for flow in flows)


class Spending:
    def __init__(self, plan: list[Flow]) -> None:
        self._plan = plan
        self.blocks: dict[str | None, Block] = {}  # By target. A gateway's refusal is under None.
        self.flows = list(plan)  # What was spent lately, and what will be unless the blocks change.
        self.past: list[Flow] = []
        self._past_total = 0.0

    def block(self, name: str | None, block: Block, now: float) -> None:
        self.blocks[name] = block
        self._replan(now)

    def lift(self, name: str | None, now: float) -> None:
        """At worst, whatever was stopped is started again at once."""
        if self.blocks.pop(name, None):
            self._replan(now)

    def spent(self, time: float) -> float:
        return self._past_total + total(self.flows, time)

    def time_of(self, amount: float) -> float:
        """When the spend goes past `amount`, if flows do not overlap."""
        rest = amount - self._past_total
        for flow in self.flows:
            if flow.until(inf) > rest + 0.01:
                return flow.start + max(0, rest) * HOUR / flow.hourly
            rest -= flow.until(inf)
        return inf

    def set_aside(self, before: float) -> None:
        """Keep `flows` short, so that a late day costs no more than an early one."""
        if old := [flow for flow in self.flows if flow.end < before]:
            self.flows = [flow for flow in self.flows if flow.end >= before]
            self.past += old
            self._past_total += total(old)

    def _replan(self, now: float) -> None:
        flows = [flow._replace(end=min(flow.end, now)) for flow in self.flows if flow.start < now]
        for flow in self._plan:
            start, end = max(flow.start, now), min([flow.end, *(block.end_of(flow) for block in self.blocks.values())])
            if start < end:
                flows.append(flow._replace(start=start, end=end))
        self.flows = flows
