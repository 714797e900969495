"""Money, time and calendar periods.

Money is integer micro-dollars. Times and durations are seconds, from the Unix epoch where absolute.
"""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Literal

DOLLAR = 1_000_000
MINUTE = 60
HOUR = 3600
DAY = 86400

Measure = Literal["spend", "tokens", "calls", "rate", "repeats"]


def micros(usd: Decimal) -> int:
    return round(usd * DOLLAR)


def dollars(amount: int) -> str:
    """`$1,250.50`; amounts under a cent keep their digits, so that none reads as zero."""
    if 0 < amount < DOLLAR // 100:
        return f"${amount / DOLLAR:.6f}".rstrip("0")
    return f"${Decimal(amount) / DOLLAR:,.2f}"


def quantity(measure: Measure, amount: int) -> str:
    if measure == "spend":
        return dollars(amount)
    return f"{dollars(amount)}/h" if measure == "rate" else f"{amount:,}"


def as_number(measure: Measure, amount: int) -> int | float:
    """An amount as JSON gives it: dollars for money, and whole where it is whole."""
    if measure not in ("spend", "rate"):
        return amount
    return amount / DOLLAR if amount % DOLLAR else amount // DOLLAR


def duration(seconds: float) -> str:
    """`10m`, `1h30m`: the form that the config takes."""
    if seconds < MINUTE:
        return f"{round(seconds, 3):g}s"
    parts, rest = [], round(seconds)
    for unit, size in (("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", 1)):
        count, rest = divmod(rest, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)


def iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


Unit = Literal["day", "week", "month"]

# Every time zone in use is a whole number of quarter hours from UTC.
QUARTER_HOUR = 900


@dataclass(frozen=True)
class Period:
    unit: Unit
    zone: tzinfo

    def around(self, moment: float) -> tuple[float, float]:
        """The start and end of the period that holds `moment`. A day may have 23 or 25 hours."""
        return _bounds(self.unit, self.zone, int(moment // QUARTER_HOUR))

    def start(self, moment: float) -> float:
        return self.around(moment)[0]


@lru_cache(maxsize=512)
def _bounds(unit: Unit, zone: tzinfo, quarter: int) -> tuple[float, float]:
    day = datetime.fromtimestamp(quarter * QUARTER_HOUR, zone).date()
    if unit == "day":
        first, following = day, day + timedelta(days=1)
    elif unit == "week":
        first = day - timedelta(days=day.weekday())
        following = first + timedelta(days=7)
    else:
        first = day.replace(day=1)
        following = (first + timedelta(days=31)).replace(day=1)
    return _midnight(first, zone), _midnight(following, zone)


def _midnight(day: date, zone: tzinfo) -> float:
    # Where daylight saving skips midnight, this gives the first moment that does exist.
    return datetime.combine(day, time(), zone).timestamp()
