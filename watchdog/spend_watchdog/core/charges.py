"""A charge is money, tokens and calls spent over a span of time."""

from functools import lru_cache
from typing import NamedTuple

from spend_watchdog.core.text import safe
from spend_watchdog.core.units import HOUR, QUARTER_HOUR, Measure
from spend_watchdog.core.usage import Usage

Labels = tuple[tuple[str, str], ...]

# A longer span, such as a day of a bill, is mostly spend from before any given moment in it.
LONG_SPAN = HOUR
LABELS_CACHED = 2**15  # Sets of labels. With fewer than are in use, every look-up would miss.


@lru_cache(maxsize=LABELS_CACHED)
def labels(**values: str | None) -> Labels:
    """Labels in their one stored form. The agent may have chosen the values, so they are made safe here."""
    return tuple((name, safe(value, 200)) for name, value in sorted(values.items()) if value)


class Charge(NamedTuple):
    """`id` is unique within its source: a charge read again under the same id replaces the earlier one."""

    id: str
    start: float
    end: float  # Equal to `start` for a single call.
    usd: int
    tokens: int = 0
    calls: int = 0
    labels: Labels = ()
    estimated: bool = False
    usage: tuple[Usage, ...] = ()  # Kept while the price is a guess, so that the charge can be priced again.

    @property
    def is_long(self) -> bool:
        return self.end - self.start > LONG_SPAN

    @property
    def is_brief(self) -> bool:
        """Whether it lies within one quarter hour of the clock, as a single call does."""
        return self.end <= (int(self.start / QUARTER_HOUR) + 1) * QUARTER_HOUR

    def amount(self, measure: Measure) -> int:
        return self.usd if measure == "spend" else self.tokens if measure == "tokens" else self.calls

    def share_before(self, time: float, amount: int) -> int:
        """How much of `amount`, spread evenly over the span, falls before `time`."""
        if time <= self.start:
            return 0
        if time >= self.end:
            return amount
        return round(amount * (time - self.start) / (self.end - self.start))


class Revision(NamedTuple):
    """What a long span stood at when it was reported."""

    reported: float
    usd: int
    tokens: int
    calls: int


class Entry(NamedTuple):
    """A charge as the ledger knows it."""

    charge: Charge
    serial: int  # Of the reading that first brought it. Unlike the clock, this never steps back.
    revisions: tuple[Revision, ...] = ()

    def amount_as_of(self, time: float, measure: Measure) -> int:
        for reported, usd, tokens, calls in reversed(self.revisions):
            if reported <= time:
                return self.charge._replace(usd=usd, tokens=tokens, calls=calls).amount(measure)
        return 0


class Gauge(NamedTuple):
    """Something that runs right now, and its price in micro-dollars an hour."""

    labels: Labels
    hourly: int
    estimated: bool = False
