"""Turns verdicts into warnings and incidents, and closes the incidents that close by themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from spend_watchdog.core.alerts import Alert, Subject
from spend_watchdog.core.meters import ChargeMeter, Meter
from spend_watchdog.core.pace import Pace
from spend_watchdog.core.rules import EVERYTHING, Rule, Verdict
from spend_watchdog.core.state import Cause, Incident, Stop
from spend_watchdog.core.units import MINUTE, duration, quantity
from spend_watchdog.engine import messages
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.polling import Poller

# Groups of one rule in one pass. Those with new spend come first. The others change only as time passes, and are
# taken in turns, so that a pass costs the same however many there are.
_MOST_CHANGED = 300
_MOST_QUIET = 100
_CROWD_PAUSE = 0.2  # Between those turns, if many wait for one. A busy gateway makes passes much more often.
# A value that hovers around a warning level is warned of once, until it falls to this share of that level.
_WARN_AGAIN_BELOW = 0.8
# A sliding window lets a retrying agent through now and then. That is one incident, until there is room for this long.
_ROOM_FOR = MINUTE


@dataclass
class _Untold:
    """One rule's news that waits for more of its kind, so that many groups share a message."""

    closed: list[str] = field(default_factory=list)
    closed_at: float = float("-inf")  # When the latest of them closed.
    closed_pace: Pace = field(default_factory=lambda: Pace(gather_for=30))
    to_warn: dict[str, None] = field(default_factory=dict)  # Groups. Each is judged again when the message is written.
    warn_pace: Pace = field(default_factory=lambda: Pace(gather_for=2))


class Judge:
    def __init__(self, context: Context, pollers: Mapping[str, Poller], leeway: float) -> None:
        self._context = context
        self._incidents = context.incidents
        self._pollers = pollers
        self.leeway = leeway
        self._used_up_at: dict[str, float] = {}  # By rule, while its leeway runs.
        self._full_at: dict[int, float] = {}  # By incident: when its refused call last did not fit.
        self._turns: dict[str, list[str]] = {}  # By rule: the quiet groups that have yet to have their turn.
        self._last_turn: dict[str, float] = {}  # By rule.
        self._untold = {name: _Untold() for name in context.config.rules}
        self._tripped: set[Subject] = set()  # Since the last step, of those that had been warned of.

    def close_outdated(self) -> None:
        """Close the incidents of an earlier run that mean nothing under this config."""
        context = self._context
        for incident in list(self._incidents):
            rule = context.config.rules.get(incident.rule)
            if incident.dry_run and not context.config.is_dry_run(incident.rule):
                self._incidents.close(incident, "the mode is now enforce")
            elif (rule is None or tuple(incident.stops) != rule.stop) and not context.state.needs_resume(incident):
                self._incidents.close(incident, "its rule has changed")
                context.state.memory_of(incident.rule).tripped.pop(incident.group, None)

    def step(self) -> None:
        now = self._context.runtime.now()
        for meter in self._context.totals.meters.values():
            rule, closed, to_warn = meter.rule, list[str](), list[str]()
            for group in self._groups_due(meter):
                closed += self._lift_if_due(rule, group, now)
                verdicts = meter.verdicts_of(group, now)
                if (incident := self._incidents.find(rule.name, group)) and incident.announced:
                    closed += self._close_if_over(meter, incident, verdicts, now)
                for verdict in verdicts:
                    if verdict.crossed and self.is_due(rule, verdict) and not self._has_leeway(rule):
                        self._trip(meter, verdict)
                if self._new_level(rule, group, verdicts):
                    to_warn.append(group)
            self._tell(meter, closed + self._judge_blindness(rule), to_warn)

    def withdraw_warnings(self) -> None:
        """Call after all that can open an incident, and before alerts are sent."""
        if self._tripped:
            tripped, self._tripped = self._tripped, set()
            self._context.outbox.withdraw_warnings(tripped)
            self._context.offers.withdraw(tripped)

    def flush(self) -> None:
        """Tell now of the incidents that have closed. A warning that still waits is found again at the next start."""
        for rule in self._context.config.rules.values():
            self._tell_closed(rule)

    def warn_afresh(self, meter: Meter, group: str) -> None:
        """Its limit has been raised, so the levels that it is now below will be news again."""
        warned, now = self._context.state.memory_of(meter.rule.name).warned, self._context.runtime.now()
        groups = [other for other in warned if group in (other, EVERYTHING)]
        self._context.offers.withdraw({(meter.rule.name, each) for each in groups})
        for each in groups:
            for verdict in meter.verdicts_of(each, now)[:1]:
                warned[each] = verdict.period, meter.rule.warning_reached(verdict.value, verdict.limit)
        self._context.store.touch()

    def is_due(self, rule: Rule, verdict: Verdict) -> bool:
        """Whether a crossed limit is a new trip."""
        if verdict.crossed_early or self._incidents.find(rule.name, verdict.group):
            return False
        if not verdict.late:
            return True
        tripped = self._context.state.memory_of(rule.name).tripped
        return verdict.period not in (*tripped.get(verdict.group, ()), *self._trips(rule).get(verdict.group, ()))

    def refuse(self, meter: Meter, verdict: Verdict, need: int) -> str:
        """A gateway's call needs more than is left. Trip the rule, or keep it tripped, and say why."""
        context, rule = self._context, meter.rule
        verb = {"spend": "cost", "tokens": "use"}.get(rule.measure)
        wanted = f"that could {verb} up to {quantity(rule.measure, need)} " if verb else ""
        remark = f"; a call {wanted}{'would have been' if context.config.is_dry_run(rule.name) else 'was'} refused"
        if not self._incidents.find(rule.name, verdict.group):
            self._trip(meter, verdict, remark)
        incident, now = self._incidents.by_group(rule.name)[verdict.group], context.runtime.now()
        if not incident.refusal or abs(now - incident.refusal[0]) >= 1:  # Each change is a write to disk.
            incident.refusal = now, need
            context.store.touch()
        return f"{rule.name} is at {messages.standing(rule, verdict)}{remark}"

    def open(self, rule: Rule, group: str, cause: Cause, headline: str, period: float | None = None) -> Incident:
        labels = self._context.totals.meters[rule.name].labels.get(group, ()) if group else ()
        incident = Incident(
            id=0,
            rule=rule.name,
            group=group,
            cause=cause,
            opened=self._context.runtime.now(),
            headline=headline,
            dry_run=self._context.config.is_dry_run(rule.name),
            each=rule.each if group else None,
            period=period,
            labels={label: value for label, value in labels if label != rule.each},
            source=self._context.totals.meters[rule.name].sources.get(group) if group else None,
            repeat=self._context.resumes.lifts_in_a_row(rule, group) if cause == "limit" else 0,
            stops={name: Stop() for name in rule.stop},
        )
        self._incidents.open(incident)
        if cause != "blind":
            warned = self._context.state.memory_of(rule.name).warned if rule.warn_at else {}
            self._tripped.update((rule.name, each) for each in ([group] if group else warned) if each in warned)
        return incident

    def forget_trips_before(self, time: float) -> None:
        for memory in self._context.state.marks.values():
            for trips in (memory.tripped, memory.rehearsed):
                for group in [group for group, periods in trips.items() if periods[-1] < time]:
                    del trips[group]
                    self._context.store.touch()

    def _groups_due(self, meter: Meter) -> list[str]:
        name = meter.rule.name
        if not self._turns.get(name):
            warned = self._context.state.memory_of(name).warned
            self._turns[name] = list({**self._incidents.by_group(name), **warned, **meter.values})[::-1]
        changed = list(islice(meter.changed, _MOST_CHANGED))
        for group in changed:
            del meter.changed[group]
        now = self._context.runtime.monotonic()
        if len(self._turns[name]) > _MOST_QUIET and now < self._last_turn.get(name, -_CROWD_PAUSE) + _CROWD_PAUSE:
            return changed
        self._last_turn[name] = now
        quiet = [self._turns[name].pop() for _ in self._turns[name][:_MOST_QUIET]]
        return list(dict.fromkeys([*changed, *quiet]))

    def _trip(self, meter: Meter, verdict: Verdict, remark: str = "") -> None:
        context, rule = self._context, meter.rule
        now = context.runtime.now()
        if verdict.period is not None:
            trips = self._trips(rule)
            recent = [period for period in trips.get(verdict.group, ()) if period >= rule.reaches_back_to(now)]
            trips[verdict.group] = sorted({*recent, verdict.period})
            context.store.touch()
        estimated, subscription = meter.is_estimate(verdict.group, now), context.on_subscription(rule.sources)
        figures = messages.standing(rule, verdict, estimated=estimated, subscription=subscription)
        headline = f"{rule.name} tripped{self._for(rule, verdict.group)}: {figures}{remark}"
        if verdict.late and rule.auto_resume:
            alert = context.outbox.alert("critical", headline, "Nothing was stopped: a new period has begun.")
            context.outbox.post(replace(alert, dry_run=context.config.is_dry_run(rule.name)), rule.alert)
        else:
            self.open(rule, verdict.group, "limit", headline, verdict.period)

    def _has_leeway(self, rule: Rule) -> bool:
        if not self.leeway or rule.measure == "repeats":  # Until `repeats` trips, it lets every other turn through.
            return False
        now = self._context.runtime.monotonic()
        return now < self._used_up_at.setdefault(rule.name, now) + self.leeway

    def _trips(self, rule: Rule) -> dict[str, list[float]]:
        memory = self._context.state.memory_of(rule.name)
        return memory.rehearsed if self._context.config.is_dry_run(rule.name) else memory.tripped

    def _tell(self, meter: Meter, closed: list[str], to_warn: list[str]) -> None:
        """Add this pass's news to what waits, and send what is due."""
        untold, now = self._untold[meter.rule.name], self._context.runtime.monotonic()
        topics, waiting = [meter.rule.name], len(untold.to_warn)
        if closed:
            untold.closed, untold.closed_at = untold.closed + closed, now
        untold.to_warn |= dict.fromkeys(to_warn)
        # Quiet groups take turns, so wait for the next turn, and for as long as each closes some.
        more_may_close = now < untold.closed_at + _CROWD_PAUSE and bool(self._incidents.by_group(meter.rule.name))
        if untold.closed_pace.is_due(now, topics if untold.closed else (), more_to_come=more_may_close):
            self._tell_closed(meter.rule)
        more_warnings = bool(meter.changed) and len(untold.to_warn) > waiting
        if untold.warn_pace.is_due(now, topics if untold.to_warn else (), more_to_come=more_warnings):
            groups, untold.to_warn = untold.to_warn, {}
            self._warn(meter, list(groups))

    def _tell_closed(self, rule: Rule) -> None:
        untold, outbox = self._untold[rule.name], self._context.outbox
        if untold.closed:
            outbox.post(outbox.alert("info", *messages.first_few(untold.closed)), rule.alert)
            untold.closed = []

    def _for(self, rule: Rule, group: str) -> str:
        return messages.for_group(rule.each, group, self._context.names())

    def _judge_blindness(self, rule: Rule) -> list[str]:
        """Open or close the incident of `when_blind: stop`. Gives a line if it closed one."""
        excused = self._context.state.memory_of(rule.name).blind_excused
        blind = [name for name in rule.sources if self._pollers[name].health.state == "blind" and name not in excused]
        if incident := self._incidents.find(rule.name, cause="blind"):
            if incident.announced and not blind and not self._context.state.needs_resume(incident):
                return self._close(rule, incident, "its sources read again")
        elif rule.stop_when_blind and (failing := [name for name in blind if self._pollers[name].failing]):
            self.open(rule, EVERYTHING, "blind", f"{rule.name} tripped: {', '.join(failing)} cannot be read")
        return []

    def _lift_if_due(self, rule: Rule, group: str, now: float) -> list[str]:
        """`resume_after`. Gives a line if it lifted a stop that the owner should hear of."""
        incident = self._incidents.find(rule.name, group)
        if not (rule.resume_after and incident and incident.announced) or now < incident.opened + rule.resume_after:
            return []
        self._context.resumes.lift(incident)
        lines = self._close(rule, incident, f"{duration(rule.resume_after)} have passed, and it has a fresh limit")
        self._context.totals.forgive([incident], now)
        return [] if incident.repeat else lines

    def _close_if_over(self, meter: Meter, incident: Incident, verdicts: list[Verdict], now: float) -> list[str]:
        rule = meter.rule
        if rule.auto_resume and rule.per and incident.period is not None and incident.period < rule.per.start(now):
            return self._close(rule, incident, f"a new {rule.per.unit} has begun")
        if self._context.state.needs_resume(incident) or self._still_refusing(meter, incident, now):
            return []
        if rule.measure == "rate" and not all(self._pollers[source].has_read for source in rule.sources):
            return []  # What runs now is not known yet.
        # A period that is over keeps open only the incident that it opened after its end.
        opened_late = rule.per is not None and incident.period != rule.per.start(incident.opened)
        if any(v.crossed and (not v.late or (opened_late and v.period == incident.period)) for v in verdicts):
            return []
        return self._close(rule, incident, "it is back under its limit")

    def _close(self, rule: Rule, incident: Incident, why: str) -> list[str]:
        self._incidents.close(incident, why)
        self._context.totals.forget_leak(incident)
        self._full_at.pop(incident.id, None)
        verb = "resumed" if incident.holds_something else "cleared"
        return [f"{rule.name} {verb}{self._for(rule, incident.group)}: {why}"]

    def _still_refusing(self, meter: Meter, incident: Incident, now: float) -> bool:
        """A refusal leaves the total just under the limit, which is no reason to clear its incident."""
        if incident.refusal is None or not isinstance(meter, ChargeMeter):
            return False
        (at, need), rule = incident.refusal, meter.rule
        if at < rule.reaches_back_to(now + rule.lag):
            return False
        if meter.spent(incident.group, now) + need > meter.limit(incident.group, now):
            self._full_at[incident.id] = now
            return True
        return rule.within is not None and now - self._full_at.get(incident.id, at) < _ROOM_FOR

    def _new_level(self, rule: Rule, group: str, verdicts: list[Verdict]) -> float:
        """A `warn_at` percentage that the group has passed and is yet to be warned of, or 0."""
        if not rule.warn_at:
            return 0
        warned, verdict = self._context.state.memory_of(rule.name).warned, verdicts[0] if verdicts else None
        period, told = warned.get(group, (None, 0))
        if group in warned and (verdict is None or verdict.period != period or _has_ebbed(rule, verdict)):
            del warned[group]
            self._context.offers.withdraw({(rule.name, group)})
            told = 0
            self._context.store.touch()
        if verdict is None or (percent := rule.warning_reached(verdict.value, verdict.limit)) <= told:
            return 0
        if verdict.crossed or any(incident.cause != "blind" for incident in self._incidents.over(rule.name, group)):
            warned[group] = verdict.period, percent  # The trip says more than a warning would.
            self._context.store.touch()
            return 0
        return percent

    def _warn(self, meter: Meter, groups: list[str]) -> None:
        context, rule, lines = self._context, meter.rule, {}
        for group in groups:
            verdicts = meter.verdicts_of(group, context.runtime.now())
            if percent := self._new_level(rule, group, verdicts):
                context.state.memory_of(rule.name).warned[group] = verdicts[0].period, percent
                figures = messages.standing(rule, verdicts[0], subscription=context.on_subscription(rule.sources))
                lines[rule.name, group] = f"{rule.name} has passed {percent:g}%{self._for(rule, group)}: {figures}"
        if lines:
            alert = Alert(
                level="warning",
                host=context.outbox.host,
                headlines=tuple(messages.first_few(list(lines.values()))),
                dry_run=context.config.is_dry_run(rule.name),
                warns_of=tuple(lines)[: messages.MOST_LINES],
            )
            context.outbox.post(alert, rule.alert)
            context.store.touch()


def _has_ebbed(rule: Rule, verdict: Verdict) -> bool:
    """Whether it is well below the lowest warning level. In a period, only a resume or a revision does that."""
    return verdict.value * 100 < _WARN_AGAIN_BELOW * rule.warn_at[0] * verdict.limit
