"""The one place that does harm: it sweeps the targets of open incidents.

The first stop, a retry, recovery from a crash and the stop of a respawn are all the same sweep.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import Event

from spend_watchdog.core import stops
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.state import Incident, Stop
from spend_watchdog.core.text import listed, safe
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.undo import Undo

_RETRY_AFTER = 5

_Key = tuple[str, str | None]


@dataclass
class _Lane:
    """A target, or under `each` one value of it. Incidents that share a lane share its sweeps."""

    target: str
    only: str | None
    due: float = 0
    incidents: list[Incident] = field(default_factory=list)  # Those of the latest sweep.
    cancel: Event | None = None  # Present while a sweep is under way.
    fresh: bool = True  # That sweep is the first for one of its incidents.


class Enforcer:
    def __init__(self, context: Context) -> None:
        self._context = context
        config = context.config
        self.targets: dict[str, Target] = {name: target.build(config) for name, target in config.targets.items()}
        self.holds = Undo(context, self.targets)
        self._lanes: dict[_Key, _Lane] = {}

    @property
    def settled(self) -> bool:
        """Whether all that follows from closing an incident has been done, or tried."""
        return self.holds.settled and not any(lane.cancel and lane.cancel.is_set() for lane in self._lanes.values())

    def sweep(self) -> None:
        wanted = self._wanted()
        for key, lane in list(self._lanes.items()):
            if key not in wanted:
                if lane.cancel:
                    lane.cancel.set()
                else:
                    del self._lanes[key]
        now = self._context.runtime.monotonic()
        for key, incidents in wanted.items():
            lane = self._lanes.setdefault(key, _Lane(*key))
            fresh = not {i.id for i in incidents} <= {i.id for i in lane.incidents}
            if lane.cancel is None and (fresh or now >= lane.due) and not self.holds.undoing(self._type(lane)):
                lane.fresh = fresh
                self._begin(lane, incidents)

    def release(self) -> None:
        # A cancelled sweep may yet change a thing, and a fresh one may claim it.
        lanes = (lane for lane in self._lanes.values() if lane.cancel and (lane.fresh or lane.cancel.is_set()))
        self.holds.release(busy={self._type(lane) for lane in lanes})

    def cancel(self) -> None:
        """Tell the sweeps under way to do no more harm."""
        for lane in self._lanes.values():
            if lane.cancel:
                lane.cancel.set()

    def _type(self, lane: _Lane) -> str:
        return self._context.config.targets[lane.target].type

    def _wanted(self) -> dict[_Key, list[Incident]]:
        wanted: dict[_Key, list[Incident]] = {}
        for incident in self._context.state.incidents:
            for name, stop in incident.stops.items():
                if name in self.targets:
                    narrowed = incident.each is not None and incident.each == self.targets[name].narrows_by
                    wanted.setdefault((name, incident.group if narrowed else None), []).append(incident)
                else:
                    stop.state, stop.problems = "failed", ["this target is no longer in the config"]
        return wanted

    def _begin(self, lane: _Lane, incidents: list[Incident]) -> None:
        context, target = self._context, self.targets[lane.target]
        lane.incidents, lane.cancel = incidents, Event()
        lane.due = context.runtime.monotonic() + context.config.targets[lane.target].every
        own = [incident.stops[lane.target] for incident in incidents]  # A reload may rename it under the sweep.
        states = [stop.state for stop in own]
        last = incidents[-1]
        sweep = Sweep(
            only=lane.only,
            first=all(state == "stopping" for state in states),
            succeeded=all(state == "stopped" for state in states),
            about={"incident": str(last.id), "rule": last.rule, "each": last.group, "headline": last.headline},
            holds=dict(context.state.holds),
            hold=lambda changes: context.runtime.post(partial(self.holds.add, lane.target, incidents, changes), 1),
            advise=lambda hints: context.runtime.post(partial(self._advise, own, hints), 1),
            cancelled=lane.cancel,
            key_ids=context.key_ids(),
            pursued=frozenset(id for stop in own for id in stop.pursued),
        )

        def pursue(resources: list[Resource]) -> None:
            for stop in own:
                stop.pursued = [resource.id for resource in resources]

        def work() -> tuple[Found, Outcome]:
            found = target.find(sweep)
            running = [resource for resource in found.resources if resource.running]
            if context.config.dry_run or sweep.cancelled.is_set():
                return found, Outcome()
            if running or sweep.pursued:
                context.runtime.post(partial(pursue, running))
            return found, target.stop(running, sweep) if running else Outcome()

        context.runtime.start(f"target {lane.target}", work, partial(self._swept, lane), target.deadline)

    def _advise(self, own: list[Stop], hints: Sequence[str]) -> None:
        for stop in own:
            stops.advised(stop, hints)
        self._context.store.save()

    def _swept(self, lane: _Lane, result: tuple[Found, Outcome] | Failure) -> None:
        assert lane.cancel
        lane.cancel.set()  # If it passed its deadline, it is still out there.
        lane.cancel = None
        found, outcome = (Found(problems=[str(result)]), Outcome()) if isinstance(result, Failure) else result
        self.holds.drop(outcome.untouched)
        self.holds.claim(found.resources, [incident for incident in lane.incidents if not incident.dry_run])
        for incident in lane.incidents:
            self._record(lane, incident, found, outcome)
        if found.problems or outcome.survivors:
            lane.due = min(lane.due, self._context.runtime.monotonic() + _RETRY_AFTER)

    def _record(self, lane: _Lane, incident: Incident, found: Found, outcome: Outcome) -> None:
        context, target, stop = self._context, self.targets[lane.target], incident.stops[lane.target]
        first, problems, summary = stop.state == "stopping", stop.problems, stop.summary
        if (name := found.names.get(incident.group)) and (rule := context.config.rules.get(incident.rule)):
            context.store.health[rule.sources[0]].names[incident.group] = safe(name, 60)
        if context.config.dry_run:
            stops.rehearsed(stop, target, found)
        else:
            stops.enforced(stop, target, found, outcome)
            earlier = next((other for other in lane.incidents if other.stops[lane.target].count), None)
            if earlier and not stop.summary:
                stop.summary = f"already held for rule {earlier.rule}"
        if outcome.stopped:
            context.journal(incident.id, target.verbs[1], safe(listed(outcome.stopped, 50), 4000), lane.target)
        elif (first and not stop.problems) or stop.summary != summary:
            event = "dry-run" if context.config.dry_run else "swept"
            names = f" ({listed(stop.names, 20, stop.count)})" if stop.names else ""
            context.journal(incident.id, event, stop.summary + names or "found nothing to stop", lane.target)
        if stop.problems and stop.problems != problems:
            context.journal(incident.id, "failed", "; ".join(stop.problems), lane.target)
