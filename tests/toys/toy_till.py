"""A source that pushes its readings."""

from spend_watchdog.config.settings import SourceSettings
from spend_watchdog.core.inbox import Listener, Push
from spend_watchdog.core.ports import Reading, Source

OPEN = {}  # By name. It stands in for a port.


class TillSettings(SourceSettings):
    def build(self, config):
        return Till()


class Till(Source, Listener):
    def open(self, name, inbox):
        self._name = name
        OPEN[name] = lambda charge, stored: inbox.send(Push(name, Reading([charge]), stored))

    def close(self):
        OPEN.pop(getattr(self, "_name", None), None)

    def read(self, poll):
        return Reading()
