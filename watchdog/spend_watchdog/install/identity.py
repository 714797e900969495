"""Running a command as the system service runs. What root may do proves nothing about the service."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from spend_watchdog.config.locations import SYSTEM_CONFIG
from spend_watchdog.core.errors import Failure

# Repeated lines add up in a unit's file but not on systemd-run's command line, so systemd is asked for the sum.
_SUMMED = "User,AmbientCapabilities,CapabilityBoundingSet"
_NOT_COPIED = re.compile(rf"X-|Type|Exec|Restart|Watchdog|Timeout|Notify|{_SUMMED.replace(',', '|')}")


def become_service(config: Path, *words: str) -> None:
    """Under sudo, with the service's config, start the command `words` afresh in the place of this process.

    It then has the service's user, rights, sandbox and credentials. In any other case this just returns.
    """
    if os.geteuid() != 0 or os.path.abspath(config) != str(SYSTEM_CONFIG):
        return
    # Only now, since they bring in the targets, which a config may not use.
    from spend_watchdog.host.systemctl import Manager
    from spend_watchdog.install.files import PROGRAM, UNIT

    manager = Manager(user=False)
    try:
        copied = _service_settings(manager.run("cat", UNIT))
        summed = manager.run("show", f"--property={_SUMMED}", UNIT).splitlines()
    except Failure:
        return  # No such service.
    if {"User=", "User=root", "User=0"}.isdisjoint(summed):  # Otherwise each command would start another.
        properties = (f"--property={setting}" for setting in (*copied, *summed))
        line = ["systemd-run", "--quiet", "--pipe", "--wait", "--collect", *properties]
        os.execvp(line[0], [*line, "--", *PROGRAM, *words, f"--config={SYSTEM_CONFIG}"])


def _service_settings(text: str) -> Iterator[str]:
    section = ""
    for line in map(str.strip, text.replace("\\\n", " ").splitlines()):
        if line.startswith("["):
            section = line
        elif section == "[Service]" and line[:1] not in "#;" and not _NOT_COPIED.match(line):
            yield re.sub(r"\s*=\s*", "=", line, count=1).replace("%%", "%")
