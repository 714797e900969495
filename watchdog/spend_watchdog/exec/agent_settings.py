"""Base URLs in Claude Code's settings files. They override the variable, so `exec` has its proxy meter their hosts."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from spend_watchdog.exec.hosts import Host, parse_host


def hosts_in_settings(environment: Mapping[str, str]) -> tuple[tuple[Host, ...], tuple[Host, ...]]:
    """Those that are called over HTTPS, and those that are called over plain HTTP."""
    secure, plain = [], []
    for text in _base_urls(environment):
        with suppress(ValueError):  # No certificate can be made for an IP address.
            if (url := urlsplit(text)).scheme == "https":
                secure.append(parse_host(url.netloc.rpartition("@")[2]))
            elif url.scheme == "http" and url.hostname:
                plain.append(Host(url.hostname, url.port or 80))
    return tuple(secure), tuple(plain)


def _base_urls(environment: Mapping[str, str]) -> Iterator[str]:
    own = Path(environment.get("CLAUDE_CONFIG_DIR") or Path(environment.get("HOME", "/"), ".claude"))
    for file in (own / "settings.json", Path(".claude/settings.json"), Path(".claude/settings.local.json")):
        # Most have no such setting, and Claude Code itself says what is wrong with a file.
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if file.is_file():
                yield str(json.loads(file.read_bytes())["env"]["ANTHROPIC_BASE_URL"]).strip()
