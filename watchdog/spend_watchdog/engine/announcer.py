"""When to speak about incidents: once for a trip, and after that only when there is news."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from spend_watchdog.core.alerts import Alert, Level
from spend_watchdog.core.charges import Labels
from spend_watchdog.core.pace import Pace
from spend_watchdog.core.state import Incident, Stop
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import MINUTE
from spend_watchdog.engine import messages
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.rule_totals import Leak

# With the loop's own tick and the start of a channel's helper, the alert leaves within 2 s of the trip.
_WAIT_FOR_STOPS = 1.25
_WAIT_FOR_OUTCOMES = 10  # Once one stop has reported, for the others that are under way. A failure does not wait.
_FREE_FOLLOW_UPS = 3  # For each incident. A stop that keeps flapping is then reported at intervals.
_FLAP_INTERVAL = 15 * MINUTE
_LEAK_INTERVAL = 5 * MINUTE

Compose = Callable[[Sequence[Incident]], Alert]


class Announcer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._trips = Pace(_WAIT_FOR_STOPS)
        self._updates = Pace(_WAIT_FOR_OUTCOMES)
        self._follow_ups: Counter[int] = Counter()
        self._quiet_until: dict[int, float] = {}
        self._leaks: dict[int, Leak] = {}  # By incident: those that have grown since the last look.
        self._seen_changes = -1

    def step(self) -> None:
        context, now = self._context, self._context.runtime.monotonic()
        if context.store.changes != self._seen_changes or self._trips.is_waiting or self._updates.is_waiting:
            for incident in context.incidents:
                if incident.stopped_at is None and not incident.is_stopping:
                    incident.stopped_at = context.runtime.now()
                    context.totals.watch_for_leak(incident)
                    context.store.touch()
            new = self._unannounced()
            more_to_come = context.totals.has_unjudged or any(incident.is_stopping for incident in new)
            if self._trips.is_due(now, map(_topic, new), more_to_come=more_to_come):
                self._announce_trips(new)
            self._follow_up(now)
            self._seen_changes = context.store.changes
        self._announce_leaks()

    def flush(self) -> None:
        """Announce now the trips that still wait."""
        if new := self._unannounced():
            self._announce_trips(new)

    def _unannounced(self) -> list[Incident]:
        return [incident for incident in self._context.state.incidents if not incident.announced]

    def _announce_trips(self, new: list[Incident]) -> None:
        def compose(incidents: Sequence[Incident]) -> Alert:
            incidents = sorted(incidents, key=lambda incident: incident.dry_run)  # Real stops lead.
            first = next((incident for incident in incidents if incident.cause == "limit"), incidents[0])
            # The top spender is that of one incident, which says little when there are too many to list.
            top = self._top(first) if len(incidents) <= messages.MOST_LINES else None
            mark = "" if incidents[0].dry_run else " (dry-run)"  # If all are rehearsals, the alert itself says so.
            headlines = [i.headline + mark if i.dry_run else i.headline for i in incidents]
            return self._alert("critical", headlines, incidents, top)

        if news := [incident for incident in new if not incident.is_routine]:
            self._send(news, compose)
            self._note_told(news)
        for incident in new:
            incident.announced = True
        self._context.store.touch()

    def _follow_up(self, now: float) -> None:
        incidents = self._context.state.incidents
        for id in self._follow_ups.keys() - {incident.id for incident in incidents}:
            del self._follow_ups[id], self._quiet_until[id]
        changed = [
            incident
            for incident in incidents
            if incident.announced and _has_news(incident)
            if now >= self._quiet_until.get(incident.id, now) or _has_outcome(incident)
        ]
        can_wait = bool(changed) and all(stop.state != "failed" for stop in _news(changed))
        more_to_come = can_wait and any(incident.is_stopping for incident in incidents)
        if not self._updates.is_due(now, map(_topic, changed), more_to_come=more_to_come):
            return
        self._send(changed, self._update)
        self._note_told(changed)
        for incident in changed:
            self._follow_ups[incident.id] += 1
            flapping = self._follow_ups[incident.id] >= _FREE_FOLLOW_UPS
            self._quiet_until[incident.id] = now + _FLAP_INTERVAL if flapping else now

    def _update(self, incidents: Sequence[Incident]) -> Alert:
        news = _news(incidents)
        level: Level = "info"
        if any(stop.state == "failed" for stop in news):
            level = "critical"
        elif any(
            stop.told == "failed" or stop.news in ("idle", "caveat") or stop.notes or stop.revived for stop in news
        ):
            level = "warning"  # Whoever was woken needs to hear that a failure is over, or what is left running.
        word = "a stop has failed" if level == "critical" else "update"
        alert = self._alert(level, [f"{self._title(incident)}: {word}" for incident in incidents], incidents)
        return replace(alert, is_outcome=any(map(_has_outcome, incidents)))

    def _announce_leaks(self) -> None:
        """A leak is news at a tenth of its rule's limit, and at each doubling."""
        context, now = self._context, self._context.runtime.now()
        self._leaks |= {leak.incident.id: leak for leak in context.totals.new_leaks()}
        told_at = context.state.leak_told_at
        if not self._leaks or (told_at is not None and abs(now - told_at) < _LEAK_INTERVAL):
            return
        grown, self._leaks = self._leaks, {}
        news = {}
        for id, leak in grown.items():
            incident, rule = leak.incident, context.config.rules[leak.incident.rule]
            tenths = leak.late * 10 // rule.limit
            if tenths >= max(1, 2 * incident.leak_told) and context.incidents.by_id(id):
                incident.leak_told = 1 << (tenths.bit_length() - 1)
                context.incidents.note(id, "leak", self._leak_headline(leak))
                news[id] = leak
        if news:
            context.state.leak_told_at = now
            self._send([leak.incident for leak in news.values()], lambda own: self._leak([news[i.id] for i in own]))

    def _leak_headline(self, leak: Leak) -> str:
        spent = messages.amount(self._context.config.rules[leak.incident.rule].measure, leak.total)
        return f"{self._title(leak.incident)} is still spending: {spent} since the stop"

    def _leak(self, leaks: list[Leak]) -> Alert:
        context, rule = self._context, self._context.config.rules[leaks[0].incident.rule]
        top = messages.top(rule, +leaks[0].shares, context.names()) or f"Seen by source {listed(rule.sources)}."
        details = (
            *filter(None, [top, self._senders()]),
            "The stop has not ended the spend: its targets miss something.",
        )
        headlines = tuple(messages.first_few([self._leak_headline(leak) for leak in leaks]))
        ids = tuple(leak.incident.id for leak in leaks)
        return Alert("critical", context.outbox.host, headlines, details, details, incidents=ids)

    def _send(self, incidents: Sequence[Incident], compose: Compose) -> None:
        """One alert for each channel, about those of the incidents that are its business."""
        context = self._context
        context.outbox.post(whole := compose(incidents), ())
        for channel in context.config.alerts:
            if own := [incident for incident in incidents if channel in context.channels_of(incident)]:
                context.outbox.queue(whole if len(own) == len(incidents) else compose(own), channel)

    def _note_told(self, incidents: Sequence[Incident]) -> None:
        for incident in incidents:
            for stop in incident.stops.values():
                stop.told, stop.revived = stop.news, []
        self._context.store.touch()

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
        revived = [messages.revived_line(name, stop) for name, stop in stops if stop.revived]
        details = self._first([*revived, *(messages.stop_line(name, stop) for name, stop in stops)])
        brief = self._first([*revived, *(messages.stop_line(name, stop, brief=True) for name, stop in stops)])
        notes = self._first([f"{name}: {note}" for name, stop in stops for note in stop.notes])
        held = [incident for incident in incidents if incident.holds_something and context.store.dir]
        return Alert(
            level=level,
            host=context.outbox.host,
            headlines=tuple(messages.first_few(headlines)),
            details=(
                *details,
                *closing,
                *notes,
                *messages.allowance_units(context.config, held, context.runtime.now()),
            ),
            brief=(*brief, *closing, *notes),
            commands=tuple(context.resume_commands(held)),
            incidents=tuple(incident.id for incident in incidents),
            dry_run=all(context.config.is_dry_run(incident.rule) for incident in incidents),
        )

    def _first(self, lines: list[str]) -> list[str]:
        return [self._context.names().in_text(line) for line in list(dict.fromkeys(lines))[: 2 * messages.MOST_LINES]]

    def _title(self, incident: Incident) -> str:
        return self._context.title(incident.rule, incident.each, incident.group)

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


def _topic(incident: Incident) -> tuple[str, bool]:
    """A flood of one rule's incidents holds back neither another rule nor the first of its own stops that fails."""
    return incident.rule, any(stop.state == "failed" for stop in incident.stops.values())


def _news(incidents: Sequence[Incident]) -> list[Stop]:
    return [stop for incident in incidents for stop in incident.stops.values() if stop.is_untold]


def _has_news(incident: Incident) -> bool:
    for stop in incident.stops.values():
        if stop.is_untold and (not incident.is_routine or {stop.news, stop.told} & {"failed", "stopping"}):
            return True
    return False


def _has_outcome(incident: Incident) -> bool:
    """Whether a stop has ended of which the owner last heard that it was still under way."""
    return any(stop.told == "stopping" != stop.state for stop in incident.stops.values())
