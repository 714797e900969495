"""The addresses that some host names have, and lately had."""

import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.host.sockets import MOST_ENDPOINTS, Endpoint, resolve
from spend_watchdog.host.threads import spawn

_HTTPS = 443
_LOOK_UP_EVERY = 10
_SECONDS_A_NAME = 2  # A long list is looked up less often, to spare the resolver.
_FIRST_WAIT = 5
_KEPT_FOR = HOUR  # After a name was last seen to have it. A client may keep an answer for longer than it should.


class HostPort(NamedTuple):
    name: str
    port: int = _HTTPS

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return name if self.port == _HTTPS else f"{name}:{self.port}"


def parse_host(text: str) -> HostPort:
    """Takes a base URL too, since that is what people have at hand."""
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"//{text}")
        name = (url.hostname or "").encode("idna").decode().removesuffix(".")
        if re.fullmatch(r"[\w.:-]+", name) and url.port != 0 and "@" not in url.netloc:
            return HostPort(name, url.port or (80 if url.scheme == "http" else _HTTPS))
    raise ValueError("is not HOST or HOST:PORT, such as api.openai.com or [::1]:8443. A name takes no *")


class Answer(NamedTuple):
    host: str
    seen: float


class HostAddresses:
    """Names are looked up in the background, so that a slow resolver delays no poll but the first."""

    def __init__(self, hosts: Sequence[HostPort], stored: Mapping[str, Any]) -> None:
        """`stored` is what `to_store` gave in an earlier run."""
        self._hosts = hosts
        self._lookups: dict[HostPort, Future[list[Endpoint]]] = {}
        self._asked: float | None = None
        self._answered: set[str] = set()
        names = set(map(str, hosts))
        self.known = {_endpoint(key): Answer(*answer) for key, answer in stored.items() if answer[0] in names}

    def refresh(self, now: float, in_use: Collection[Endpoint]) -> None:
        first = self._asked is None
        if self._asked is None or abs(now - self._asked) >= max(_LOOK_UP_EVERY, _SECONDS_A_NAME * len(self._hosts)):
            self._asked = now
            self._lookups |= {host: _look_up(host) for host in self._hosts if host not in self._lookups}
        if first:
            wait(self._lookups.values(), _FIRST_WAIT)
        for host, lookup in list(self._lookups.items()):
            if lookup.done() and (endpoints := self._lookups.pop(host).result()):
                self._note(str(host), endpoints, now, in_use)

    def unresolved(self) -> list[str]:
        answered = {answer.host for answer in self.known.values()} | self._answered
        return [str(host) for host in self._hosts if str(host) not in answered]

    def to_store(self) -> dict[str, Any]:
        return {f"{address.hex()} {port}": list(answer) for (address, port), answer in self.known.items()}

    def _note(self, host: str, endpoints: list[Endpoint], now: float, in_use: Collection[Endpoint]) -> None:
        """Only a new answer makes old ones lapse, so that a host stays known while the resolver is down."""
        self._answered.add(host)
        seen = now // (10 * MINUTE) * (10 * MINUTE)  # Coarse, since each change is a write to disk.
        for endpoint in endpoints:  # An address that two hosts share stays with the first.
            self.known[endpoint] = self.known.get(endpoint, Answer(host, seen))._replace(seen=seen)
        kept = [
            (endpoint, answer)
            for endpoint, answer in self.known.items()
            if answer.host != host or answer.seen > now - _KEPT_FOR or endpoint in in_use
        ]
        self.known = dict(sorted(kept, key=lambda pair: (pair[0] in in_use, pair[1].seen))[-MOST_ENDPOINTS:])


def _look_up(host: HostPort) -> Future[list[Endpoint]]:
    return spawn(lambda: resolve(*host))


def _endpoint(key: str) -> Endpoint:
    address, port = key.split()
    return Endpoint(bytes.fromhex(address), int(port))
