"""What the sources that listen on a port share: its address, taking it, and the thread that serves it."""

import os
import re
import socket
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, suppress
from ipaddress import ip_address
from threading import Lock
from typing import TYPE_CHECKING, Annotated, NamedTuple

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.values import Duration, Interval, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.inbox import Inbox, Listener
from spend_watchdog.core.ports import Poll, Reading, Source

if TYPE_CHECKING:
    from spend_watchdog.gateway.server import Server

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return False


def _address(text: str) -> Address:
    match = re.fullmatch(r"(?:http://)?(?:(?:\[([0-9a-f:.]+)\]|([\w.-]*)):)?(\d{1,5})(?:/|/v1/?)?", text.lower(), re.A)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("is not a port, or a host and port such as 127.0.0.1:4141")
    host = match[1] or match[2]
    return Address(LOOPBACK if host in (None, "", "localhost") else host, int(match[3]))


ListenAddress = Annotated[Address, typed(_address)]


class PortSettings(SourceSettings):
    local = True
    has_history = False

    listen: ListenAddress
    every: Interval = 5  # Calls are counted as they happen. This is how often a port that is taken is tried.
    lag: Duration = 0

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        for other, settings in config.sources.items():
            if other == name:
                break
            if isinstance(settings, PortSettings) and settings.listen == self.listen:
                yield "listen", f'{self.listen} is taken by source "{other}". Give each a port of its own'


class PortSource(Source, Listener):
    """Only `open` and `bind` take the port, so `check` and `status` work beside a running daemon."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._lock = Lock()
        self._socket: socket.socket | None = None
        self._opened: tuple[str, Inbox] | None = None
        self._server: Server | None = None

    @abstractmethod
    def work(self, listener: socket.socket, name: str, inbox: Inbox) -> AbstractAsyncContextManager[object]:
        """What is kept open on the port's own thread."""

    def bind(self) -> socket.socket:
        """Take the port. Callers wait in its backlog until it is open."""
        family = socket.AF_INET6 if ":" in self._address.host else socket.AF_INET
        try:
            self._socket = self._socket or socket.create_server(tuple(self._address), family=family, backlog=1024)
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
            raise Failure(f"cannot listen on {self._address}: {why}", permanent=True) from None
        return self._socket

    def open(self, name: str, inbox: Inbox) -> None:
        self._opened = name, inbox
        with suppress(Failure):  # The first poll says why, and each one tries again.
            self._keep_serving()

    def read(self, poll: Poll) -> Reading:
        """An idle port sees that nothing is spent. It is blind only if it cannot take requests."""
        self._keep_serving()
        if server := self._server:
            server.ping()
        return Reading()

    def close(self) -> None:
        with self._lock:
            if self._server:
                self._server.close()
            if self._socket:
                self._socket.close()
            self._opened = self._server = self._socket = None

    def _keep_serving(self) -> None:
        with self._lock:
            if self._opened and not self._server:
                from spend_watchdog.gateway.server import Server

                self._server = Server(self.work(self.bind(), *self._opened))
