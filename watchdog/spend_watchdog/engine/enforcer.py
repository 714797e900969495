"""The one place that does harm: it sweeps the targets of open incidents.

The first stop, a retry, recovery from a crash and the stop of a respawn are all the same sweep.
"""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Event

from spend_watchdog.core import stops
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.state import Incident, Stop
from spend_watchdog.core.text import listed, safe
from spend_watchdog.engine import messages
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.undo import Undo

_RETRY_AFTER = 5
_MOST_AT_ONCE = 64  # Sweeps of one target. Each takes a thread, and thousands of keys may trip together.


@dataclass
class _Lane:
    """A target, or under `each` one value of it. Incidents that share a lane share its sweeps."""

    target: str
    each: str | None
    only: str | None
    dry_run: bool
    incidents: list[Incident] = field(default_factory=list)  # The open ones that need it.
    due: float = 0
    newest_swept: int = 0  # The highest id among the incidents of its latest sweep.
    newest_recorded: int = 0  # The same, of its latest result.
    cancel: Event | None = None  # Present while a sweep is under way.
    first: bool = True  # That sweep is the first for one of its incidents.
    last_found: object = None  # What the latest sweep found, if it had nothing to do.

    @property
    def has_new_incident(self) -> bool:
        return self.incidents[-1].id > self.newest_swept


class Enforcer:
    def __init__(self, context: Context) -> None:
        self._context = context
        config = context.config
        self.targets: dict[str, Target] = {name: target.build(config) for name, target in config.targets.items()}
        self.undo = Undo(context, self.targets)
        self._lanes: dict[tuple[str, str | None, str | None, bool], _Lane] = {}
        self._under_way: list[_Lane] = []
        self._seen: tuple[int, int] | None = None  # How the incidents stood when the lanes were laid out.
        self._due = 0.0  # When a lane next needs a look.

    @property
    def settled(self) -> bool:
        """Whether all that follows from closing an incident has been done, or tried."""
        return self.undo.settled and not any(lane.cancel and lane.cancel.is_set() for lane in self._under_way)

    def follow_rules(self) -> None:
        """Give the incidents of an earlier run the targets that their rules have now."""
        for incident in self._context.incidents:
            if rule := self._context.config.rules.get(incident.rule):
                incident.stops = {name: incident.stops.get(name, Stop()) for name in rule.stop}
            for name in incident.stops.keys() - self.targets.keys():
                incident.stops[name].state = "failed"
                incident.stops[name].problems = ["this target is no longer in the config"]
        self._context.store.touch()

    def sweep(self) -> None:
        state, now = self._context.state, self._context.runtime.monotonic()
        if self._seen != (standing := (state.last_incident, len(state.incidents))):
            self._seen, self._due = standing, now
            self._lay_out_lanes()
        if now < self._due:
            return
        busy = Counter(lane.target for lane in self._under_way)
        waiting = [lane for lane in self._lanes.values() if lane.cancel is None and lane.incidents]
        for lane in sorted((lane for lane in waiting if lane.due <= now), key=lambda lane: lane.due):
            if busy[lane.target] < _MOST_AT_ONCE and not self.undo.is_undoing(self._type(lane)):
                busy[lane.target] += 1
                self._begin(lane)
        self._due = min((lane.due for lane in waiting), default=float("inf"))

    def release(self) -> None:
        # A cancelled sweep may yet change a resource, and an incident's first sweep may claim it.
        lanes = (lane for lane in self._under_way if lane.first or (lane.cancel and lane.cancel.is_set()))
        self.undo.release(busy={self._type(lane) for lane in lanes})

    def cancel(self) -> None:
        """Tell the sweeps under way to do no more harm."""
        for lane in self._under_way:
            if lane.cancel:
                lane.cancel.set()

    def _type(self, lane: _Lane) -> str:
        return self._context.config.targets[lane.target].type

    def _lay_out_lanes(self) -> None:
        for lane in self._lanes.values():
            lane.incidents = []
        for incident in self._context.incidents:
            dry_run = self._context.config.is_dry_run(incident.rule)
            for name in filter(self.targets.__contains__, incident.stops):
                narrowed = incident.each is not None and self.targets[name].narrows(incident.each)
                key = name, incident.each if narrowed else None, incident.group if narrowed else None, dry_run
                if key not in self._lanes:
                    self._lanes[key] = _Lane(*key)
                self._lanes[key].incidents.append(incident)
        for key, lane in list(self._lanes.items()):
            if lane.incidents:
                lane.due = 0 if lane.has_new_incident else lane.due
            elif lane.cancel:
                lane.cancel.set()
            else:
                del self._lanes[key]

    def _begin(self, lane: _Lane) -> None:
        context, target, incidents = self._context, self.targets[lane.target], lane.incidents
        lane.first, lane.newest_swept, lane.cancel = lane.has_new_incident, incidents[-1].id, Event()
        lane.due = context.runtime.monotonic() + context.config.targets[lane.target].every
        self._under_way.append(lane)
        own = [incident.stops[lane.target] for incident in incidents]  # A reload may rename it under the sweep.
        states, last, post = {stop.state for stop in own}, incidents[-1], context.runtime.post
        sweep = Sweep(
            each=lane.each,
            only=lane.only,
            labels=dict(last.labels),
            source=last.source,
            dry_run=lane.dry_run,
            first=states == {"stopping"},
            succeeded=states == {"stopped"},
            about={"incident": str(last.id), "rule": last.rule, "each": last.group, "headline": last.headline},
            holds=dict(context.state.holds),
            hold=lambda changes: post(partial(self.undo.add, lane.target, incidents, changes), 1),
            advise=lambda hints: post(partial(self._advise, own, hints), 1),
            cancelled=lane.cancel,
            key_ids=context.key_ids(),
            pursued=frozenset(id for stop in own for id in stop.pursued),
            shares=self._shares(last, target.narrows_by) if target.narrows_by and lane.first and not lane.each else {},
        )

        def work() -> tuple[Found, Outcome]:
            found = target.find(sweep)
            running = [resource for resource in found.resources if resource.running]
            if lane.dry_run or sweep.cancelled.is_set():
                return found, Outcome()
            if running or sweep.pursued:
                post(partial(self._pursue, own, running))
            return found, target.stop(running, sweep) if running else Outcome()

        context.runtime.start(
            f"target {lane.target}", work, partial(self._swept, lane, incidents, sweep), target.deadline
        )

    def _shares(self, incident: Incident, label: str) -> Counter[str]:
        shares: Counter[str] = Counter()
        if incident.cause == "limit" and incident.rule in self._context.config.rules:
            with suppress(sqlite3.Error):  # The stop matters more than its order.
                for labels, amount in self._context.totals.shares(incident).items():
                    shares[dict(labels).get(label, "")] += amount
        return shares

    def _pursue(self, own: list[Stop], resources: list[Resource]) -> None:
        ids = [resource.id for resource in resources]
        for stop in own:
            stop.pursued = ids
        self._context.store.touch()

    def _advise(self, own: list[Stop], hints: Sequence[str]) -> None:
        for stop in own:
            stops.advised(stop, hints)
        self._context.store.touch()

    def _swept(
        self, lane: _Lane, incidents: list[Incident], sweep: Sweep, result: tuple[Found, Outcome] | Failure
    ) -> None:
        assert lane.cancel
        lane.cancel.set()  # If it passed its deadline, it is still out there.
        lane.cancel = None
        self._under_way = [other for other in self._under_way if other is not lane]
        found, outcome = (Found(problems=[str(result)]), Outcome()) if isinstance(result, Failure) else result
        if found.problems or outcome.survivors:
            lane.due = min(lane.due, self._context.runtime.monotonic() + _RETRY_AFTER)
        if lane.incidents and lane.has_new_incident:
            lane.due = 0
        self._due = 0
        # Most sweeps only confirm that all is still down.
        seen = [(resource.id, resource.running) for resource in found.resources], found.problems, found.notes
        before, lane.last_found = lane.last_found, seen if outcome == Outcome() else None
        earlier = next((incident for incident in incidents if incident.stops[lane.target].count), None)
        if lane.last_found is not None and lane.last_found == before:
            incidents = [incident for incident in incidents if incident.id > lane.newest_recorded]
        if incidents:
            lane.newest_recorded = incidents[-1].id
            self._record(lane, incidents, found, outcome, stops.revived(sweep, found, outcome), earlier)

    def _record(
        self,
        lane: _Lane,
        incidents: list[Incident],
        found: Found,
        outcome: Outcome,
        revived: list[str],
        earlier: Incident | None,
    ) -> None:
        """`earlier` is an incident for which this target has stopped something before."""
        context, name, target = self._context, lane.target, self.targets[lane.target]
        self.undo.drop(outcome.untouched)
        self.undo.claim(found.resources, [incident for incident in incidents if not incident.dry_run])
        stopped = safe(listed(outcome.stopped, 50), 4000)
        for incident in incidents:
            stop, note = incident.stops[name], partial(context.incidents.note, incident.id, target=name)
            first, problems, summary = stop.state == "stopping", stop.problems, stop.summary
            if (title := found.names.get(incident.group)) and (rule := context.config.rules.get(incident.rule)):
                self._learn_name(incident, rule.sources[0], title)
            if lane.dry_run:
                stops.rehearsed(stop, target, found)
            else:
                stops.enforced(stop, target, found, outcome, revived)
                if earlier and not stop.summary:
                    stop.summary = f"already held for rule {earlier.rule}"
            if stopped:
                note(target.verbs[1], stopped)
            elif (first and not stop.problems) or stop.summary != summary:
                names = f" ({listed(stop.names, 20, stop.count)})" if stop.names else ""
                note("dry-run" if lane.dry_run else "swept", stop.summary + names or "found nothing to stop")
            if stop.problems and stop.problems != problems:
                note("failed", "; ".join(stop.problems))
        context.store.touch()

    def _learn_name(self, incident: Incident, source: str, name: str) -> None:
        """For a source that reports only ids. The target's first look comes before the alert, so that gets the name."""
        names = self._context.names()
        unnamed = messages.for_group(incident.each, incident.group, names)
        names.learn(source, {incident.group: name})
        incident.headline = incident.headline.replace(
            unnamed, messages.for_group(incident.each, incident.group, names), 1
        )
