"""`type: sms`, through Twilio. A text fits two segments, and its delivery is checked."""

import unicodedata
from typing import Annotated

from pydantic import Field

from spend_watchdog.clients import twilio
from spend_watchdog.config.settings import AlertSettings, Config, MinLevel
from spend_watchdog.config.traits import Machine, Suggestion
from spend_watchdog.config.values import Phone, SecretText, Url, Words
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.names import shortened
from spend_watchdog.core.ports import Channel, Undelivered
from spend_watchdog.host import children

DEADLINE = 15
TWO_SEGMENTS = 305  # 2 x 153, less one: an escaped character is never split between segments.
_ESCAPED = frozenset("^{}[]~|\\")
_FALLBACK_COMMAND = "See: spend-watchdog status"
_LONGEST_COMMAND = 170


class TwilioSettings(AlertSettings):
    paid = True

    account_sid: SecretText
    auth_token: SecretText
    sender: Phone = Field(alias="from")
    to: Annotated[Words[Phone], Field(min_length=1)]
    base_url: Url | None = None

    def recipients(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.to))

    def account(self) -> twilio.TwilioAccount:
        return {"sid": self.account_sid.reveal(), "token": self.auth_token.reveal(), "base_url": self.base_url}


class SmsSettings(TwilioSettings):
    min_level: MinLevel = "warning"

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion:
        settings = {"type": "sms  # Or call, which rings until you acknowledge it."}
        settings |= {"account_sid": "${TWILIO_ACCOUNT_SID}", "auth_token": "${TWILIO_AUTH_TOKEN}"}
        return Suggestion("phone", settings | {"from": "+12025550100", "to": "+12025550123"}, commented_out=True)

    def build(self, config: Config) -> Channel:
        return Sms(self)


class Sms(Channel):
    def __init__(self, settings: SmsSettings) -> None:
        self._settings = settings

    def send(self, alert: Alert, recipient: str) -> str:
        account, sender = self._settings.account(), self._settings.sender
        return children.call(DEADLINE, twilio.send_message, account, sender, recipient, render(alert))

    def arrived(self, receipt: str) -> bool:
        status, why = children.call(DEADLINE, twilio.message_status, self._settings.account(), receipt)
        if status in ("undelivered", "failed", "canceled"):
            said = f"Twilio queued the text, then reported it {status}"
            raise Undelivered(f"{said}: {why}" if why else said, permanent=True)
        return status in ("delivered", "read")


def render(alert: Alert) -> str:
    """The origin and the command stay whole. The lines between them share what room is left."""
    mode = " (dry-run)" if alert.dry_run else ""
    origin = _gsm(f"{alert.level.upper()} {alert.host[:24]}{mode}: ")
    command = "".join(f"\n{line}" for line in alert.commands)
    if command != _gsm(command) or _size(command) > _LONGEST_COMMAND:
        command = f"\n{_FALLBACK_COMMAND}"  # A command that is altered is worse than none.
    room = TWO_SEGMENTS - _size(origin) - _size(command)
    first, *others = alert.headlines
    # With many headlines, the fate of the stops must not be what gets pushed out.
    lines = [_gsm(shortened(line)) for line in (first, *others[:2], *alert.brief[:1], *others[2:], *alert.brief[1:])]
    while len(lines) > 1 and _size("\n".join(_cut(line, 70) for line in lines)) > room:
        lines.pop()
    width = room
    while _size("\n".join(_cut(line, width) for line in lines)) > room:
        width -= 1
    return origin + "\n".join(_cut(line, width) for line in lines) + command


def _gsm(text: str) -> str:
    """One character outside GSM-7 would more than halve what a segment holds."""
    plain = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return "".join("'" if c == "`" else c if " " <= c <= "~" or c == "\n" else "?" for c in plain)


def _size(text: str) -> int:
    return len(text) + sum(c in _ESCAPED for c in text)


def _cut(line: str, width: int) -> str:
    """From the middle, where the names are: the rule comes first and the figures last."""
    if len(line) <= width:
        return line
    head = (width - 2) // 2
    return f"{line[:head]}..{line[len(line) - (width - 2 - head) :]}"
