"""`type: slack`, by incoming webhook or bot token."""

import html
from collections.abc import Iterator

from spend_watchdog.clients import slack
from spend_watchdog.config.settings import AlertSettings, Config
from spend_watchdog.config.traits import Machine, Suggestion
from spend_watchdog.config.values import SecretText, SecretUrl, Text, Url
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.ports import Channel
from spend_watchdog.host import children

_DEADLINE = 15
_LONGEST = 3900  # Slack splits a longer text.


class SlackSettings(AlertSettings):
    webhook_url: SecretUrl | None = None
    token: SecretText | None = None
    channel: Text | None = None
    base_url: Url = "https://slack.com/api/"

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion:
        is_set = machine.first_set("SLACK_WEBHOOK_URL")
        return Suggestion("team", {"webhook_url": "${SLACK_WEBHOOK_URL}"}, commented_out=not is_set)

    def build(self, config: Config) -> Channel:
        return Slack(self)

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if self.webhook_url:
            for key in sorted(self.model_fields_set & {"token", "channel", "base_url"}):
                yield key, "does not go with webhook_url, which is tied to one channel. Keep one of them"
        elif not (self.token and self.channel):
            yield "", "needs webhook_url, or both token and channel"


class Slack(Channel):
    def __init__(self, settings: SlackSettings) -> None:
        self._settings = settings

    def send(self, alert: Alert, recipient: str) -> None:
        settings, text = self._settings, render(alert)
        if settings.webhook_url:
            children.call(_DEADLINE, slack.post_to_webhook, settings.webhook_url.reveal(), text)
        else:
            assert settings.token and settings.channel
            token = settings.token.reveal()
            children.call(_DEADLINE, slack.post_as_bot, settings.base_url, token, settings.channel, text)


def render(alert: Alert) -> str:
    """Escaped, and cut by whole lines from the end of the details, so that the command stays."""
    lines = [html.escape(line, quote=False) for line in alert.lines()]
    body, commands = lines[: len(lines) - len(alert.commands)], lines[len(lines) - len(alert.commands) :]
    cut: list[str] = []
    while len(body) > 1 and len("\n".join([*body, *cut, *commands])) > _LONGEST:
        body.pop()
        cut = ["(More in: spend-watchdog status)"]
    return "\n".join([*body, *cut, *commands])
