"""`ack`: someone is awake. Stops stay as they are."""

from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.inbox import Reply
from spend_watchdog.core.state import Incident
from spend_watchdog.core.text import counted
from spend_watchdog.engine import messages
from spend_watchdog.engine.commands.common import Caller
from spend_watchdog.engine.context import Context


def run(context: Context, incidents: list[Incident], caller: Caller) -> Reply:
    """Calls go on if they are also about an incident that nobody has acknowledged."""
    ids = {incident.id for incident in incidents}
    others = [incident for incident in context.incidents if incident.id not in ids]
    unheard = {incident.id for incident in others if not incident.acknowledged}

    def is_heard(alert: Alert) -> bool:
        return not others or (not ids.isdisjoint(alert.incidents) and unheard.isdisjoint(alert.incidents))

    calls = context.outbox.silence(is_heard)
    for incident in incidents:
        if calls or not incident.acknowledged:
            incident.acknowledged = True
            context.incidents.note(incident.id, "acknowledged", f"by {caller.name or 'someone'}")
    lines = messages.first_few([f"Acknowledged: {incident.headline}." for incident in incidents])
    if calls or not unheard:
        lines.append(f"Stopped calling {counted(calls, 'number')}." if calls else "No call was waiting to ring.")
    if unheard:
        lines.append(f"Not acknowledged: {counted(len(unheard), 'other incident')}.")
    if any(map(context.state.needs_resume, incidents)):
        lines.append("The stops still hold, until you resume them.")
    return Reply(lines, 0)
