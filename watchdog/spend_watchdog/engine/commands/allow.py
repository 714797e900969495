"""`allow`: raises the limit of a `per` rule that has not tripped, for this period."""

from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import AllowRequest, Reply
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import Incident
from spend_watchdog.core.text import counted, listed, safe
from spend_watchdog.engine import messages
from spend_watchdog.engine.commands.common import Caller, group_of, parse_amount, require_known
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.judge import Judge
from spend_watchdog.store.journal import NO_INCIDENT


def run(context: Context, judge: Judge, request: AllowRequest, caller: Caller) -> Reply:
    require_known(request.rule, context.config.rules)
    rule = context.config.rules[request.rule]
    if not rule.per:
        others = [other.name for other in context.config.rules.values() if other.per]
        hint = f" These do: {listed(others)}." if others else ""
        raise Refusal(f"allow is for a rule with per: day, week or month, and {rule.name} has none.{hint}")
    amount = parse_amount(rule, request.amount)
    group, cautions = group_of(context, rule, request.value)
    if incidents := [incident for incident in context.incidents.over(rule.name, group) if incident.cause != "blind"]:
        title, more = context.title(rule.name, rule.each, group), messages.amount(rule.measure, amount)
        steps = _steps(context, rule, incidents, request, amount)
        commands = "".join(f"\n  {messages.command(context.config, *words, program=caller.program)}" for words in steps)
        raise Refusal(f"{title} has tripped already. To lift that, with {more} more:{commands}")
    if not group and (tripped := len(context.incidents.groups(rule.name))):
        cautions.append(f"That resumes nothing: {counted(tripped, 'value')} had tripped already.")
    return Reply([*grant(context, judge, rule, [group], amount, caller), *cautions], 0)


def _steps(
    context: Context, rule: Rule, incidents: list[Incident], request: AllowRequest, amount: int
) -> list[list[str]]:
    """`resume --allow` takes the place of the period's limit, so it suits only a limit that is used up."""
    value = [] if request.value is None else ["--value", safe(request.value, 200)]
    resume = ["resume", rule.name, *(value if any(incident.group for incident in incidents) else [])]
    more = messages.as_typed(rule.measure, amount)
    if any(messages.needs_allowance(incident, rule, context.runtime.now()) for incident in incidents):
        return [[*resume, "--allow", more]]
    return [resume, ["allow", rule.name, more, *value]]


def grant(context: Context, judge: Judge, rule: Rule, groups: list[str], amount: int, caller: Caller) -> list[str]:
    assert rule.per
    meter, lines = context.totals.meters[rule.name], []
    for group in groups:
        context.resumes.allow(rule.name, group, amount)
        judge.warn_afresh(meter, group)
        if group or not rule.each:
            meter.changed[group] = None
        whom = context.title(rule.name, rule.each, group) + (
            f" for each {rule.each}" if rule.each and not group else ""
        )
        more, limit = (messages.amount(rule.measure, n) for n in (amount, meter.limit(group, context.runtime.now())))
        lines.append(f"{whom} is allowed {more} more{caller.by}, so its limit {messages.window(rule)} is {limit}.")
        context.incidents.note(NO_INCIDENT, "allowed", lines[-1])
    context.outbox.post(context.outbox.alert("info", *lines), rule.alert)
    return lines
