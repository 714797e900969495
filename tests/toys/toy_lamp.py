"""A target: a file that says on or off."""

from spend_watchdog.config.settings import TargetSettings
from spend_watchdog.config.traits import Effect, Needs, Suggestion
from spend_watchdog.config.values import FilePath
from spend_watchdog.core.ports import Found, Outcome, Resource, Target


class LampSettings(TargetSettings):
    file: FilePath

    @classmethod
    def detect(cls, machine):
        file = machine.home / "lamp"
        return Suggestion("lamp", {"file": file}, found="a toy lamp") if file.exists() else None

    def needs(self, name):
        return Needs(groups=["lamps"])

    def effect(self, agent, config):
        return Effect(("calls",), provided=["the agent needs light"], grace=7)

    def build(self, config):
        return Lamp(self.file)


class Lamp(Target):
    def __init__(self, file):
        self._file = file

    def find(self, sweep):
        return Found([Resource("lamp", "the lamp", running=self._file.read_text() == "on")])

    def stop(self, resources, sweep):
        sweep.hold([(resource, {}) for resource in resources])
        self._file.write_text("off")
        return Outcome(["the lamp"])

    def undo(self, hold):
        self._file.write_text("on")
