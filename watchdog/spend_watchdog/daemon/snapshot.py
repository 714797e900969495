"""How things stand, as `status` and `check` show it."""

from dataclasses import dataclass, field
from functools import lru_cache
from heapq import nlargest
from typing import Any, Literal

from spend_watchdog.core.meters import Meter
from spend_watchdog.core.rules import EVERYTHING, Verdict
from spend_watchdog.core.state import Incident, StopState
from spend_watchdog.core.units import Measure, as_number, iso
from spend_watchdog.daemon import coverage
from spend_watchdog.engine import messages
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.engine import Engine

MOST_SHOWN = 20  # Incidents that `status` describes. It counts the rest, and its JSON lists them all.


@dataclass(frozen=True)
class SourceView:
    state: Literal["starting", "ok", "blind"]
    last_read: float | None
    error: str | None


@dataclass(frozen=True)
class RuleView:
    state: Literal["tripped", "blind", "warning", "ok"]
    measure: Measure
    value: int
    limit: int
    standing: str
    group: str = EVERYTHING  # Under `each`: whose value it is.
    unread: tuple[str, ...] = ()  # Sources whose part of the value is unknown, rather than nothing.


@dataclass
class IncidentView:
    id: int
    rule: str
    each: str | None
    opened: float
    targets: dict[str, StopState]
    headline: str = ""  # Empty, as are the details and the commands, for one that is only counted.
    details: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    acknowledged: bool = False
    words: list[list[str]] = field(default_factory=list)  # Of the commands, less what a shell needs around them.
    found_nothing: list[str] = field(default_factory=list)  # Targets that are `stopped` for want of anything to stop.


@dataclass(frozen=True)
class ChannelView:
    error: str | None
    waiting: int
    listening: bool = False  # Commands can arrive through it.


@dataclass
class Snapshot:
    running: bool
    dry_run: bool
    sources: dict[str, SourceView]
    rules: dict[str, RuleView]
    incidents: list[IncidentView]
    alerts: dict[str, ChannelView]
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # What else does not work.
    config_modified: float | None = None

    @property
    def exit_status(self) -> int:
        if self.incidents or any(rule.state == "tripped" for rule in self.rules.values()):
            return 3
        sources = any(source.error or source.state == "blind" for source in self.sources.values())
        return int(sources or bool(self.faults) or any(alert.error for alert in self.alerts.values()))

    def public(self) -> dict[str, Any]:
        """The documented JSON. Keys may be added to it, and never changed."""
        return {
            "running": self.running,
            "mode": "dry-run" if self.dry_run else "enforce",
            "sources": {
                name: {"state": s.state, "last_read": s.last_read and iso(s.last_read), "error": s.error}
                for name, s in self.sources.items()
            },
            "rules": {
                name: {"state": r.state, "value": as_number(r.measure, r.value), "limit": as_number(r.measure, r.limit)}
                for name, r in self.rules.items()
            },
            "incidents": [
                {"id": i.id, "rule": i.rule, "each": i.each, "opened": iso(i.opened), "targets": i.targets}
                | ({"found_nothing": i.found_nothing} if i.found_nothing else {})
                for i in self.incidents
            ],
            "alerts": {name: {"error": a.error, "waiting": a.waiting} for name, a in self.alerts.items()},
            "warnings": self.warnings,
            "faults": self.faults,
        }


def snapshot(engine: Engine, *, running: bool) -> Snapshot:
    context = engine.context
    config, state, store, now = context.config, context.state, context.store, context.runtime.now()
    notices = [text for source in config.sources for text in context.notices.current(source)]
    if engine.is_counting:
        notices.append("the stored spend is still being counted, so the values are too low. Open stops hold meanwhile")
    failed = (hold for hold in engine.enforcer.undo.owed if hold.error)
    faults = [context.names().in_text(f"could not restore {hold.label}: {hold.error}") for hold in failed]
    faults += [f"cannot write in {store.dir}: {store.trouble}"] if store.trouble else []
    faults += filter(None, [store.set_aside, store.state_lost])
    faults += [f"source {name}: {fault}" for name, poller in engine.pollers.items() for fault in poller.health.faults]
    listening = context.outbox.listening()
    faults += [f"alert {name}: {text}" for name, (kind, text) in listening.items() if kind == "fault"]
    notices += [f"alert {name}: {text}" for name, (kind, text) in listening.items() if kind == "warning"]
    return Snapshot(
        running=running,
        dry_run=config.dry_run,
        sources={
            name: SourceView(r.health.state, r.health.last_read, r.health.error) for name, r in engine.pollers.items()
        },
        rules={name: _rule_view(engine, meter, now) for name, meter in context.totals.meters.items()},
        incidents=_incident_views(context, store.changes),
        alerts={
            name: ChannelView(
                state.channel_errors.get(name),
                sum(
                    delivery.channel == name and delivery.ring == 1 and not delivery.receipt
                    for delivery in state.outbox
                ),
                name in listening and listening[name].kind != "fault",
            )
            for name in config.alerts
        },
        warnings=[*config.cautions, *coverage.warnings(context), *notices],
        faults=faults,
        config_modified=config.modified,
    )


@lru_cache(maxsize=1)
def _incident_views(context: Context, changes: int) -> list[IncidentView]:
    """Made afresh only when the state has changed. Only the worst few have details."""
    views = [
        IncidentView(
            id=incident.id,
            rule=incident.rule,
            each=incident.group if incident.each else None,
            opened=incident.opened,
            targets={name: stop.state for name, stop in incident.stops.items()},
            acknowledged=incident.acknowledged,
            found_nothing=incident.found_nothing,
        )
        for incident in context.incidents
    ]
    for view, incident in nlargest(MOST_SHOWN, zip(views, context.incidents, strict=True), key=_trouble):
        _describe(view, incident, context)
    return views


def _trouble(pair: tuple[IncidentView, Incident]) -> tuple[bool, bool]:
    return "failed" in pair[0].targets.values(), bool(pair[0].found_nothing)


def _describe(view: IncidentView, incident: Incident, context: Context) -> None:
    details, names = [], context.names()
    for name, stop in incident.stops.items():
        details += [messages.stop_line(name, stop), *(f"{name}: {note}" for note in stop.notes)]
    if context.state.needs_resume(incident):
        view.words = context.resume_words([incident])
        details += messages.allowance_units(context.config, [incident], context.runtime.now())
    view.headline, view.details = names.in_text(incident.headline), [names.in_text(line) for line in details]
    view.commands = [messages.command(context.config, *words) for words in view.words]


def _rule_view(engine: Engine, meter: Meter, now: float) -> RuleView:
    context, rule = engine.context, meter.rule
    incidents = context.incidents.by_group(rule.name)
    verdicts = meter.verdicts(now, MOST_SHOWN)
    due = {v for v in verdicts if v.crossed and engine.judge.is_due(rule, v) and not (v.late and rule.auto_resume)}
    held = {v for v in verdicts if v.group in incidents and incidents[v.group].period == v.period}
    shown = [v for v in verdicts if not v.late or v in due or v in held]
    top = max(shown, key=lambda verdict: verdict.value, default=Verdict(EVERYTHING, 0, meter.limit(EVERYTHING, now)))
    state: Literal["tripped", "blind", "warning", "ok"] = "ok"
    if (
        due
        or incidents
        or context.incidents.by_group(rule.name, "hand")
        or context.incidents.find(rule.name, cause="blind")
    ):
        state = "tripped"
    elif any(engine.pollers[source].health.state == "blind" for source in rule.sources):
        state = "blind"
    elif any(rule.warning_reached(verdict.value, verdict.limit) for verdict in shown):
        state = "warning"
    standing = messages.standing(rule, top, subscription=context.on_subscription(rule.sources))
    standing += messages.for_group(rule.each, top.group, context.names())
    standing += " (partly estimated)" if meter.is_estimate(top.group, now) else ""
    standing += " (dry-run)" if rule.mode == "dry-run" else ""
    unread = tuple(source for source in rule.sources if engine.pollers[source].health.last_read is None)
    return RuleView(state, rule.measure, top.value, top.limit, standing, top.group, unread)
