"""Apprise, which would add 40 MiB to the daemon. Call these with `children.call`."""

import logging
import re
from urllib.parse import unquote

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import conceal


def fault_in(url: str) -> str | None:
    """Apprise's own reasons quote the URL, so they are not passed on."""
    from apprise import Apprise

    if Apprise().add(url):
        return None
    return "is not a URL that Apprise accepts, such as ntfys://ntfy.sh/TOPIC or mailtos://USER:PASSWORD@example.com"


def notify(url: str, title: str, body: str, kind: str) -> None:
    from apprise import Apprise, NotifyFormat

    services = Apprise()
    if not services.add(url):
        raise Failure("Apprise does not accept its url", permanent=True)
    result = services.notify(body, title, kind, body_format=NotifyFormat.TEXT, log_level=logging.WARNING)
    if not result:
        for part in re.split(r"[/:@?&=,]", url):  # Which of them is the secret depends on the service.
            conceal(part)
            conceal(unquote(part))
        said = "; ".join(dict.fromkeys(entry.message for entry in result.logs()))
        raise Failure(said or "Apprise could not deliver it")
