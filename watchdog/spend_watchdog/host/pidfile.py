"""A pidfile, read so that whoever can write it cannot choose a victim with it."""

import os
import stat
from pathlib import Path

from spend_watchdog.host.processes import ProcessInfo, Table

# File times and start times are each kept to about a hundredth of a second.
_CLOCK_GRAIN = 0.02


class NotSelected(Exception):
    """Why the file selects nothing."""


def process_in(path: Path, table: Table) -> ProcessInfo:
    """Raises OSError if the file is there but cannot be read."""
    if path.is_symlink():
        raise NotSelected("it is a symbolic link, which could point at any other pidfile")
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            info = os.fstat(file.fileno())
            words = file.read(64).split() if stat.S_ISREG(info.st_mode) else []
    except FileNotFoundError:
        raise NotSelected("it does not exist") from None
    if not words or not words[0].isdigit():
        raise NotSelected("it holds no pid")
    if (proc := table.get(int(words[0]))) is None:
        raise NotSelected(f"pid {int(words[0])} is not running")
    # Its owner can set the modification time ahead, but not the change time.
    if proc.started_at() > min(info.st_mtime, info.st_ctime) + _CLOCK_GRAIN:
        raise NotSelected(f"pid {proc.pid} started after the file was written, so it is another process")
    owners = {info.st_uid, *(folder.lstat().st_uid for folder in path.parents if folder.is_symlink())}
    if owners - {0, proc.uid()}:
        raise NotSelected(f"pid {proc.pid} does not run as the file's owner")
    return proc
