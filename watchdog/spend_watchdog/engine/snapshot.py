"""How things stand, as `status` and `check` show it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from spend_watchdog.core.meters import Meter
from spend_watchdog.core.rules import EVERYTHING, Verdict
from spend_watchdog.core.state import StopState
from spend_watchdog.core.units import DAY, Measure, as_number, iso
from spend_watchdog.engine import coverage, messages
from spend_watchdog.engine.engine import Engine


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


@dataclass(frozen=True)
class IncidentView:
    id: int
    rule: str
    each: str | None
    opened: float
    headline: str
    targets: dict[str, StopState]
    details: list[str]
    commands: list[str]
    acknowledged: bool = False


@dataclass(frozen=True)
class ChannelView:
    error: str | None
    waiting: int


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
                for i in self.incidents
            ],
            "alerts": {name: {"error": a.error, "waiting": a.waiting} for name, a in self.alerts.items()},
            "warnings": self.warnings,
            "faults": self.faults,
        }


def snapshot(engine: Engine, *, running: bool) -> Snapshot:
    context = engine.context
    config, state, store, now = context.config, context.state, context.store, context.runtime.now()
    notices = [
        text
        for key, (seen, text) in state.notices.items()
        if now - seen < DAY and key.partition("\n")[0] in config.sources
    ]
    faults = [f"could not restore {hold.label}: {hold.error}" for hold in state.owed() if hold.error]
    faults += [f"cannot write in {store.dir}: {store.trouble}"] if store.trouble else []
    faults += filter(None, [store.set_aside, store.state_lost])
    faults += [f"source {name}: {fault}" for name, poller in engine.pollers.items() for fault in poller.health.faults]
    return Snapshot(
        running=running,
        dry_run=config.dry_run,
        sources={
            name: SourceView(r.health.state, r.health.last_read, r.health.error) for name, r in engine.pollers.items()
        },
        rules={name: _rule_view(engine, meter, now) for name, meter in context.totals.meters.items()},
        incidents=[
            IncidentView(
                id=incident.id,
                rule=incident.rule,
                each=incident.group if incident.each else None,
                opened=incident.opened,
                headline=incident.headline,
                targets={name: stop.state for name, stop in incident.stops.items()},
                details=[
                    line
                    for name, stop in incident.stops.items()
                    for line in (messages.stop_line(name, stop), *(f"{name}: {note}" for note in stop.notes))
                ],
                commands=messages.resume_commands(config, [incident], now) if state.needs_resume(incident) else [],
                acknowledged=incident.acknowledged,
            )
            for incident in state.incidents
        ],
        alerts={
            name: ChannelView(
                state.channel_errors.get(name),
                sum(
                    delivery.channel == name and delivery.ring == 1 and not delivery.receipt
                    for delivery in state.outbox
                ),
            )
            for name in config.alerts
        },
        warnings=[*config.cautions, *coverage.warnings(context), *notices],
        faults=faults,
        config_modified=config.modified,
    )


def _rule_view(engine: Engine, meter: Meter, now: float) -> RuleView:
    context, rule = engine.context, meter.rule
    incidents = [incident for incident in context.state.incidents if incident.rule == rule.name]
    verdicts = meter.verdicts(now)
    due = [v for v in verdicts if v.crossed and engine.judge.is_due(rule, v) and not (v.late and rule.auto_resume)]
    held = {(incident.group, incident.period) for incident in incidents}
    shown = [v for v in verdicts if not v.late or v in due or (v.group, v.period) in held]
    top = max(shown, key=lambda verdict: verdict.value, default=Verdict(EVERYTHING, 0, rule.limit))
    state: Literal["tripped", "blind", "warning", "ok"] = "ok"
    if incidents or due:
        state = "tripped"
    elif any(engine.pollers[source].health.state == "blind" for source in rule.sources):
        state = "blind"
    elif any(rule.warning_reached(verdict.value, verdict.limit) for verdict in shown):
        state = "warning"
    standing = messages.standing(rule, top) + messages.for_group(rule.each, top.group, context.names())
    standing += " (partly estimated)" * meter.is_estimate(now)
    unread = tuple(source for source in rule.sources if engine.pollers[source].health.last_read is None)
    return RuleView(state, rule.measure, top.value, top.limit, standing, top.group, unread)
