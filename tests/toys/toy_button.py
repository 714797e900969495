"""A channel with a button, which pushes a command."""

from spend_watchdog.config.settings import AlertSettings
from spend_watchdog.core.inbox import Command, Listener, ResumeRequest
from spend_watchdog.core.ports import Channel

OPEN = {}  # By name. It stands in for a socket.


class ButtonSettings(AlertSettings):
    def build(self, config):
        return Button()


class Button(Channel, Listener):
    def open(self, name, inbox):
        self._name = name
        OPEN[name] = lambda reply: inbox.send(Command(ResumeRequest(by="the button"), reply))

    def close(self):
        del OPEN[self._name]

    def send(self, alert, recipient):
        return None
