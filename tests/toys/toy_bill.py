"""A source: a file with one amount in dollars, an hour late."""

from spend_watchdog.config.settings import SourceSettings
from spend_watchdog.config.traits import Needs, Suggestion
from spend_watchdog.config.values import FilePath
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.ports import Reading, Source
from spend_watchdog.core.units import DOLLAR, HOUR


class BillSettings(SourceSettings):
    providers = ("litellm",)
    delay = HOUR
    environment = ("TOY_CURRENCY",)

    file: FilePath

    @classmethod
    def detect(cls, machine):
        file, limits = machine.home / "bill", {"early": "spend: $9, per: day"}
        entry = Suggestion("bill", {"file": file}, found="a toy bill", group="toys", limits=limits)
        return entry if file.exists() else None

    def needs(self, name):
        return Needs({"CAP_NET_RAW": f"To read source {name}."}, paths=["file"])

    def build(self, config):
        return Bill(self.file)


class Bill(Source):
    def __init__(self, file):
        self._file = file

    def read(self, poll):
        return Reading([Charge("bill", poll.now, poll.now, int(self._file.read_text()) * DOLLAR)])
