"""`init --ntfy`. Whoever knows a topic can read it, so its address is kept as a secret, beside the config."""

import re
import secrets
from pathlib import Path

from spend_watchdog.config.traits import NTFY_VARIABLE
from spend_watchdog.core.errors import Refusal

PUBLIC_SERVER = "https://ntfy.sh"
_ADDRESS = re.compile(r"(https?://[\w.:@%+~-]+)(/[\w-]{1,64})?/?", re.ASCII)


def secret_file(config: Path) -> Path:
    return config.parent / "credentials" / NTFY_VARIABLE


def topic_address(given: str) -> str:
    """`given` is a topic's address, or a server's, where a topic that nobody can guess is made up."""
    if not (parts := _ADDRESS.fullmatch(given.strip())):
        raise Refusal(f"--ntfy takes the address of a server or a topic, such as {PUBLIC_SERVER}/my-topic")
    return parts[1] + (parts[2] or f"/spend-watchdog-{secrets.token_hex(12)}")


def apprise_url(address: str) -> str:
    """Without the mode, Apprise may take an own server's name for a topic on the public one."""
    return address.replace("http", "ntfy", 1) + "?mode=private"
