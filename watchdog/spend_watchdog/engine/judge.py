"""Turns verdicts into warnings and incidents, and closes the incidents that close by themselves."""

from collections.abc import Mapping

from spend_watchdog.core.meters import ChargeMeter, Meter
from spend_watchdog.core.rules import EVERYTHING, Rule, Verdict
from spend_watchdog.core.state import Cause, Incident, RuleMemory, Stop
from spend_watchdog.core.units import MINUTE, quantity
from spend_watchdog.engine import messages
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.polling import Poller

# A value that hovers around a warning level is one episode, until it falls this far below.
_EPISODE_ENDS_AT = 0.8
_MOST_HEADLINES = 10
# A sliding window lets a retrying agent through now and then. That is one incident, until there is room for this long.
_ROOM_FOR = MINUTE


class Judge:
    def __init__(self, context: Context, pollers: Mapping[str, Poller]) -> None:
        self._context = context
        self._pollers = pollers
        self._full_at: dict[int, float] = {}  # By incident: when its refused call last did not fit.
        # How long a used-up budget waits to trip. Only for rules that read gateways alone, which refuse meanwhile.
        self.leeway: float = 0
        self._used_up_at: dict[str, float] = {}

    def reconcile(self) -> None:
        """Bring incidents from an earlier run in line with this config."""
        context = self._context
        for incident in list(context.state.incidents):
            rule = context.config.rules.get(incident.rule)
            if incident.dry_run and not context.config.dry_run:
                context.close(incident, "the mode is now enforce")
            elif not context.state.needs_resume(incident) and (rule is None or tuple(incident.stops) != rule.stop):
                context.close(incident, "its rule has changed")
                context.state.memory_of(incident.rule).tripped.pop(incident.group, None)
            elif rule:
                incident.stops = {name: incident.stops.get(name, Stop()) for name in rule.stop}

    def step(self) -> None:
        now = self._context.runtime.now()
        for meter in self._context.totals.meters.values():
            rule, verdicts = meter.rule, meter.verdicts(now)
            self._close_those_over(rule, verdicts, now)
            for verdict in verdicts:
                if verdict.crossed and self.is_due(rule, verdict) and not self._has_leeway(rule):
                    self.trip(meter, verdict)
            self._warn(rule, verdicts)
            blind = rule.stop_when_blind and [s for s in self.blind_sources(rule) if self._pollers[s].failing]
            if blind and not self._open(rule, "blind"):
                self.begin(rule, EVERYTHING, "blind", f"{rule.name} tripped: {', '.join(blind)} cannot be read")

    def is_due(self, rule: Rule, verdict: Verdict) -> bool:
        """Whether a crossed limit is a new trip."""
        if verdict.crossed_early or self._open(rule, "limit", verdict.group):
            return False
        if not verdict.late:
            return True
        memory = self._context.state.memory_of(rule.name)
        earlier = [*memory.tripped.get(verdict.group, ()), *self._trips(memory).get(verdict.group, ())]
        return verdict.period not in earlier

    def trip(self, meter: Meter, verdict: Verdict, remark: str = "") -> None:
        context, rule = self._context, meter.rule
        now = context.runtime.now()
        if verdict.period is not None:
            trips = self._trips(context.state.memory_of(rule.name))
            recent = [period for period in trips.get(verdict.group, ()) if period >= rule.reaches_back_to(now)]
            trips[verdict.group] = sorted({*recent, verdict.period})
        figures = messages.standing(rule, verdict) + (" (partly estimated)" if meter.is_estimate(now) else "")
        headline = f"{rule.name} tripped{self._for(rule, verdict.group)}: {figures}{remark}"
        if verdict.late and rule.auto_resume:
            alert = context.outbox.alert("critical", headline, "Nothing was stopped: a new period has begun.")
            context.outbox.post(alert, rule.alert)
        else:
            self.begin(rule, verdict.group, "limit", headline, verdict.period)

    def refuse(self, meter: Meter, verdict: Verdict, need: int) -> str:
        """A gateway's call needs more than is left. Trip the rule, or keep it tripped, and say why."""
        context, rule = self._context, meter.rule
        wanted = f"that needs {quantity(rule.measure, need)} " if rule.measure in ("spend", "tokens") else ""
        remark = f"; a call {wanted}{'would have been' if context.config.dry_run else 'was'} refused"
        if not self._open(rule, "limit", verdict.group):
            self.trip(meter, verdict, remark)
        incident, now = self._open(rule, "limit", verdict.group), context.runtime.now()
        assert incident
        if not incident.refusal or abs(now - incident.refusal[0]) >= 1:  # Each change is a write to disk.
            incident.refusal = now, need
        return f"{rule.name} is at {messages.standing(rule, verdict)}{remark}"

    def blind_sources(self, rule: Rule) -> list[str]:
        """Those that `when_blind` applies to."""
        all_health, excused = self._context.store.health, self._context.state.memory_of(rule.name).blind_excused
        return [s for s in rule.sources if s in all_health and all_health[s].state == "blind" and s not in excused]

    def _has_leeway(self, rule: Rule) -> bool:
        if not self.leeway or rule.measure == "repeats":  # That one refuses no other turn until it trips.
            return False
        now = self._context.runtime.monotonic()
        return now < self._used_up_at.setdefault(rule.name, now) + self.leeway

    def _trips(self, memory: RuleMemory) -> dict[str, list[float]]:
        return memory.rehearsed if self._context.config.dry_run else memory.tripped

    def _open(self, rule: Rule, cause: Cause, group: str = EVERYTHING) -> Incident | None:
        incidents = self._context.state.incidents
        return next((i for i in incidents if i.rule == rule.name and i.group == group and i.cause == cause), None)

    def _for(self, rule: Rule, group: str) -> str:
        return messages.for_group(rule.each, group, self._context.names())

    def begin(self, rule: Rule, group: str, cause: Cause, headline: str, period: float | None = None) -> None:
        context = self._context
        context.state.last_incident += 1
        incident = Incident(
            id=context.state.last_incident,
            rule=rule.name,
            group=group,
            cause=cause,
            opened=context.runtime.now(),
            headline=headline,
            dry_run=context.config.dry_run,
            each=rule.each if group else None,
            period=period,
            stops={name: Stop() for name in rule.stop},
        )
        context.state.incidents.append(incident)
        context.journal(incident.id, "opened", headline)

    def _close_those_over(self, rule: Rule, verdicts: list[Verdict], now: float) -> None:
        context = self._context
        for incident in [i for i in context.state.incidents if i.rule == rule.name and i.announced]:
            if rule.auto_resume and rule.per and incident.period is not None and incident.period < rule.per.start(now):
                why = f"a new {rule.per.unit} has begun"
            elif context.state.needs_resume(incident) or self._still_applies(rule, incident, verdicts):
                continue
            else:
                why = "its sources read again" if incident.cause == "blind" else "it is back under its limit"
            context.close(incident, why)
            self._full_at.pop(incident.id, None)
            verb = "resumed" if incident.holds_something else "cleared"
            headline = f"{rule.name} {verb}{self._for(rule, incident.group)}: {why}"
            context.outbox.post(context.outbox.alert("info", headline), rule.alert)

    def _still_applies(self, rule: Rule, incident: Incident, verdicts: list[Verdict]) -> bool:
        if incident.cause == "blind":
            return bool(self.blind_sources(rule))
        if self._still_refusing(rule, incident):
            return True
        if rule.measure == "rate" and not all(self._pollers[source].has_read for source in rule.sources):
            return True  # What runs now is not known yet.
        # An ended period keeps open only the incident that it opened after its end.
        opened_late = rule.per is not None and incident.period != rule.per.start(incident.opened)
        return any(
            v.group == incident.group and v.crossed and (not v.late or (opened_late and v.period == incident.period))
            for v in verdicts
        )

    def _still_refusing(self, rule: Rule, incident: Incident) -> bool:
        """A refusal leaves the total just under the limit, which is no reason to clear it."""
        meter, now = self._context.totals.meters[rule.name], self._context.runtime.now()
        if incident.refusal is None or not isinstance(meter, ChargeMeter):
            return False
        at, need = incident.refusal
        if at < rule.reaches_back_to(now + rule.lag):
            return False
        if meter.spent(incident.group, now) + need > meter.limit(incident.group, now):
            self._full_at[incident.id] = now
            return True
        return rule.within is not None and now - self._full_at.get(incident.id, at) < _ROOM_FOR

    def _warn(self, rule: Rule, verdicts: list[Verdict]) -> None:
        if not rule.warn_at:
            return
        context = self._context
        warned = context.state.memory_of(rule.name).warned
        current = {verdict.group: verdict for verdict in verdicts if not verdict.late}
        for group, (period, _) in list(warned.items()):
            verdict = current.get(group)
            ebbed = (
                verdict and not rule.per and verdict.value * 100 < _EPISODE_ENDS_AT * rule.warn_at[0] * verdict.limit
            )
            if verdict is None or verdict.period != period or ebbed:
                del warned[group]
        headlines = []
        for group, verdict in current.items():
            percent = rule.warning_reached(verdict.value, verdict.limit)
            if percent > warned.get(group, (None, 0))[1]:
                warned[group] = verdict.period, percent
                if not verdict.crossed and not self._open(rule, "limit", group):
                    figures = messages.standing(rule, verdict)
                    headlines.append(f"{rule.name} has passed {percent:g}%{self._for(rule, group)}: {figures}")
        if headlines:
            more = len(headlines) - _MOST_HEADLINES
            lines = [*headlines[:_MOST_HEADLINES], *([f"And {more:,} more."] if more > 0 else [])]
            context.outbox.post(context.outbox.alert("warning", *lines), rule.alert)
