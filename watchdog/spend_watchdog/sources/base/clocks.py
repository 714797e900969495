"""Dates the lines of a log whose writer's clock differs from this host's."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from spend_watchdog.core.units import DAY, MINUTE

_TAIL = 64 * 1024


class LogClock(NamedTuple):
    now: float
    lead: float = 0  # Seconds by which the last line's date is later than the moment it was written.
    is_ahead: bool = False  # That date is still to come.
    backlog: bool = False  # The lines were there before the log was first read.

    def corrected(self, time: float) -> float:
        """When a line was written. Counting all future lines as now would pile hours of spend into one moment."""
        # Among live lines, or with a lead of days, a date in the past is more likely from a writer that is right.
        if self.is_ahead and (time > self.now + MINUTE or (self.backlog and self.lead < DAY)):
            time -= self.lead
        return max(0, min(time, self.now))


def clock_of(path: str, time_of: Callable[[dict[str, Any]], float], now: float, *, backlog: bool) -> LogClock:
    """Compare the last dated line with the file's modification time. `time_of` raises `ValueError` for no date."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        for line in reversed(os.pread(file.fileno(), _TAIL, max(0, info.st_size - _TAIL)).splitlines()):
            with suppress(ValueError, OverflowError, RecursionError):
                if isinstance(record := json.loads(line), dict):
                    time = time_of(record)
                    return LogClock(now, time - min(info.st_mtime, now), time > now + MINUTE, backlog)
    return LogClock(now)
