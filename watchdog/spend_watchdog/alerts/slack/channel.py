"""The settings, and the channel that only posts."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from spend_watchdog.alerts.slack.text import render
from spend_watchdog.clients import slack
from spend_watchdog.config.settings import AlertSettings, Config
from spend_watchdog.config.traits import Machine, Suggestion
from spend_watchdog.config.values import SecretText, SecretUrl, Text, Url, Words, typed
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.ports import Channel
from spend_watchdog.host import children

_DEADLINE = 15


def _user_id(text: str) -> str:
    if not re.fullmatch(r"[UW][A-Z0-9_]\w*", text):
        raise ValueError("is not a Slack user id, such as U012AB3CD. In a profile, choose Copy member ID")
    return text


class SlackSettings(AlertSettings):
    webhook_url: SecretUrl | None = None
    token: SecretText | None = None
    channel: Text | None = None
    base_url: Url = "https://slack.com/api/"
    app_token: SecretText | None = None
    operators: Words[Annotated[str, typed(_user_id, str)]] = ()

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion:
        is_set = machine.first_set("SLACK_WEBHOOK_URL")
        return Suggestion("team", {"webhook_url": "${SLACK_WEBHOOK_URL}"}, commented_out=not is_set)

    def build(self, config: Config) -> Channel:
        if not self.app_token:
            return Slack(self)
        from spend_watchdog.alerts.slack.app import SlackApp

        assert self.token and self.channel
        return SlackApp(self.base_url, self.token, self.channel, self.app_token, self.operators)

    def has_buttons(self) -> bool:
        return self.app_token is not None

    def origin(self) -> dict[str, Any]:
        return {key: value for key, value in super().origin().items() if key not in ("app_token", "operators")}

    def cautions(self, name: str, config: Config) -> Iterator[str]:
        if self.app_token and not self.operators:
            yield f"alert {name} lists no operators, so nobody may use its buttons or its slash command"

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if self.webhook_url:
            for key in sorted(self.model_fields_set & {"app_token", "operators"}):
                yield key, "needs token and channel in place of webhook_url, since a webhook cannot carry buttons"
            for key in sorted(self.model_fields_set & {"token", "channel", "base_url"}):
                yield key, "does not go with webhook_url, which is tied to one channel. Keep one of them"
        elif not (self.token and self.channel):
            yield "", "needs webhook_url, or both token and channel"
        elif self.operators and not self.app_token:
            yield "operators", "needs app_token, without which there are no buttons"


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
