"""Plays a scenario through the real engine, with stand-ins for its sources and targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from math import inf
from pathlib import Path
from typing import NamedTuple

from pydantic import InstanceOf

from spend_watchdog.config.settings import Config, ModelPrice, SourceSettings, TargetSettings
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.meters import ChargeMeter
from spend_watchdog.core.ports import Found, Outcome, Poll, Reading, Resource, Source, Sweep, Target
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import Hold, Incident
from spend_watchdog.core.units import DAY, HOUR, quantity
from spend_watchdog.engine.engine import Engine
from spend_watchdog.simulate.cases import Case, cases_of
from spend_watchdog.simulate.feeds import START, Feed, Gateway, Polled
from spend_watchdog.simulate.scenario import Scenario
from spend_watchdog.simulate.skipping import earliest_trip
from spend_watchdog.simulate.spending import Block, Flow, Spending, capped, planned, total
from spend_watchdog.simulate.virtual_time import VirtualRuntime
from spend_watchdog.store.store import Store

# Work is counted in flows looked at, not in seconds, so that every machine gives the same answer.
MOST_WORK = 3_000_000
_WORK_OF_A_STEP = 50


class TooFine(Refusal):
    def __init__(self) -> None:
        super().__init__("a scenario takes too many steps with these rules. Make it shorter, or its parts fewer")


class Event(NamedTuple):
    time: float
    text: str


@dataclass
class Result:
    plan: list[Flow]
    flows: list[Flow] = field(default_factory=list)
    timeline: list[Event] = field(default_factory=list)
    rule: str | None = None  # The one that first stopped the spend; failing that, the first that tripped.
    stopped_at: float | None = None
    restarts: int = 0

    @property
    def loss(self) -> int:
        return round(total(self.flows))

    @property
    def unguarded_loss(self) -> int:
        return round(total(self.plan))


class _Slowed(NamedTuple):
    """A rolling rule with no `stop` has refused a call. From then on it lets as much through in every window."""

    rule: str
    since: float
    hourly: float


def worst(config: Config, scenario: Scenario) -> tuple[Case, Result]:
    """The scenario where this config guards it least."""
    played = ((case, play(case)) for case in cases_of(config, scenario))
    return max(played, key=lambda pair: pair[1].loss)


def play(case: Case, *, skip: bool = True, work: int = MOST_WORK) -> Result:
    """With `skip` False, every poll is made: the same answer, slowly."""
    plan = list(planned(case))
    if not case.rules:
        return Result(plan, plan)
    slowed: list[_Slowed] = []
    while True:
        run = _Run(case, plan, slowed, skip)
        try:
            if not (more := run.play(work)):
                return run.result
        finally:
            run.engine.context.store.db.close()
        slowed.append(more)


class _Run:
    def __init__(self, case: Case, plan: list[Flow], slowed: list[_Slowed], skip: bool) -> None:
        self.result = Result(plan)
        rules = dict(case.rules)
        for rule, since, hourly in slowed:
            del rules[rule]
            plan = list(capped(plan, since, hourly))
            self.result.rule = self.result.rule or rule
            passing = quantity("rate", round(hourly))
            self.tell(since, f"{rule} refuses calls but has no stop, so an agent that retries still spends {passing}")
        self.case = case = replace(case, rules=rules)
        self.spending = Spending(plan)
        self.now = 0.0
        self._skip = skip
        self._runtime = VirtualRuntime(START)
        self.engine = Engine(self._config(), Store.open(None, writable=False), self._runtime)
        self.engine.load()
        self._feeds: dict[str, Feed] = {
            name: (Gateway if source.admits_calls else Polled)(name, case, self.spending, self.engine)
            for name, source in case.sources.items()
        }
        self._gateway = next((feed for feed in self._feeds.values() if isinstance(feed, Gateway)), None)
        self._tripped: set[str] = set()
        self._last_told = 0

    def play(self, work: int) -> _Slowed | None:
        sources, rules = self.case.sources.values(), self.case.rules.values()
        reach = max(source.delay + source.every for source in sources) + max([0, *(rule.within or 0 for rule in rules)])
        while self.now < self.case.scenario.length:
            work -= _WORK_OF_A_STEP + len(self.spending.flows)
            if work < 0:
                raise TooFine
            self._runtime.skip_to(self.now)
            for feed in self._feeds.values():
                feed.report(self.now)
            self._step()
            if slowed := self._call():
                return slowed
            self.spending.set_aside(self.now - reach)
            self.now = self._next_moment()
        self.result.flows = [*self.spending.past, *self.spending.flows]
        self.result.timeline.sort(key=lambda event: event.time)
        return None

    def tell(self, time: float, text: str) -> None:
        self.result.timeline.append(Event(time, text))

    def stop(self, name: str, rule: str) -> None:
        target = self.case.targets[name]
        since = self.now + target.grace
        if self._gateway and self._gateway.next_call < inf:
            since = max(since, self._gateway.next_call)  # A call that it has let through is paid for.
        self.spending.block(name, Block(target.ends, since, target.every), self.now)
        if since < self.case.scenario.length:
            self.tell(since, f"target {name} {target.does}")
            if target.stops_spend:
                self._note_stop(rule, since)

    def lift(self, target: str) -> None:
        self.spending.lift(target, self.now)
        self.tell(self.now, f"target {target} is resumed")

    def _note_stop(self, rule: str, since: float) -> None:
        if self.result.stopped_at is None or since < self.result.stopped_at:
            self.result.rule, self.result.stopped_at = rule, since

    def _step(self) -> None:
        self._runtime.run_for(0, self._step_and_note_trips)

    def _step_and_note_trips(self) -> None:
        self.engine.step()
        for incident in self.engine.context.state.incidents:
            if incident.id > self._last_told:
                self._last_told = incident.id
                self._note_trip(incident)

    def _note_trip(self, incident: Incident) -> None:
        rule = self.case.rules[incident.rule]
        if self._has_effect(rule):
            self.result.restarts += rule.name in self._tripped and rule.each != "instance"
            self.tell(self.now, incident.headline)
        elif rule.name not in self._tripped:
            why = "its targets cannot end this spend" if rule.stop else "it only alerts"
            why = "it is in dry-run" if rule.mode == "dry-run" else why
            self.tell(self.now, f"{incident.headline}; {why}")
        self._tripped.add(rule.name)
        self.result.rule = self.result.rule or rule.name

    def _call(self) -> _Slowed | None:
        """Make the call that is due, if there is a gateway. An agent that was refused tries again each midnight."""
        if self.now % DAY == 0:
            self.spending.lift(None, self.now)
        if (gateway := self._gateway) and (asked := gateway.ask(self.now)):
            ticket, answers = asked
            self._step()
            if answers != [None]:
                return self._refused(gateway)
            gateway.settle(ticket)
            self._step()
        return None

    def _refused(self, gateway: Gateway) -> _Slowed | None:
        context = self.engine.context
        incidents = [i for i in context.state.incidents if gateway.name in self.case.rules[i.rule].sources]
        # The one whose refusal lasts longest: a held stop, then a period, then the latest to refuse.
        incident = max(incidents, key=lambda i: (i.holds_something, bool(i.refusal and i.period), i.refusal or (0, 0)))
        meter = context.totals.meters[incident.rule]
        assert isinstance(meter, ChargeMeter)
        rule, passed = meter.rule, meter.spent(incident.group, START + self.now)
        if rule.within and passed and not incident.holds_something:
            spent = passed / self.case.scenario.per_micro(rule.measure)
            return _Slowed(rule.name, self.now, spent * HOUR / rule.within)
        self.spending.block(None, Block(("calls",), self.now), self.now)
        self._note_stop(rule.name, self.now)
        return None

    def _next_moment(self) -> float:
        """The next at which the rate may change, a stop may be lifted, or a rule may trip."""
        context = self.engine.context
        moments = [flow.start for flow in self.spending.flows if flow.start > self.now]
        if context.state.incidents or self.spending.blocks:
            moments.append((self.now // DAY + 1) * DAY)
        for incident in context.state.incidents:
            if (after := self.case.rules[incident.rule].resume_after) and incident.holds_something:
                moments.append(max(self.now + 1, incident.opened - START + after))
        held = {incident.rule for incident in context.state.incidents if incident.holds_something}
        for name, rule in self.case.rules.items():
            feed = self._feeds[rule.sources[0]]
            if not self._skip:
                moments.append(feed.next_report(self.now))
            elif name in held:
                moments += [feed.next_call] if isinstance(feed, Gateway) else []
            elif name not in self._tripped or self._has_effect(rule):
                earliest = earliest_trip(context.totals.meters[name], feed, self.spending.flows, self.case, self.now)
                moments += [feed.next_report(earliest)] if earliest < inf else []
        return min(moments, default=inf)

    def _has_effect(self, rule: Rule) -> bool:
        refuses = self.case.sources[rule.sources[0]].admits_calls
        return rule.mode != "dry-run" and (refuses or any(self.case.targets[name].ends for name in rule.stop))

    def _config(self) -> Config:
        case, call = self.case, self.case.scenario.call
        price = ModelPrice.model_construct(input=Decimal(call.spend) / call.tokens, output=Decimal(0))
        return Config(
            path=None,
            state_dir=Path(),
            sources={
                name: _StandInSource.model_construct(type=source.type, every=source.every, lag=source.lag)
                for name, source in case.sources.items()
            },
            targets={
                name: _StandInTarget.model_construct(type="stand-in", every=target.every, target=_Switch(self, name))
                for name, target in case.targets.items()
            },
            rules={name: replace(rule, alert=(), warn_at=()) for name, rule in case.rules.items()},
            prices={case.labels.get("model", ""): price},
        )


class _Fed(Source):
    def read(self, poll: Poll) -> Reading:
        raise AssertionError("a feed files the readings, so that polls can be skipped")


class _Switch(Target):
    def __init__(self, run: _Run, name: str) -> None:
        self._run = run
        self._name = name

    def find(self, sweep: Sweep) -> Found:
        resource = Resource(self._name, self._name, running=self._name not in self._run.spending.blocks)
        return Found([resource] if self._run.case.targets[self._name].ends else [])

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        sweep.hold([(resource, {}) for resource in resources])
        incidents = self._run.engine.context.state.incidents
        self._run.stop(self._name, next(incident.rule for incident in incidents if self._name in incident.stops))
        return Outcome([self._name])

    def undo(self, hold: Hold) -> None:
        self._run.lift(self._name)


class _StandInSource(SourceSettings):
    def build(self, config: Config) -> Source:
        return _Fed()


class _StandInTarget(TargetSettings):
    target: InstanceOf[Target]

    def build(self, config: Config) -> Target:
        return self.target
