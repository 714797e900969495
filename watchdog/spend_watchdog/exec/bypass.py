"""Notices a process of the command that sends a request straight to a provider, where no limit can hold it."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from threading import Event, Thread

from spend_watchdog.exec.hosts import Host
from spend_watchdog.host.socket_tracker import SMALL_TALK, SocketTracker, Tracked, own_connections
from spend_watchdog.host.sockets import MOST_ENDPOINTS, Endpoint, SocketMeter, resolve
from spend_watchdog.host.threads import in_parallel

_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 0.5  # Between looks.
_REST = 50  # Within those bounds, it waits this many times as long as a look takes.
# After a request whose connection opened and closed between two looks: how many times as often, and for how long.
_HURRY, _HURRY_FOR = 25, 2
_WAIT_FOR_NAMES = 1
_LOOK_UP_EVERY = 10


class BypassWatch:
    """Start it before the command. It works on a thread of its own, and adds to two lists that any thread may read.

    Names are looked up only once there is a connection to judge, so most runs ask the resolver nothing.
    """

    def __init__(
        self,
        metered: Collection[Host],
        upstreams: Collection[Host],
        exempt: Collection[str],
        command: Callable[[], Iterable[int]],
    ) -> None:
        """`command` gives the pids of its processes. A host with a wildcard has no address, and is not watched.

        Only a request to a `metered` host is a bypass. The `upstreams` of base URLs may serve more than models, and
        the `exempt` names of NO_PROXY may share a provider's address, so a request that may be to those is a warning.
        """
        self.bypasses: list[str] = []  # Each names a process of the command.
        self.warnings: list[str] = []
        self._metered = set(metered)
        self._watched = [host for host in dict.fromkeys([*metered, *upstreams]) if host.name == host.domain]
        self._exempt = {Host(name, host.port) for name in exempt for host in metered} - self._metered
        self._addresses: dict[Host, set[Endpoint]] = {host: set() for host in [*self._watched, *sorted(self._exempt)]}
        self._command = command
        self._next_lookup: dict[int, float] = {}  # By port.
        self._hurry_until = 0.0
        self._ended = Event()
        self._thread: Thread | None = None

    def start(self) -> None:
        if sys.platform != "linux":
            return
        own_connections()
        try:
            meter = SocketMeter(list({Endpoint(b"", host.port) for host in self._watched})[:MOST_ENDPOINTS])
        except OSError as error:
            self._give_up(error)
            return
        # This process comes first: a connection that it has too is one that both inherited from whatever started it.
        tracker = SocketTracker(meter, lambda: [os.getpid(), *self._command()])
        self._thread = Thread(target=self._watch, args=[tracker], daemon=True)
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
                ended = self._ended.wait(wait / _HURRY if time.monotonic() < self._hurry_until else wait)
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
        is_the_commands = each.holder and not each.own and each.connection.sent > SMALL_TALK
        if not (is_the_commands or each.is_nameless_request) or not (hosts := self._hosts_at(each.connection.peer)):
            return
        host = " or ".join(map(str, hosts))
        if each.holder:
            lines = self.bypasses if self._metered.issuperset(hosts) else self.warnings
            _add(lines, f"{each.holder.label} sent a request straight to {host}, where it is not metered")
        else:  # It may be anyone's, so it stops nothing. A loop is caught at one of its next calls.
            self._hurry_until = time.monotonic() + _HURRY_FOR
            _add(self.warnings, f"something on this machine sent a request straight to {host}, too briefly to be named")

    def _hosts_at(self, peer: Endpoint) -> list[Host]:
        """The first watched host that has this address, if any, and an exempt one that has it too."""
        addresses = self._addresses
        is_known = any(peer in addresses[host] for host in self._watched)
        if not is_known and time.monotonic() >= self._next_lookup.get(peer.port, 0):
            self._next_lookup[peer.port] = time.monotonic() + _LOOK_UP_EVERY
            hosts = [host for host in addresses if host.port == peer.port]
            # Each lookup files its own answer, so one that outlasts the wait still serves the next look.
            in_parallel(hosts, lambda host: addresses[host].update(resolve(*host)), _WAIT_FOR_NAMES)
        there = [host for host in addresses if peer in addresses[host]]
        watched = [host for host in there if host in self._watched][:1]
        return watched and watched + [host for host in there if host in self._exempt and host not in watched][:1]

    def _give_up(self, error: OSError) -> None:
        self.warnings.append(f"calls that go round the meter will go unnoticed: no socket counters ({error.strerror})")


def _add(lines: list[str], line: str) -> None:
    if line not in lines:
        lines.append(line)
