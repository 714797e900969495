"""`resume` and `ack`, whichever way they arrive."""

from collections.abc import Callable
from typing import NamedTuple

from spend_watchdog.config.values import parse_count, parse_money, suggestion
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import AckRequest, Command, Reply, ResumeRequest
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import Hold, Incident
from spend_watchdog.core.text import counted, listed, safe
from spend_watchdog.core.units import quantity
from spend_watchdog.engine import messages
from spend_watchdog.engine.announcer import Announcer
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer

_UNDO_WAIT = 60  # Seconds for which the reply to a resume waits for its undos.


class _Resumed(NamedTuple):
    incidents: list[Incident]
    lines: list[str]
    holds: list[Hold]  # All that were held beforehand.
    at: float


class Commands:
    def __init__(self, context: Context, enforcer: Enforcer, announcer: Announcer) -> None:
        self._context = context
        self._enforcer = enforcer
        self._announcer = announcer
        self._pending: list[tuple[Callable[[Reply], None], Reply | _Resumed]] = []

    def take_over(self, previous: "Commands") -> None:
        self._pending = previous._pending

    def carry_out(self, command: Command) -> None:
        request, context = command.request, self._context
        try:
            result = _acknowledge(context, request) if isinstance(request, AckRequest) else self._resume(request)
        except Refusal as refusal:
            result = Reply([str(refusal)], 2)
        self._pending.append((command.reply, result))

    def reply(self) -> None:
        """Call after the state is saved."""
        pending, self._pending = self._pending, []
        for reply, result in pending:
            if isinstance(result, Reply):
                reply(result)
            elif self._enforcer.settled or self._context.runtime.monotonic() > result.at + _UNDO_WAIT:
                reply(_account(self._context, result))
            else:
                self._pending.append((reply, result))

    def _resume(self, request: ResumeRequest) -> _Resumed:
        """Close the incidents asked for, all or none. The enforcer then undoes their holds. Nothing is started."""
        context = self._context
        self._announcer.flush()
        chosen = _chosen(context, request)
        allowances = [_allowance(context, incident, request, chosen) for incident in chosen]
        if request.allow is not None and not any(allowances):
            raise Refusal("--allow is for a tripped rule with per: day, week or month, and none was named")
        _refuse_mixed_units(context, [incident for incident, allow in zip(chosen, allowances, strict=True) if allow])
        holds = list(context.state.holds.values())
        lines = [_lift(context, incident, allow, request) for incident, allow in zip(chosen, allowances, strict=True)]
        context.totals.forgive(chosen, context.runtime.now())
        for channel in context.config.alerts:
            pairs = zip(chosen, lines, strict=True)
            if own := [line for incident, line in pairs if channel in context.channels_of(incident)]:
                context.outbox.queue(context.outbox.alert("info", *messages.first_few(own)), channel)
        self._enforcer.undo.retry_now()
        return _Resumed(chosen, lines, holds, context.runtime.monotonic())


def _acknowledge(context: Context, request: AckRequest) -> Reply:
    """Someone is awake. Stops stay as they are."""
    calls = context.outbox.silence()
    for incident in context.incidents:
        if not incident.acknowledged:
            incident.acknowledged = True
            context.incidents.note(incident.id, "acknowledged", f"by {safe(request.acknowledged_by, 40) or 'someone'}")
    lines = messages.first_few([f"Acknowledged: {incident.headline}." for incident in context.incidents])
    lines.append(f"Stopped calling {counted(calls, 'number')}." if calls else "No call was waiting to ring.")
    if any(map(context.state.needs_resume, context.incidents)):
        lines.append("The stops still hold, until you resume them.")
    return Reply(lines, 0)


def _lift(context: Context, incident: Incident, allow: int | None, request: ResumeRequest) -> str:
    """Close one incident, and say what that means."""
    rule = context.config.rules.get(incident.rule)
    line = f"{incident.rule} resumed{messages.for_group(incident.each, incident.group, context.names())}"
    line += f" by {safe(request.by, 40)}" if request.by else ""
    if incident.cause == "limit":  # Also for a rule that has left the config: it may come back.
        context.resumes.draw_line(incident, allow)
        if allow and rule and rule.per:
            line += f", with {quantity(rule.measure, allow)} allowed for the rest of the {rule.per.unit}"
    elif rule:  # No line is drawn: the day's spend did not cause this stop, and still counts towards its limit.
        health = context.store.health
        blind = [name for name in rule.sources if name not in health or health[name].state != "ok"]
        context.resumes.excuse(rule.name, blind)
        line += f"; it does not stop again for {listed(blind)}" if blind else ""
    context.incidents.close(incident, line)
    return line


def _account(context: Context, resumed: _Resumed) -> Reply:
    """What to tell the user once the undos have been tried."""
    state = context.state
    lines = messages.first_few([f"{line}." for line in resumed.lines]) or [
        "Nothing to resume: no such incident is open."
    ]
    if restored := [hold.label for hold in resumed.holds if hold.id not in state.holds]:
        lines.append(f"Restored: {listed(restored, 20)}.")
    owed = state.owed()
    lines += [f"NOT restored: {hold.label}: {hold.error or 'still trying'}." for hold in owed]
    stops = [stop for incident in resumed.incidents if incident.holds_something for stop in incident.stops.values()]
    lines += dict.fromkeys(hint for stop in stops for hint in stop.hints)
    holding = [incident for incident in state.incidents if state.needs_resume(incident)]
    for incident in holding[: messages.MOST_LINES]:
        held = [hold.label for hold in state.holds_of(incident)]
        targets = ", ".join(incident.stops)
        what = f"{targets} ({listed(held)})" if targets and held else targets or listed(held)
        (command,) = messages.resume_commands(context.config, [incident], context.runtime.now())
        lines.append(f"Still held by {incident.rule}: {what}. To lift that: {command}")
    if len(holding) > messages.MOST_LINES:
        lines.append(f"And {len(holding) - messages.MOST_LINES:,} more.")
    return Reply(lines, 1 if owed else 0)


def _chosen(context: Context, request: ResumeRequest) -> list[Incident]:
    incidents = context.state.incidents
    known = list(dict.fromkeys([*context.config.rules, *(incident.rule for incident in incidents)]))
    for name in request.rules:
        if name not in known:
            raise Refusal(f'no rule is named "{safe(name)}". {suggestion(name, known)}')
    chosen = [incident for incident in incidents if not request.rules or incident.rule in request.rules]
    if request.value is None or not chosen:
        return chosen
    values, names = [incident.group for incident in chosen if incident.each], context.names()
    if request.value in values:
        meant = {request.value}
    else:
        bound = {ids[request.value] for ids in context.key_ids().values() if request.value in ids}
        meant = {value for value in values if (value in bound if bound else names.get(value) == request.value)}
    if len(meant) > 1:
        raise Refusal(f'several keys are named "{safe(request.value)}". Give an id: {listed(sorted(meant), 20)}.')
    if not meant:
        tripped = listed([messages.named(value, names) for value in values], 20)
        hint = f"Tripped: {tripped}." if values else "--value is for a rule with each."
        raise Refusal(f'no incident is open for "{safe(request.value)}". {hint}')
    return [incident for incident in chosen if incident.group in meant]


def _allowance(context: Context, incident: Incident, request: ResumeRequest, chosen: list[Incident]) -> int | None:
    rule, now = context.config.rules.get(incident.rule), context.runtime.now()
    if rule is None or rule.per is None or incident.cause != "limit":
        return None
    if request.allow is not None:
        try:
            return parse_money(request.allow) if rule.measure == "spend" else parse_count(request.allow)
        except ValueError as error:
            raise Refusal(f'--allow "{safe(request.allow)}" {error}') from None
    if messages.needs_allowance(incident, rule, now):
        commands = "\n  ".join(messages.resume_commands(context.config, chosen, now))
        raise Refusal(
            f"{rule.name} has used up its limit for this {rule.per.unit}, so nothing was resumed. "
            f"Say how much more it may use, for example:\n  {commands}"
        )
    return None


def _refuse_mixed_units(context: Context, allowed: list[Incident]) -> None:
    by_measure: dict[str, Rule] = {}
    for incident in allowed:
        rule = context.config.rules[incident.rule]
        by_measure.setdefault(rule.measure, rule)
    if len(by_measure) > 1:
        one, other, *_ = by_measure.values()
        raise Refusal(
            f"--allow would be {one.measure} to {one.name} and {other.measure} to {other.name}. "
            "Resume them one at a time"
        )
