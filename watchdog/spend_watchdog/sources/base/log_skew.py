"""Dates the lines of a usage log whose writers may have different clocks, by their order in the file.

A line was written no later than the one after it, and the last no later than the file. So going backwards, a line
that is dated well after the next one is from a clock that runs ahead, and is moved back by that clock's lead:

    dated     09:58   11:59   10:00   12:01   (the file: 10:01)
    written   09:58   09:59   10:00   10:01
"""

from array import array
from collections.abc import Callable
from contextlib import suppress
from os import fstat
from typing import Any, NamedTuple

from spend_watchdog.core.units import DAY, MINUTE
from spend_watchdog.sources.base.log_reader import Bookmark, parse

_DISORDER = 10 * MINUTE  # Calls that are dated by their start are logged out of order, by up to their length.


class Redated(NamedTuple):
    end: int  # The offset up to which the file was looked at.
    times: dict[int, float]  # By offset, for the lines that were moved.


def redate(path: str, start: int, time_of: Callable[[dict[str, Any]], float], now: float) -> Redated:
    """The lines from `start` on. None is moved unless one of them is dated in the future."""
    offsets, dates, mark, written = array("q"), array("d"), Bookmark(start), now
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        for block in mark.read_on(file):
            for offset, text in block.with_offsets():
                with suppress(ValueError):
                    dates.append(time_of(parse(text)))
                    offsets.append(offset)
        written = min(now, fstat(file.fileno()).st_mtime)
    times, lead = {}, 0.0
    for offset, date in zip(reversed(offsets), reversed(dates), strict=True):
        excess, is_future = date - written, date > now + MINUTE
        if is_future or (0 < lead < DAY and excess > min(lead / 2, _DISORDER)):
            # A lead of days says nothing about the next line's: that may be from yet another clock.
            lead = excess if lead >= DAY and excess < lead - DAY else max(lead, excess)
            written = times[offset] = max(0, date - lead)
        else:
            written = min(date, now)
    return Redated(mark.offset, times)
