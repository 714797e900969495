"""When to speak about incidents: once for a trip, and after that only when there is news."""

from collections import Counter
from collections.abc import Callable, Sequence

from spend_watchdog.core.alerts import Alert, Level
from spend_watchdog.core.charges import Labels
from spend_watchdog.core.state import Incident
from spend_watchdog.core.units import MINUTE, quantity
from spend_watchdog.engine import messages
from spend_watchdog.engine.context import Context

# With the loop's own tick, the alert leaves within 2 s of the trip.
_WAIT_FOR_STOPS = 1.5
_FREE_FOLLOW_UPS = 3  # For each incident. A stop that keeps flapping is then reported at intervals.
_FLAP_INTERVAL = 15 * MINUTE

Compose = Callable[[Sequence[Incident]], Alert]


class Announcer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting_since: float | None = None
        self._follow_ups: Counter[int] = Counter()
        self._quiet_until: dict[int, float] = {}
        self._seen_changes = -1

    def step(self) -> None:
        context = self._context
        if context.store.changes != self._seen_changes or self._waiting_since is not None:
            for incident in context.incidents:
                if incident.stopped_at is None and not _stopping(incident):
                    incident.stopped_at = context.runtime.now()
                    context.totals.watch_for_leak(incident)
                    context.store.touch()
            self._announce_trips()
            self._follow_up()
            self._seen_changes = context.store.changes
        for incident, leak in context.totals.new_leaks():
            self._announce_leak(incident, leak)

    def flush(self) -> None:
        """Announce now what still waits for its stops."""
        self._announce_trips(wait=0)

    def _announce_trips(self, wait: float = _WAIT_FOR_STOPS) -> None:
        new = [incident for incident in self._context.state.incidents if not incident.announced]
        if not new:
            self._waiting_since = None
            return
        now = self._context.runtime.monotonic()
        if self._waiting_since is None:
            self._waiting_since = now
        more_to_come = self._context.totals.has_unjudged or any(map(_stopping, new))
        if more_to_come and now - self._waiting_since < wait:
            return
        self._waiting_since = None
        tops: dict[int, str | None] = {}

        def compose(incidents: Sequence[Incident]) -> Alert:
            first = next((incident for incident in incidents if incident.cause == "limit"), incidents[0])
            if first.id not in tops:
                tops[first.id] = self._top(first)
            top = tops[first.id]
            return self._alert("critical", [incident.headline for incident in incidents], incidents, top)

        if news := [incident for incident in new if not incident.is_routine]:
            self._send(news, compose)
        for incident in new:
            incident.announced = True
        self._context.store.touch()

    def _follow_up(self) -> None:
        now, incidents = self._context.runtime.monotonic(), self._context.state.incidents
        for id in self._follow_ups.keys() - {incident.id for incident in incidents}:
            del self._follow_ups[id], self._quiet_until[id]
        changed = [
            incident
            for incident in incidents
            if incident.announced and now >= self._quiet_until.get(incident.id, now)
            if _has_news(incident)
        ]
        if changed:
            self._send(changed, self._update)
        for incident in changed:
            self._follow_ups[incident.id] += 1
            flapping = self._follow_ups[incident.id] >= _FREE_FOLLOW_UPS
            self._quiet_until[incident.id] = now + _FLAP_INTERVAL if flapping else now

    def _update(self, incidents: Sequence[Incident]) -> Alert:
        news = [stop for incident in incidents for stop in incident.stops.values() if stop.news != stop.told]
        level: Level = "info"
        if any(stop.state == "failed" for stop in news):
            level = "critical"
        elif any(stop.told == "failed" or stop.news == "idle" or stop.notes for stop in news):
            level = "warning"  # Whoever was woken needs to hear that a failure is over, or what is left running.
        word = "a stop has failed" if level == "critical" else "update"
        return self._alert(level, [f"{self._title(incident)}: {word}" for incident in incidents], incidents)

    def _announce_leak(self, incident: Incident, leak: int) -> None:
        context = self._context
        rule = context.config.rules.get(incident.rule)
        if rule is None or leak * 10 < rule.limit * max(1, 2 * incident.leak_told):
            return
        # Counted in tenths of the limit: 1, 2, 4, 8, ...
        incident.leak_told = 1 << ((leak * 10 // rule.limit).bit_length() - 1)
        unit = "" if rule.measure == "spend" else f" {rule.measure}"
        headline = f"{self._title(incident)} is still spending: {quantity(rule.measure, leak)}{unit} since the stop"
        context.incidents.note(incident.id, "leak", headline)
        details = [
            "The stop has not ended the spend: its targets miss something.",
            *filter(None, [self._senders(), self._top(incident)]),
        ]
        alert = Alert("critical", context.outbox.host, (headline,), tuple(details), tuple(details), (), (incident.id,))
        context.outbox.post(alert, rule.alert)

    def _send(self, incidents: Sequence[Incident], compose: Compose) -> None:
        """One alert for each channel, about those of the incidents that are its business."""
        context = self._context
        context.outbox.post(compose(incidents), ())
        for channel in context.config.alerts:
            if own := [incident for incident in incidents if channel in context.channels_of(incident)]:
                context.outbox.queue(compose(own), channel)
        for incident in incidents:
            for stop in incident.stops.values():
                stop.told = stop.news
        context.store.touch()

    def _alert(
        self, level: Level, headlines: list[str], incidents: Sequence[Incident], top: str | None = None
    ) -> Alert:
        context = self._context
        stops = [pair for incident in incidents for pair in incident.stops.items()]
        stops.sort(key=lambda pair: pair[1].state != "failed")
        closing = [top] if top else []
        if any(stop.state in ("stopped", "dry-run") and not stop.summary for _, stop in stops):
            closing = [*filter(None, [self._senders()]), *closing]
        if not stops:
            closing.insert(0, messages.nothing_stopped(context.config, incidents))
        closing += dict.fromkeys(messages.lifts_itself(context.config, incidents))
        details = [messages.stop_line(name, stop) for name, stop in stops]
        notes = [f"{name}: {note}" for name, stop in stops for note in stop.notes]
        brief = [messages.stop_line(name, stop, brief=True) for name, stop in stops]
        held = [incident for incident in incidents if incident.holds_something and context.store.dir]
        return Alert(
            level=level,
            host=context.outbox.host,
            headlines=tuple(messages.first_few(headlines)),
            details=(*_first(details), *closing, *_first(notes)),
            brief=(*_first(brief), *closing, *_first(notes)),
            commands=tuple(messages.resume_commands(context.config, held, context.runtime.now())),
            incidents=tuple(incident.id for incident in incidents),
            dry_run=all(context.config.is_dry_run(incident.rule) for incident in incidents),
        )

    def _title(self, incident: Incident) -> str:
        return incident.rule + messages.for_group(incident.each, incident.group, self._context.names())

    def _top(self, incident: Incident) -> str | None:
        context = self._context
        rule = context.config.rules.get(incident.rule)
        if rule is None or incident.cause == "blind":
            return None
        return messages.top(rule, context.totals.shares(incident), context.names())

    def _senders(self) -> str | None:
        """Who is sending to a provider, if a source can tell."""
        context, tokens = self._context, Counter[Labels]()
        for name, source in context.config.sources.items():
            if "process" in source.labels:
                for entry in context.store.ledger.entries(name, context.runtime.now() - MINUTE):
                    tokens[entry.charge.labels] += entry.charge.tokens
        return messages.senders([dict(labels) for labels, _ in tokens.most_common()])


def _stopping(incident: Incident) -> bool:
    return any(stop.state == "stopping" for stop in incident.stops.values())


def _has_news(incident: Incident) -> bool:
    changed = [stop for stop in incident.stops.values() if stop.news not in (stop.told, "stopping")]
    return any(not incident.is_routine or "failed" in (stop.news, stop.told) for stop in changed)


def _first(lines: list[str]) -> list[str]:
    return list(dict.fromkeys(lines))[: 2 * messages.MOST_LINES]
