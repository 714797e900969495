"""`stop`: trips rules by hand. Such an incident has no limit to fall back under, so only `resume` closes it."""

from functools import partial

from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import Reply, StopRequest
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import Incident
from spend_watchdog.engine import messages
from spend_watchdog.engine.commands.common import Caller, Later, group_of, require_known
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer
from spend_watchdog.engine.judge import Judge


def run(context: Context, judge: Judge, enforcer: Enforcer, request: StopRequest, caller: Caller) -> Later:
    """All of the rules or none."""
    groups, cautions = [], []
    for name in dict.fromkeys(request.rules):
        require_known(name, context.config.rules)
        rule = context.config.rules[name]
        if rule.each and rule.where and request.value is None:
            # Its targets know nothing of `where`. They keep within it only when narrowed to one value.
            example = messages.command(
                context.config, "stop", name, "--value", rule.each.upper(), program=caller.program
            )
            raise Refusal(f"{name} has where, so its targets may select more than it counts. Name one:\n  {example}")
        group, unseen = group_of(context, rule, request.value)
        targets = (enforcer.targets[target] for target in rule.stop)
        if unseen and rule.each and any(target.may_widen and target.narrows(rule.each) for target in targets):
            raise Refusal(f"nothing was stopped, as a guess could hit the wrong {rule.each}. {unseen[0]}")
        groups.append((rule, group))
        cautions += unseen
    return trip(context, judge, groups, caller, cautions)


def trip(context: Context, judge: Judge, groups: list[tuple[Rule, str]], caller: Caller, cautions: list[str]) -> Later:
    incidents = []
    for rule, group in groups:
        whom = messages.for_group(rule.each, group, context.names())
        headline = f"{rule.name} tripped{whom}: stopped{caller.by or ' by hand'}"
        incidents.append(context.incidents.find(rule.name, group, "hand") or judge.open(rule, group, "hand", headline))
    return Later(
        is_done=lambda _: not any(incident.is_stopping for incident in incidents),
        reply=partial(_account, incidents, caller, cautions),
    )


def _account(incidents: list[Incident], caller: Caller, cautions: list[str], context: Context) -> Reply:
    stops = [pair for incident in incidents for pair in incident.stops.items()]
    lines = [f"{incident.headline}." for incident in incidents]
    lines += dict.fromkeys(context.names().in_text(messages.stop_line(name, stop)) for name, stop in stops)
    lines += dict.fromkeys(context.names().in_text(f"{name}: {note}") for name, stop in stops for note in stop.notes)
    if not stops:
        lines.append(messages.nothing_stopped(context.config, incidents))
    lines += [*cautions, *(f"To resume: {command}" for command in context.resume_commands(incidents, caller.program))]
    return Reply(lines, int(any(stop.state in ("failed", "stopping") for _, stop in stops)))
