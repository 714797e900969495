"""`type: gateway`: a proxy that meters each call, and asks the rules before it is made."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from ipaddress import ip_address
from threading import Lock
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import Provider
from spend_watchdog.config.values import Count, Duration, Flag, Interval, Unset, Url, choice, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.inbox import Inbox
from spend_watchdog.core.ports import Poll, Reading, Source
from spend_watchdog.gateway.bridge import Bridge
from spend_watchdog.gateway.calls import Gate, ProxySettings
from spend_watchdog.gateway.dialects import DIALECTS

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


class GatewaySettings(SourceSettings):
    labels = ("key", "model")
    measures = ("spend", "tokens", "calls", "repeats")
    vendors = frozenset({"openai", "anthropic", "openrouter"})
    local = True
    has_history = False
    admits_calls = True

    listen: Annotated[Address, typed(_address)] = Address(LOOPBACK, 4141)
    upstream: Url | None = None
    api: Annotated[str, choice(*DIALECTS)] | None = None
    max_input_tokens: Count | None = None
    max_tool_output: Count | None = None
    allow_unmetered: Flag = False
    every: Interval = 5  # Calls are counted as they happen. This is how often a port that is taken is tried.
    lag: Duration = 0

    def build(self, config: Config) -> Source:
        return Gateway(self)

    @property
    def dialect(self) -> str:
        upstream = (self.upstream or "").rstrip("/")
        owners = (name for name, dialect in DIALECTS.items() if dialect.upstream == upstream)
        return self.api or next(owners, "anthropic" if "anthropic" in upstream else "openai")

    @property
    def base_url(self) -> str:
        own, given = DIALECTS[self.dialect].upstream, (self.upstream or "").rstrip("/")
        return own if own == f"{given}/v1" else given or own

    def proxy_settings(self) -> ProxySettings:
        return ProxySettings(
            self.base_url, self.dialect, self.max_input_tokens, self.allow_unmetered, self.max_tool_output
        )

    def sees(self, provider: Provider) -> bool:
        return provider == ("openrouter" if "openrouter" in self.base_url else DIALECTS[self.dialect].provider)

    def assumptions(self, name: str) -> Iterator[str]:
        if self.max_input_tokens:
            yield f"Its calls are taken to be under the max_input_tokens of {name}."

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        for other, settings in config.sources.items():
            if other == name:
                break
            if isinstance(settings, GatewaySettings) and settings.listen == self.listen:
                yield "listen", f'{self.listen} is taken by source "{other}". Give each gateway a port of its own'
        if isinstance(self.upstream, Unset):
            return
        url = urlsplit(self.base_url)
        if url.query or url.fragment or url.username is not None:
            yield "upstream", "is a base URL, with no query and no password. The agent sends those itself"
        elif self._forwards_to(self):
            yield "upstream", "is this gateway itself. It should be the provider's URL"

    def cautions(self, name: str, config: Config) -> Iterator[str]:
        if not self.listen.is_loopback:
            yield (
                f"source {name} listens on {self.listen} in plain HTTP: keys cross the network unencrypted, "
                "and whoever reaches it can trip its rules"
            )
        if not any(name in rule.sources for rule in config.rules.values()):
            yield f"no rule reads source {name}, so it lets every call through"

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        return "sure" if isinstance(other, GatewaySettings) and self._forwards_to(other) else super().overlap(other)

    def _forwards_to(self, other: "GatewaySettings") -> bool:
        host = urlsplit(self.base_url).netloc.lower().replace("localhost", LOOPBACK)
        return host in (str(other.listen), str(other.listen).replace("0.0.0.0", LOOPBACK))


class Gateway(Gate):
    """Only `open` and `bind` take the port, so `check` and `status` work beside a running daemon."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._lock = Lock()
        self._socket: socket.socket | None = None
        self.bridge: Bridge | None = None  # Known once it is opened.
        self._is_open = False
        self._server: Server | None = None

    def bind(self) -> socket.socket:
        """Take the port. Callers wait in its backlog until the gateway is open."""
        address = self._settings.listen
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = self._socket or socket.create_server(tuple(address), family=family, backlog=1024)
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
            raise Failure(f"cannot listen on {address}: {why}", permanent=True) from None
        return self._socket

    def open(self, name: str, inbox: Inbox) -> None:
        self.bridge, self._is_open = Bridge(name, inbox), True
        try:
            self._keep_serving()
        except Failure:
            return  # The first poll says why, and each one tries again.

    def serve(self, listener: socket.socket, bridge: Bridge) -> AbstractAsyncContextManager[object]:
        """What is kept open on the gateway's thread."""
        from spend_watchdog.gateway.server import listening

        return listening(listener, self._settings.proxy_settings(), bridge)

    def read(self, poll: Poll) -> Reading:
        """An idle gateway sees that nothing is spent. It is blind only if it cannot take calls."""
        self._keep_serving()
        if server := self._server:
            server.ping()
        return Reading(subscription=bool(self.bridge and self.bridge.subscription))

    def close(self) -> None:
        with self._lock:
            if self._server:
                self._server.close()
            if self._socket:
                self._socket.close()
            self._is_open, self._server, self._socket = False, None, None

    def _keep_serving(self) -> None:
        with self._lock:
            if self._is_open and self.bridge and not self._server:
                from spend_watchdog.gateway.server import Server

                self._server = Server(self.serve(self.bind(), self.bridge))
