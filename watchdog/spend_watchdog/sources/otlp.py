"""`type: otlp`: agents on any host report each model call over OpenTelemetry."""

import socket
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import Config
from spend_watchdog.config.values import SecretText
from spend_watchdog.core.inbox import Inbox
from spend_watchdog.core.ports import Poll, Reading, Source
from spend_watchdog.sources.base.port import LOOPBACK, Address, ListenAddress, PortSettings, PortSource

if TYPE_CHECKING:
    from spend_watchdog.otlp.counting import Counting


class OtlpSettings(PortSettings):
    labels = ("service", "host", "user", "session", "model")
    measures = ("spend", "tokens", "calls")
    vendors = frozenset({"openai", "anthropic", "google", "openrouter"})
    delay = 5  # Senders gather their records for this long.

    listen: ListenAddress = Address(LOOPBACK, 4318)
    token: SecretText | None = None

    def build(self, config: Config) -> Source:
        return Otlp(self, config)

    def adopt(self, listener: "Otlp", config: Config) -> None:
        listener.counting.pricer = Pricer(config)

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().mistakes(name, config)
        if not self.listen.is_loopback and not self.token:
            yield "listen", f"{self.listen} is open to other hosts, which could make up spend. Set a token too"

    def assumptions(self, name: str) -> Iterator[str]:
        yield f"It is taken to send its telemetry to {name}."


class Otlp(PortSource):
    def __init__(self, settings: OtlpSettings, config: Config) -> None:
        super().__init__(settings.listen)
        self._token = settings.token
        self._pricer = Pricer(config)

    @cached_property
    def counting(self) -> "Counting":
        from spend_watchdog.otlp.counting import Counting

        return Counting(self._pricer)

    def work(self, listener: socket.socket, name: str, inbox: Inbox) -> AbstractAsyncContextManager[object]:
        from spend_watchdog.gateway.server import accepting, answering
        from spend_watchdog.otlp.receiver import Receiver

        receiver = Receiver(name, inbox, self.counting, self._token.reveal() if self._token else None)
        return accepting(listener, answering(receiver.handle))

    def read(self, poll: Poll) -> Reading:
        super().read(poll)
        return self.counting.poll(poll)
