"""Notices a process of the command that sends a request straight to a provider, where no limit can hold it."""

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from threading import Event, Thread

from spend_watchdog.exec.hosts import Host
from spend_watchdog.host.socket_tracker import SMALL_TALK, SocketTracker, Tracked, own_connections
from spend_watchdog.host.sockets import MOST_ENDPOINTS, Endpoint, SocketMeter, resolve
from spend_watchdog.host.threads import in_parallel

_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 0.5  # Between looks.
_REST = 50  # Within those bounds, it waits this many times as long as a look takes.
_HURRIED_WAIT, _HURRY_FOR = 0.002, 2  # After a request whose connection opened and closed between two looks.
_WAIT_FOR_NAMES = 1
_LOOK_UP_EVERY = 10


class BypassWatch:
    """Start it before the command. It works on a thread of its own, and adds to two lists that any thread may read.

    Names are looked up only once there is a connection to judge, so most runs ask the resolver nothing.
    """

    def __init__(self, hosts: Iterable[Host], command: Callable[[], Iterable[int]]) -> None:
        """`command` gives the pids of its processes. A host with a wildcard has no address, and is not watched."""
        self.bypasses: list[str] = []  # Each names a process of the command.
        self.warnings: list[str] = []
        self._hosts = [host for host in hosts if host.name == host.domain]
        self._command = command
        self._addresses: dict[Endpoint, Host] = {}
        self._next_lookup: dict[int, float] = {}  # By port.
        self._hurry_until = 0.0
        self._ended = Event()
        self._thread: Thread | None = None

    def start(self) -> None:
        if sys.platform != "linux":
            return
        own_connections()
        try:
            meter = SocketMeter(list({Endpoint(b"", host.port) for host in self._hosts})[:MOST_ENDPOINTS])
        except OSError as error:
            self._give_up(error)
            return
        self._thread = Thread(target=self._watch, args=[SocketTracker(meter, self._command)], daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Takes a last look, for a request that the command made just before it ended."""
        self._ended.set()
        if self._thread:
            self._thread.join(2 * _WAIT_FOR_NAMES)

    def _watch(self, tracker: SocketTracker) -> None:
        wait, ended = _SHORTEST_WAIT, False
        with closing(tracker.meter):
            while not ended:
                ended = self._ended.wait(_HURRIED_WAIT if time.monotonic() < self._hurry_until else wait)
                began = time.thread_time()
                try:
                    present = tracker.look()
                except OSError as error:
                    self._give_up(error)
                    return
                for each in present:
                    self._judge(each)
                    if each.closed:
                        tracker.connections.pop(each.connection.cookie, None)
                wait = min(max(_SHORTEST_WAIT, _REST * (time.thread_time() - began)), _LONGEST_WAIT)

    def _judge(self, each: Tracked) -> None:
        is_the_commands = each.holder and each.connection.sent > SMALL_TALK
        if not (is_the_commands or each.is_nameless_request) or not (host := self._host(each.connection.peer)):
            return
        if each.holder:
            _add(self.bypasses, f"{each.holder.label} sent a request straight to {host}, where it is not metered")
        else:  # It may be anyone's, so it stops nothing. A loop is caught at one of its next calls.
            self._hurry_until = time.monotonic() + _HURRY_FOR
            _add(self.warnings, f"something on this machine sent a request straight to {host}, too briefly to be named")

    def _host(self, peer: Endpoint) -> Host | None:
        if peer not in self._addresses and time.monotonic() >= self._next_lookup.get(peer.port, 0):
            self._next_lookup[peer.port] = time.monotonic() + _LOOK_UP_EVERY
            hosts = [host for host in self._hosts if host.port == peer.port]
            for host, answer in in_parallel(hosts, lambda host: resolve(*host), _WAIT_FOR_NAMES).items():
                for endpoint in answer if isinstance(answer, list) else ():
                    self._addresses.setdefault(endpoint, host)
        return self._addresses.get(peer)

    def _give_up(self, error: OSError) -> None:
        self.warnings.append(f"calls that go round the meter will go unnoticed: no socket counters ({error.strerror})")


def _add(lines: list[str], line: str) -> None:
    if line not in lines:
        lines.append(line)
