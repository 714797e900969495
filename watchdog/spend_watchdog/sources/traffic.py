"""`type: traffic`: the bytes that this host sends to model providers, as the kernel counts them."""

import pwd
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field

from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import Machine, Needs, Provider, Suggestion
from spend_watchdog.config.values import Duration, Interval, Price, Text, Words, suggestion, typed
from spend_watchdog.core.charges import Charge, Labels, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.inbox import Inbox, Listener
from spend_watchdog.core.ports import Notice, Poll, Reading, Source
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import MINUTE
from spend_watchdog.host import processes
from spend_watchdog.host.socket_tracker import Tracked, own_connections
from spend_watchdog.sources.base.host_addresses import HostAddresses, HostPort, parse_host
from spend_watchdog.sources.base.sent_bytes import Growth, SentBytes

_BYTES_A_TOKEN = 4
_PROVIDERS: dict[str, Provider] = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "openrouter.ai": "openrouter",
    "generativelanguage.googleapis.com": "google",
}
_LOST = "so many connections closed at once that the kernel dropped some counts. Raise net.core.rmem_max"


def known_hosts() -> list[HostPort]:
    """Those of the gateway's dialects. A whole domain is left out, since it has no address to look up."""
    from spend_watchdog.gateway.dialects import DIALECTS

    names = (name for dialect in DIALECTS.values() for name in dialect.hosts)
    return [HostPort(name) for name in dict.fromkeys(names) if not name.startswith((".", "*"))]


class TrafficSettings(SourceSettings):
    labels = ("host", "user", "process")
    measures = ("spend", "tokens")
    local = True
    has_history = False

    hosts: Annotated[Words[Annotated[HostPort, typed(parse_host)]], Field(min_length=1, max_length=100)] | None = None
    priced_like: Text | None = None
    price: Price | None = None
    every: Interval = 1
    lag: Duration = 0

    def build(self, config: Config) -> Source:
        return Traffic(self)

    def origin(self) -> dict[str, Any]:
        return {"type": self.type, "hosts": self.hosts}

    def price_source(self) -> str | None:
        return self.priced_like

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        if isinstance(other, TrafficSettings):
            return super().overlap(other)
        return "maybe" if any(self.sees(provider) for provider in other.providers) else None

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if sys.platform != "linux":
            yield "type", "traffic works only on Linux, whose kernel counts what each connection sends"
        if self.price == 0:
            yield "price", "must be more than zero"
        if self.priced_like and self.price is not None:
            yield "price", "does not go with priced_like. Keep one"
        if self.priced_like and ("sources", self.priced_like) not in config.broken:
            lenders = [key for key, source in config.sources.items() if _has_a_token_price(type(source))]
            if self.priced_like not in lenders:
                hint = suggestion(self.priced_like, lenders)
                yield "priced_like", f'no source named "{self.priced_like}" reports dollars and tokens. {hint}'.strip()
        for rule in (rule for rule in config.rules.values() if name in rule.sources):
            if rule.measure == "spend" and not self.priced_like and self.price is None:
                yield "", f"needs priced_like or price, since rule {rule.name} limits its spend. Or limit tokens"
            for target in rule.stop:
                if target in config.targets and getattr(config.targets[target], "action", None) != "pause":
                    why = "Bytes are only an estimate of spend, so give it a target with action: pause"
                    yield "", f'rule {rule.name} reads traffic, and its target "{target}" does not pause. {why}'

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        """Beside a provider that reports late, to pause an agent until the provider's own figure comes."""
        for kind in KINDS["sources"] if sys.platform == "linux" else ():
            other = settings_class("sources", kind)
            if not (issubclass(other, SourceSettings) and _has_a_token_price(other) and other.delay):
                continue
            # Only that provider's host: the price is its own, and its rule is the one that can confirm a pause.
            hosts = [host for host, provider in _PROVIDERS.items() if provider in other.providers]
            if hosts and (found := other.detect(machine)) and not found.commented_out:
                return Suggestion(
                    "{type}",
                    {"hosts": f"[{', '.join(hosts)}]", "priced_like": found.name.replace("{type}", kind)},
                    "Bytes sent to providers: a rough figure, but minutes before their own.",
                    group="traffic",
                    beside=found.group,
                    limits={"early": "spend: $60, within: 10m, resume_after: 10m"},
                )
        return None

    def needs(self, name: str) -> Needs:
        capabilities = {
            "CAP_DAC_READ_SEARCH": f"For source {name} to list the sockets of other users' processes.",
            "CAP_SYS_PTRACE": f"For source {name} to tell which of those processes is sending.",
        }
        return Needs(capabilities, address_families=["AF_NETLINK"])

    def sees(self, provider: Provider) -> bool:
        names = [host.name for host in self.hosts] if self.hosts else _PROVIDERS
        return any(_PROVIDERS.get(name, provider) == provider for name in names) and super().sees(provider)

    def assumptions(self, name: str) -> Iterator[str]:
        yield (
            f"The agent is taken to call from this host's own network, and the estimate of {name} to be right. "
            "Real agents' tokens have come out about 5% low, and those of Codex 98% low. If a token costs twice what "
            "its price says, the pause comes at twice the limit."
        )


def _has_a_token_price(kind: type[SourceSettings]) -> bool:
    return kind is not TrafficSettings and {"spend", "tokens"} <= set(kind.measures)


class Traffic(Source, Listener):
    """A listener, so that it outlives a reload and misses no connection that closes during one."""

    deadline = 30

    def __init__(self, settings: TrafficSettings) -> None:
        self._settings = settings
        self._addresses: HostAddresses | None = None
        self._bytes: SentBytes | None = None

    def open(self, name: str, inbox: Inbox) -> None:
        own_connections()  # From before the first poll of any other source.

    def close(self) -> None:
        if self._bytes:
            self._bytes.close()

    def read(self, poll: Poll) -> Reading:
        if not self._addresses:
            self._addresses = HostAddresses(self._settings.hosts or known_hosts(), poll.memo.get("addresses", {}))
        addresses, is_first = self._addresses, self._bytes is None
        try:
            self._bytes = self._bytes or SentBytes(addresses.known)
            addresses.refresh(poll.now, self._bytes.peers())
            unresolved = f"cannot look up {listed(names)}" if (names := addresses.unresolved()) else None
            if unresolved and not addresses.known:
                raise Failure(unresolved)
            count = self._bytes.count(addresses.known, poll.memo, poll.now)
        except OSError as error:
            advice = "A systemd unit needs AF_NETLINK in RestrictAddressFamilies: run install again"
            raise Failure(f"cannot read the kernel's socket counters: {error.strerror}. {advice}") from None
        last_read = min(poll.memo.get("read", poll.now), poll.now)
        was_down = is_first or poll.now - last_read > 2 * max(MINUTE, self._settings.every)
        charges = list(self._charges(count.grown, addresses, last_read if was_down else poll.now, poll.now))
        # Coarse while nothing is sent, since each change is a write to disk.
        read_at = poll.now if charges else max(poll.memo.get("read", 0), poll.now // MINUTE * MINUTE)
        return Reading(
            charges,
            {**count.memo, "read": read_at, "addresses": addresses.to_store()},
            notices=[Notice("lost", _LOST)] if count.overflowed else [],
            # A known provider whose name does not resolve here is one that no agent here can call.
            error=_LOST if count.overflowed else unresolved if self._settings.hosts else None,
        )

    def _charges(self, grown: Iterable[Growth], addresses: HostAddresses, start: float, now: float) -> Iterator[Charge]:
        """One for each set of labels. It is spread from `start`, or a downtime's bytes would pass for a burst."""
        groups: defaultdict[Labels, list[Growth]] = defaultdict(list)
        for growth in grown:
            groups[_labels(growth.of, addresses)].append(growth)
        for tags, parts in groups.items():
            end = max(start, now - min(part.of.connection.idle for part in parts))
            if tokens := sum(part.after // _BYTES_A_TOKEN - part.before // _BYTES_A_TOKEN for part in parts):
                usd = round(tokens * (self._settings.price or Decimal(0)))  # With `priced_like`, the engine sets it.
                id = f"{processes.boot_id()[:8]} {parts[0].of.connection.cookie} {parts[0].after}"
                yield Charge(id, start, end, usd, tokens, labels=tags, estimated=True)


def _labels(tracked: Tracked, addresses: HostAddresses) -> Labels:
    answer = addresses.known.get(tracked.connection.peer)
    return labels(
        host=answer.host if answer else None,
        user=None if tracked.uid is None else _user_name(tracked.uid),
        process=tracked.holder.unique_label if tracked.holder else None,
    )


@lru_cache(maxsize=256)
def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)
