"""`type: apprise`: email, PagerDuty, ntfy and the other services that Apprise has a URL for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from spend_watchdog.clients import apprise
from spend_watchdog.config.settings import AlertSettings, Config
from spend_watchdog.config.traits import NTFY_VARIABLE, Machine, Suggestion
from spend_watchdog.config.values import SecretText
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Channel
from spend_watchdog.core.text import safe
from spend_watchdog.host import children

_DEADLINE = 25
_TYPES = {"info": "info", "warning": "warning", "critical": "failure"}
# Apprise escapes HTML, but lets the mentions of chat services through.
_MENTION = re.compile(r"<(?=[!@#])|@(?=(?:everyone|here|channel|all|room)\b)")


class AppriseSettings(AlertSettings):
    url: SecretText

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion:
        remark = "Your phone. The URL is ntfys://ntfy.sh/TOPIC, with a topic that nobody can guess."
        is_set = machine.first_set(NTFY_VARIABLE)
        return Suggestion("ntfy", {"url": f"${{{NTFY_VARIABLE}}}"}, remark, commented_out=not is_set)

    def build(self, config: Config) -> Channel:
        return Apprise(self)

    def origin(self) -> dict[str, Any]:
        return {"type": self.type, "service": self.url.reveal().partition(":")[0]}  # The rest may hold a password.

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        with suppress(Failure):  # The URL is not set here, or the host is too loaded to ask.
            if why := children.call(_DEADLINE, apprise.fault_in, self.url.reveal()):
                yield "url", why


class Apprise(Channel):
    def __init__(self, settings: AppriseSettings) -> None:
        self._settings = settings

    def send(self, alert: Alert, recipient: str) -> None:
        lines = [_MENTION.sub(r"\g<0> ", line) for line in alert.lines()]
        # Some services show only the title, some only the body, and Apprise joins the two for others.
        body = "\n".join([lines[0].removeprefix(f"{alert.origin}: "), *lines[1:]])
        url = self._settings.url.reveal()
        children.call(_DEADLINE, apprise.notify, url, safe(lines[0], 200), body, _TYPES[alert.level])
