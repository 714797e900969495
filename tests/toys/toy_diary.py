"""A channel: a file that alerts are added to."""

from spend_watchdog.config.settings import AlertSettings
from spend_watchdog.config.traits import Needs, Suggestion
from spend_watchdog.config.values import FilePath
from spend_watchdog.core.ports import Channel


class DiarySettings(AlertSettings):
    file: FilePath

    @classmethod
    def detect(cls, machine):
        return Suggestion("diary", {"file": machine.home / "diary"})

    def needs(self, name):
        return Needs(groups=["diarists"])

    def build(self, config):
        return Diary(self.file)


class Diary(Channel):
    def __init__(self, file):
        self._file = file

    def send(self, alert, recipient):
        with self._file.open("a") as diary:
            print(*alert.lines(), sep="\n", file=diary)
