"""What each connection to a provider has sent since it was last counted."""

import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from threading import Event, Lock
from typing import Any, NamedTuple

import psutil

from spend_watchdog.core.units import DAY
from spend_watchdog.host import processes
from spend_watchdog.host.socket_tracker import SocketTracker, Tracked
from spend_watchdog.host.sockets import Endpoint, SocketMeter
from spend_watchdog.host.threads import spawn

# A connection that was reset leaves the kernel's list at once. Its close event, with all that it ever sent, comes only
# when its process lets go of it, which a paused one may not do for hours. So its count is remembered for this long.
_REMEMBERED = DAY
_CLOCK_TICKS = 0.1  # The kernel's idle times are coarse.
_GLANCE_EVERY = 0.01
_GLANCE_FOR = 10


class Growth(NamedTuple):
    of: Tracked
    before: int
    after: int


class Count(NamedTuple):
    grown: list[Growth]
    memo: dict[str, Any]
    overflowed: bool


class SentBytes:
    """The memo has what each connection had sent at the last reading, and a reading counts the rest.

    A closed connection is kept in memory until the memo shows it, so a reading that is lost loses no bytes.
    Raises OSError where the kernel offers no counters.
    """

    def __init__(self, watched: Collection[Endpoint]) -> None:
        """`watched` are the addresses that an earlier run was counting."""
        self._tracker = SocketTracker(SocketMeter(watched), lambda: reversed(psutil.pids()))
        self._watched, self._began = set(watched), time.monotonic()
        self._boot = f"{processes.boot_id()} {os.readlink('/proc/self/ns/net')}"  # Cookies are unique within this.
        self._free: dict[int, int] = {}  # By cookie: what it had sent before it could be watched.
        self._missing_since: dict[int, float] = {}  # By cookie: it is not in the kernel's list, and has not closed.
        self._lock, self._closed = Lock(), Event()
        self._glancing = False
        self._glance_until = 0.0

    def peers(self) -> set[Endpoint]:
        with self._lock:
            return {each.connection.peer for each in self._tracker.connections.values()}

    def count(self, endpoints: Collection[Endpoint], memo: Mapping[str, Any], now: float) -> Count:
        same_boot = memo.get("boot") == self._boot
        counted = {int(cookie): sent for cookie, sent in memo["sent"].items()} if same_boot else {}
        with self._lock:
            tracker, connections = self._tracker, self._tracker.connections
            if self._watched != set(endpoints):
                tracker.meter.watch(endpoints)
            present = self._look()
            self._watched = set(endpoints)
            if "boot" not in memo:  # The database is new, perhaps in place of a broken one. Counting starts here.
                counted = {cookie: each.connection.sent for cookie, each in connections.items()}
            self._forget(counted, {each.connection.cookie for each in present}, now)
            grown = []
            for cookie, each in connections.items():
                before, counted[cookie] = counted.get(cookie, self._free.get(cookie, 0)), each.connection.sent
                if each.connection.sent > before and not each.own:
                    grown.append(Growth(each, before, each.connection.sent))
            overflowed, tracker.overflowed = tracker.overflowed, False
        return Count(grown, {"boot": self._boot, "sent": {str(key): sent for key, sent in counted.items()}}, overflowed)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._tracker.meter.close()

    def _look(self) -> list[Tracked]:
        present = self._tracker.look()
        for each in present:
            connection = each.connection
            # One that was reset before this run began is first seen at its close, with bytes that are no news.
            too_old = time.monotonic() - self._began + _CLOCK_TICKS if each.closed else _REMEMBERED
            if connection.peer not in self._watched or connection.idle > min(too_old, _REMEMBERED):
                self._free.setdefault(connection.cookie, connection.sent)
            elif each.is_nameless_request:
                self._glance_until = time.monotonic() + _GLANCE_FOR
        if not self._glancing and time.monotonic() < self._glance_until:
            self._glancing = True
            spawn(self._glance)
        return present

    def _glance(self) -> None:
        """Look between polls too, to learn whose the brief connections are. It rests ten times as long as it works."""
        took = 0.0
        with suppress(OSError):  # The next poll reports it.
            while not self._closed.wait(_GLANCE_EVERY + 10 * took) and time.monotonic() < self._glance_until:
                with self._lock:
                    began = time.thread_time()
                    self._look()
                    took = time.thread_time() - began
        self._glancing = False

    def _forget(self, counted: dict[int, int], present: Collection[int], now: float) -> None:
        connections = self._tracker.connections
        missing = {cookie: self._missing_since.get(cookie, now) for cookie in counted if cookie not in present}
        for cookie, since in list(missing.items()):
            each = connections.get(cookie)
            if (each and each.closed and counted[cookie] == each.connection.sent) or now - since > _REMEMBERED:
                del counted[cookie], missing[cookie]
                connections.pop(cookie, None)
                self._free.pop(cookie, None)
        self._missing_since = missing
