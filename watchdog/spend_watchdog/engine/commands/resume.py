"""`resume`: closes incidents. The enforcer then undoes their holds. Nothing is started."""

from dataclasses import replace
from functools import partial

from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import Reply, ResumeRequest
from spend_watchdog.core.state import Hold, Incident
from spend_watchdog.core.text import listed, safe
from spend_watchdog.engine import messages
from spend_watchdog.engine.commands.common import Caller, Later, one_value, parse_amount, require_known
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer

Lifts = list[tuple[Incident, int | None]]  # Each incident with its allowance.


def run(context: Context, enforcer: Enforcer, request: ResumeRequest, caller: Caller) -> Later:
    """All that was asked for or nothing. A refusal ends with the commands that would work."""
    candidates = list(context.incidents)
    try:
        candidates = _of_rules(context, request.rules)
        candidates = _of_value(context, candidates, request.value)
        lifts = _with_allowances(context, candidates, request.allow)
    except Refusal as refusal:
        raise Refusal("\n".join([str(refusal).strip(), *_what_would_work(context, candidates, caller)])) from None
    return lift(context, enforcer, lifts, caller)


def lift(context: Context, enforcer: Enforcer, lifts: Lifts, caller: Caller) -> Later:
    incidents, holds = [incident for incident, _ in lifts], list(context.state.holds.values())
    lines = [_close(context, incident, allow, caller) for incident, allow in lifts]
    context.totals.forgive([incident for incident, allow in lifts if _forgives(incident, allow)], context.runtime.now())
    for channel in context.config.alerts:
        if own := [pair for pair in zip(incidents, lines, strict=True) if channel in context.channels_of(pair[0])]:
            alert = context.outbox.alert("info", *messages.first_few([line for _, line in own]))
            is_outcome = any(stop.told == "stopping" for incident, _ in own for stop in incident.stops.values())
            context.outbox.queue(replace(alert, is_outcome=is_outcome), channel)
    enforcer.undo.retry_now()
    return Later(is_done=lambda enforcer: enforcer.settled, reply=partial(_account, incidents, lines, holds, caller))


def _forgives(incident: Incident, allow: int | None) -> bool:
    """Spend that did not cause a stop still counts towards the limit, unless an allowance takes that limit's place."""
    return incident.cause == "limit" or bool(allow)


def _close(context: Context, incident: Incident, allow: int | None, caller: Caller) -> str:
    """Close one incident, and say what that means."""
    rule = context.config.rules.get(incident.rule)
    line = f"{incident.rule} resumed{messages.for_group(incident.each, incident.group, context.names())}{caller.by}"
    if _forgives(incident, allow):  # Also for a rule that has left the config: it may come back.
        context.resumes.draw_line(incident, allow)
        if allow and rule and rule.per:
            line += f", with {messages.amount(rule.measure, allow)} allowed for the rest of the {rule.per.unit}"
    elif rule and incident.cause == "blind":
        health = context.store.health
        blind = [name for name in rule.sources if name not in health or health[name].state != "ok"]
        context.resumes.excuse(rule.name, blind)
        line += f"; it does not stop again for {listed(blind)}" if blind else ""
    context.incidents.close(incident, line)
    context.totals.forget_leak(incident)
    return line


def _account(closed: list[Incident], said: list[str], holds: list[Hold], caller: Caller, context: Context) -> Reply:
    """What to tell the user once the undos have been tried. `holds` are all that were held beforehand."""
    state, plain = context.state, context.names().in_text
    lines = messages.first_few([f"{line}." for line in said]) or ["Nothing to resume: no such incident is open."]
    if restored := [hold.label for hold in holds if hold.id not in state.holds]:
        lines.append(plain(f"Restored: {listed(restored, 20)}."))
    owed = state.owed()
    lines += [plain(f"NOT restored: {hold.label}: {hold.error or 'still trying'}.") for hold in owed]
    stops = [stop for incident in closed if incident.holds_something for stop in incident.stops.values()]
    lines += dict.fromkeys(hint for stop in stops for hint in stop.hints)
    holding = [incident for incident in state.incidents if state.needs_resume(incident)]
    for incident in holding[: messages.MOST_LINES]:
        held = plain(listed([hold.label for hold in state.holds_of(incident)]))
        targets = ", ".join(incident.stops)
        what = f"{targets} ({held})" if targets and held else targets or held or "its calls"
        (command,) = context.resume_commands([incident], caller.program)
        lines.append(f"Still held by {incident.rule}: {what}. To lift that: {command}")
    if len(holding) > messages.MOST_LINES:
        lines.append(f"And {len(holding) - messages.MOST_LINES:,} more.")
    return Reply(lines, 1 if owed else 0)


def _of_rules(context: Context, names: tuple[str, ...]) -> list[Incident]:
    incidents = context.state.incidents
    known = dict.fromkeys([*context.config.rules, *(incident.rule for incident in incidents)])
    for name in names:
        require_known(name, known)
    return [incident for incident in incidents if not names or incident.rule in names]


def _of_value(context: Context, incidents: list[Incident], text: str | None) -> list[Incident]:
    if text is None or not incidents:
        return incidents
    values = dict.fromkeys(incident.group for incident in incidents if incident.each)
    if (value := one_value(context, safe(text, 200), values)) is None:
        tripped = listed([context.names().shown(value) for value in list(values)[:20]], 20, len(values))
        hint = f"Tripped: {tripped}." if values else "--value is for a rule with each."
        raise Refusal(f'no incident is open for "{safe(text)}". {hint}')
    return [incident for incident in incidents if incident.group == value]


def _with_allowances(context: Context, incidents: list[Incident], text: str | None) -> Lifts:
    rules, now = context.config.rules, context.runtime.now()
    if text is None:
        owing = dict.fromkeys(i.rule for i in incidents if messages.needs_allowance(i, rules.get(i.rule), now))
        if owing:
            raise Refusal(f"nothing was resumed: say how much more {listed(list(owing))} may use in this period.")
        return [(incident, None) for incident in incidents]
    # An allowance takes the place of a limit. Given for one that was crossed, it must not shrink one that was not.
    of_periods = [incident for incident in incidents if incident.rule in rules and rules[incident.rule].per]
    takers = [i for i in of_periods if i.cause == "limit"] or [i for i in of_periods if i.cause == "hand"]
    if not (periodic := [rules[incident.rule] for incident in takers]):
        raise Refusal("--allow is for a tripped rule with per: day, week or month, and none was named.")
    one = periodic[0]
    if other := next((rule for rule in periodic if rule.measure != one.measure), None):
        raise Refusal(f"--allow would be {one.measure} to {one.name} and {other.measure} to {other.name}.")
    amount, ids = parse_amount(one, text), {incident.id for incident in takers}
    return [(incident, amount if incident.id in ids else None) for incident in incidents]


def _what_would_work(context: Context, incidents: list[Incident], caller: Caller) -> list[str]:
    """One command for each rule, so that those that need no allowance can be resumed without granting one."""
    by_rule: dict[str, list[Incident]] = {}
    for incident in incidents:
        by_rule.setdefault(incident.rule, []).append(incident)
    lines = []
    for own in by_rule.values():
        suggested = messages.suggested_allowance(context.config, own, context.runtime.now())
        more = "".join(f", with {messages.amount(*pair)} more" for pair in suggested.items())
        values = len({incident.group for incident in own})
        every = f" for all {values:,} values" if values > 1 else ""
        (command,) = context.resume_commands(own, caller.program)
        lines += [f"To resume {own[0].rule}{every}{more}:", f"  {command}"]
    return lines
