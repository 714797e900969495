"""A press of an alert's button. It runs the usual command, on only what that alert was about."""

from dataclasses import replace

from spend_watchdog.core.alerts import TEST_BUTTON, Alert, Button
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import Reply
from spend_watchdog.engine import messages
from spend_watchdog.engine.commands import ack, allow, resume, stop
from spend_watchdog.engine.commands.common import Caller, Later
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer
from spend_watchdog.engine.judge import Judge

_OUT_OF_DATE = "That button has been used or is out of date, so nothing was changed. Ask for the status."


def run(context: Context, judge: Judge, enforcer: Enforcer, token: str, caller: Caller) -> Reply | Later:
    if token == TEST_BUTTON.token:
        return Reply([f"The buttons work: the watchdog on {context.config.host} heard {caller.name}."], 0)
    if not (found := context.offers.find(token)):
        raise Refusal(_OUT_OF_DATE)
    offer, button = found
    if offer.alert.warns_of:
        result = _on_warning(context, judge, offer.alert, button, caller)
    else:
        result = _on_incidents(context, enforcer, offer.alert, button, caller)
    context.offers.use(offer, button, f"{caller.name} pressed {button.label}.")

    def with_alert(reply: Reply) -> Reply:
        return replace(reply, lines=[*offer.pressed, *reply.lines], alert=offer.alert)

    if isinstance(result, Reply):
        return with_alert(result)
    return Later(result.is_done, lambda context: with_alert(result.reply(context)))


def _on_warning(context: Context, judge: Judge, alert: Alert, button: Button, caller: Caller) -> Reply | Later:
    rule, groups = context.config.rules[alert.warns_of[0][0]], [group for _, group in alert.warns_of]
    if button.allowance:
        return Reply(allow.grant(context, judge, rule, groups, button.allowance[1], caller), 0)
    return stop.trip(context, judge, [(rule, group) for group in groups], caller, [])


def _on_incidents(context: Context, enforcer: Enforcer, alert: Alert, button: Button, caller: Caller) -> Reply | Later:
    if button.action == "ack":
        if incidents := list(context.offers.open_incidents(alert)):
            return ack.run(context, incidents, caller)
        raise Refusal(_OUT_OF_DATE)
    lifts: resume.Lifts = []
    for incident in context.offers.liftable(alert):
        rule = context.config.rules.get(incident.rule)
        # By the next morning no allowance is needed, and granting one would shrink the new day's limit to it.
        if not messages.needs_allowance(incident, rule, context.runtime.now()):
            lifts.append((incident, None))
        elif rule and button.allowance and button.allowance[0] == rule.measure:
            lifts.append((incident, button.allowance[1]))
    if not lifts:
        raise Refusal(_OUT_OF_DATE)
    return resume.lift(context, enforcer, lifts, caller)
