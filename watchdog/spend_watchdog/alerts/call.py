"""`type: call`, through Twilio: a voice reads the alert out, and the outbox rings again until someone reacts."""

from spend_watchdog.alerts.sms import DEADLINE, TwilioSettings
from spend_watchdog.clients import twilio
from spend_watchdog.config.settings import Config, MinLevel
from spend_watchdog.config.values import Interval
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.names import shortened
from spend_watchdog.core.ports import Channel, Undelivered
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.host import children

_LONGEST = 600  # Even if every character needs escaping, the script stays under Twilio's 4,000.


class CallSettings(TwilioSettings):
    min_level: MinLevel = "critical"
    repeat: Interval = 5 * MINUTE

    def build(self, config: Config) -> Channel:
        return PhoneCall(self)

    def repeat_after(self) -> float:
        return self.repeat


class PhoneCall(Channel):
    def __init__(self, settings: CallSettings) -> None:
        self._settings = settings

    def send(self, alert: Alert, recipient: str) -> str:
        settings = self._settings
        return children.call(DEADLINE, twilio.place_call, settings.account(), settings.sender, recipient, speech(alert))

    def arrived(self, receipt: str) -> bool:
        status = children.call(DEADLINE, twilio.call_status, self._settings.account(), receipt)
        if status in ("failed", "canceled"):
            raise Undelivered(f"Twilio queued the call, then reported it {status}", permanent=True)
        if status in ("busy", "no-answer"):
            raise Undelivered(f"the call was not answered ({status})")
        return status in ("in-progress", "completed")


def speech(alert: Alert) -> str:
    """What happened and whether it was stopped. Nobody can take down a command by ear."""
    lines = (safe(shortened(line), 200).rstrip(".") + "." for line in (*alert.headlines[:2], *alert.brief[:2]))
    mode = ", in dry-run" if alert.dry_run else ""
    news = safe(f"This is spend watchdog on {alert.host}{mode}. {' '.join(lines)}", _LONGEST)
    repeats = alert.level == "critical" and alert.incidents
    return f"{news} To stop these calls, run spend watchdog ack." if repeats else news
