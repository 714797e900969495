"""`resume`: lift blocks, draw a line under the spend so far, and start nothing."""

from dataclasses import dataclass, field

from spend_watchdog.config.values import parse_count, parse_money, suggestion
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.rules import Resume, Rule
from spend_watchdog.core.state import Hold, Incident
from spend_watchdog.core.text import listed, safe
from spend_watchdog.core.units import quantity
from spend_watchdog.engine import messages
from spend_watchdog.engine.context import Context


@dataclass(frozen=True)
class ResumeRequest:
    rules: tuple[str, ...] = ()  # None of them means all.
    value: str | None = None
    allow: str | None = None  # As typed: it is dollars to one rule, and tokens or calls to another.
    by: str = ""


@dataclass
class Resumed:
    incidents: list[Incident] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)  # All that were held beforehand.


def resume(context: Context, request: ResumeRequest) -> Resumed:
    """Close the incidents asked for, all or none. The enforcer then undoes their holds."""
    config, now = context.config, context.runtime.now()
    chosen = _chosen(context, request)
    allowances = {incident.id: _allowance(context, incident, request, chosen) for incident in chosen}
    if request.allow is not None and not any(allowances.values()):
        raise Refusal("--allow is for a tripped rule with per: day, week or month, and none was named")
    resumed = Resumed(chosen, holds=list(context.state.holds.values()))
    for incident in chosen:
        rule, allow = config.rules.get(incident.rule), allowances[incident.id]
        line = f"{incident.rule} resumed{messages.for_group(incident.each, incident.group, context.names())}"
        line += f" by {safe(request.by, 40)}" if request.by else ""
        memory = context.state.memory_of(incident.rule)
        if rule and incident.cause == "blind":
            # No line is drawn: the day's spend did not cause this stop, and still counts towards its limit.
            all_health = context.store.health
            memory.blind_excused = [s for s in rule.sources if s not in all_health or all_health[s].state != "ok"]
            line += f"; it does not stop again for {listed(memory.blind_excused)}" if memory.blind_excused else ""
        elif incident.cause == "limit":  # Also for a rule that has left the config: it may come back.
            memory.resumes[incident.group] = Resume(now, context.store.ledger.serial, allow, incident.each)
            memory.warned.pop(incident.group, None)
            if rule and rule.each == incident.each:
                context.totals.meters[rule.name].clear(incident.group)
            elif rule:  # Its `each` has been edited since the trip, so this spend is in other groups now.
                context.totals.rebuild(now)
            if allow and rule and rule.per:
                line += f", with {quantity(rule.measure, allow)} allowed for the rest of the {rule.per.unit}"
        context.close(incident, line)
        resumed.lines.append(line)
    for channel in config.alerts:
        pairs = zip(chosen, resumed.lines, strict=True)
        if lines := [line for incident, line in pairs if channel in context.channels_of(incident)]:
            context.outbox.queue(context.outbox.alert("info", *lines[:10]), channel)
    return resumed


def account(context: Context, resumed: Resumed) -> tuple[list[str], bool]:
    """What to tell the user once the undos have been tried, and whether all of them worked."""
    state = context.state
    lines = [f"{line}." for line in resumed.lines] or ["Nothing to resume: no such incident is open."]
    if restored := [hold.label for hold in resumed.holds if hold.id not in state.holds]:
        lines.append(f"Restored: {listed(restored, 20)}.")
    owed = state.owed()
    lines += [f"NOT restored: {hold.label}: {hold.error or 'still trying'}." for hold in owed]
    stops = [stop for incident in resumed.incidents if incident.holds_something for stop in incident.stops.values()]
    lines += dict.fromkeys(hint for stop in stops for hint in stop.hints)
    for incident in state.incidents:
        if state.needs_resume(incident):
            held = [hold.label for hold in state.holds_of(incident)]
            targets = ", ".join(incident.stops)
            what = f"{targets} ({listed(held)})" if targets and held else targets or listed(held)
            (command,) = messages.resume_commands(context.config, [incident], context.runtime.now())
            lines.append(f"Still held by {incident.rule}: {what}. To lift that: {command}")
    return lines, not owed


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
        _refuse_mixed_units(context, rule, chosen)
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


def _refuse_mixed_units(context: Context, rule: Rule, chosen: list[Incident]) -> None:
    for other in (context.config.rules.get(incident.rule) for incident in chosen if incident.cause == "limit"):
        if other and other.per and other.measure != rule.measure:
            raise Refusal(
                f"--allow would be {rule.measure} to {rule.name} and {other.measure} to {other.name}. "
                "Resume them one at a time"
            )
