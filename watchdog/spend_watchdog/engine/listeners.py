"""The sources and channels that listen. They outlive an engine, so that a reload drops no connection."""

from typing import Protocol, TypeVar, cast

from spend_watchdog.config.settings import Config
from spend_watchdog.core.inbox import Inbox, Listener
from spend_watchdog.core.ports import Channel
from spend_watchdog.core.runtime import Runtime

T = TypeVar("T", covariant=True)


class _Buildable(Protocol[T]):
    def build(self, config: Config) -> T: ...

    def adopt(self, listener: Listener, config: Config) -> None: ...


class Listeners:
    def __init__(self, runtime: Runtime) -> None:
        self.inbox = Inbox(wake=lambda: runtime.post(lambda: None))
        self._built: list[tuple[str, object, Listener]] = []  # Each with its name and its settings.
        self._open: set[Listener] = set()

    def build(self, name: str, settings: _Buildable[T], config: Config) -> T:
        """A source or channel: the one that is listening already, if there is one."""
        for known_name, known_settings, listener in self._built:
            if (known_name, known_settings) == (name, settings):
                settings.adopt(listener, config)
                return cast(T, listener)
        if isinstance(part := settings.build(config), Listener):
            self._built.append((name, settings, part))
        return part

    def open(self, *, channels: bool) -> None:
        for name, _, listener in self._built:
            if listener not in self._open and (channels or not isinstance(listener, Channel)):
                self._open.add(listener)
                listener.open(name, self.inbox)

    def close(self, unless_in: Config | None = None) -> None:
        """Close them all, or all but those that the next config has unchanged."""
        kept = [*unless_in.sources.items(), *unless_in.alerts.items()] if unless_in else []
        for name, settings, listener in list(self._built):
            if (name, settings) not in kept:
                self._built.remove((name, settings, listener))
                self._open.discard(listener)
                listener.close()
