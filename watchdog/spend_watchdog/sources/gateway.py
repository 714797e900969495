"""`type: gateway`: a proxy that meters each call, and asks the rules before it is made."""

import socket
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Literal
from urllib.parse import urlsplit

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import Provider
from spend_watchdog.config.values import Count, Flag, Unset, Url, choice
from spend_watchdog.core.inbox import Inbox
from spend_watchdog.core.ports import Poll, Reading, Source
from spend_watchdog.gateway.bridge import Bridge
from spend_watchdog.gateway.calls import Gate, ProxySettings
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.sources.base.port import LOOPBACK, Address, ListenAddress, PortSettings, PortSource


class GatewaySettings(PortSettings):
    labels = ("key", "model")
    measures = ("spend", "tokens", "calls", "repeats")
    vendors = frozenset({"openai", "anthropic", "openrouter"})
    admits_calls = True

    listen: ListenAddress = Address(LOOPBACK, 4141)
    upstream: Url | None = None
    api: Annotated[str, choice(*DIALECTS)] | None = None
    max_input_tokens: Count | None = None
    max_tool_output: Count | None = None
    allow_unmetered: Flag = False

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
        yield from super().mistakes(name, config)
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


class Gateway(PortSource, Gate):
    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings.listen)
        self._settings = settings
        self.bridge: Bridge | None = None  # Known once it is serving.

    def work(self, listener: socket.socket, name: str, inbox: Inbox) -> AbstractAsyncContextManager[object]:
        self.bridge = Bridge(name, inbox)
        return self.serve(listener, self.bridge)

    def serve(self, listener: socket.socket, bridge: Bridge) -> AbstractAsyncContextManager[object]:
        from spend_watchdog.gateway.server import accepting, serving

        return accepting(listener, serving(self._settings.proxy_settings(), bridge))

    def read(self, poll: Poll) -> Reading:
        super().read(poll)
        return Reading(subscription=bool(self.bridge and self.bridge.subscription))
