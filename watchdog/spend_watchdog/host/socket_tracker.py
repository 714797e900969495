"""Follows connections from the first sight of each to its close, and finds out whose each is."""

import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from spend_watchdog.host import processes
from spend_watchdog.host.names import label, unique_label
from spend_watchdog.host.sockets import Connection, SocketMeter, cookie_of

SMALL_TALK = 16_000  # Bytes on one connection. A handshake and a check for updates take less.

_MOST_OWN = 2**14  # Connections that this process may make between two looks.
_MOST_RECENT = 32


class Holder(NamedTuple):
    pid: int
    label: str
    unique_label: str


@dataclass
class Tracked:
    connection: Connection  # As last seen.
    closed: bool = False
    own: bool = False  # This process made it.
    uid: int | None = None  # None if it opened and closed between two looks: the kernel then names no owner.
    holder: Holder | None = None

    @property
    def is_nameless_request(self) -> bool:
        return self.uid is None and not self.own and self.connection.sent > SMALL_TALK


class SocketTracker:
    def __init__(self, meter: SocketMeter, suspects: Callable[[], Iterable[int]]) -> None:
        """`suspects` gives the pids among which to look for a holder, the likeliest first."""
        self.meter = meter
        self.connections: dict[int, Tracked] = {}  # By cookie. The caller removes those that it has done with.
        self.overflowed = False  # The kernel has dropped some close events. The caller resets it.
        self._suspects = suspects
        self._recent: dict[tuple[int, float], Holder] = {}  # By pid and start time. They are searched first.

    def look(self) -> list[Tracked]:
        """Bring `connections` up to date. Gives those that are open, or have closed since the last look."""
        sample, new = self.meter.sample(), []
        self.overflowed |= sample.overflowed
        for connection in (*sample.open, *sample.closed):
            if connection.cookie not in self.connections:
                self.connections[connection.cookie] = Tracked(connection)
                new.append(self.connections[connection.cookie])
            self.connections[connection.cookie].connection = connection
        for connection in sample.closed:
            self.connections[connection.cookie].closed = True
        if new:
            self._find_owners(new, {each.cookie: each for each in sample.open if each.inode})
        return [self.connections[each.cookie] for each in (*sample.open, *sample.closed)]

    def _find_owners(self, new: list[Tracked], held: dict[int, Connection]) -> None:
        own, wanted = set(own_connections().copy()), {}
        for each in new:
            each.own = each.connection.cookie in own
            if not each.own and (connection := held.get(each.connection.cookie)):
                each.uid, wanted[connection.inode] = connection.uid, each
        for inode, holder in self._holders(wanted):
            wanted[inode].holder, wanted[inode].own = holder, holder.pid == os.getpid()

    def _holders(self, inodes: Collection[int]) -> Iterator[tuple[int, Holder]]:
        """The first process that has each open. Seeing into another user's takes root or two capabilities."""
        wanted = {f"socket:[{inode}]": inode for inode in inodes}
        for pid, start in self._candidates() if wanted else ():
            for name in _open_files(pid):
                if name in wanted and (proc := processes.look_up(pid)) and start in (None, proc.start):
                    holder = self._recent.pop((pid, proc.start), None) or Holder(pid, label(proc), unique_label(proc))
                    self._recent = dict([((pid, proc.start), holder), *self._recent.items()][:_MOST_RECENT])
                    yield wanted.pop(name), holder
                    if not wanted:
                        return

    def _candidates(self) -> Iterator[tuple[int, float | None]]:
        yield from list(self._recent)
        yield from ((pid, None) for pid in self._suspects())


@cache
def own_connections() -> deque[int]:
    """The cookies of the latest connections that this process has made, since the first call of this.

    A connection that closes between two looks has no owner left to look up. Python reports every `connect` to its
    audit hooks, whichever library makes it, so they are noted there.
    """
    cookies: deque[int] = deque(maxlen=_MOST_OWN)

    def note(event: str, arguments: tuple[socket.socket, ...]) -> None:
        if event == "socket.connect":
            with suppress(OSError):
                cookies.append(cookie_of(arguments[0]))

    sys.addaudithook(note)
    return cookies


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):  # It has ended, or is another user's.
        for number in reversed(os.listdir(f"/proc/{pid}/fd")):  # A new socket tends to have a high number.
            with suppress(FileNotFoundError):
                yield os.readlink(f"/proc/{pid}/fd/{number}")
