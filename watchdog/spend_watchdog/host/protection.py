"""Processes that are never touched, whatever selects them. A name alone protects nothing."""

import os
from collections.abc import Iterable

from spend_watchdog.host import children
from spend_watchdog.host.processes import ProcessInfo, Table

_SYSTEM_FOLDERS = ("/usr/", "/sbin/", "/bin/", "/nix/store/")
_SSHD = ("sshd", "sshd-session", "sshd-auth")


class Protection:
    def __init__(self, table: Table, watchdogs: Iterable[int]) -> None:
        self._table = table
        self._own: dict[int, str] = {}
        for pid in (os.getpid(), *watchdogs):
            self._own[pid] = "it is the watchdog"
            while pid in table and (pid := table[pid].parent) not in self._own:
                self._own[pid] = "it is an ancestor of the watchdog"

    def reason(self, proc: ProcessInfo) -> str | None:
        if proc.pid == 1 or proc.kernel:
            return "it is part of the system"
        if proc.pid in children.helpers:
            return "it is the watchdog"
        if self._is_system_sshd(proc):
            return "it is the system's sshd"
        return self._own.get(proc.pid)

    def _is_system_sshd(self, proc: ProcessInfo) -> bool:
        """The listener runs as root, and each connection's process is a child of one that does."""
        parent = self._table.get(proc.parent)
        return _is_sshd(proc) and (proc.uid() == 0 or bool(parent and _is_sshd(parent) and parent.uid() == 0))


def _is_sshd(proc: ProcessInfo) -> bool:
    if proc.comm not in _SSHD:
        return False
    exe = proc.exe()  # Unreadable for another user's process, unless the watchdog is root.
    return exe is None or (exe.startswith(_SYSTEM_FOLDERS) and os.path.basename(exe) in _SSHD)
