"""Usage that a provider reports in buckets of time, and revises for a while."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from spend_watchdog.core.charges import Charge
from spend_watchdog.core.ports import Cover, Notice, Poll, Reading
from spend_watchdog.core.units import DAY, HOUR, MINUTE, duration

_CLOCK_TOLERANCE = 2 * MINUTE
_LONGEST_GAP = 366 * DAY

PricedRow = tuple[Charge, tuple[Notice, ...]]  # With what was guessed for its price, or left out of it.


class Range(NamedTuple):
    start: int
    end: int | None  # None is up to the present, by the provider's clock.
    width: str

    @property
    def limit(self) -> int:
        """The most buckets that a page may hold."""
        return 1440 if self.width == "1m" else 168


class Bucket(NamedTuple):
    start: float
    end: float
    charges: list[Charge]  # Their ids need only tell the rows of this bucket apart.
    served: float | None = None  # The provider's clock when it answered.
    notices: frozenset[Notice] = frozenset()

    @classmethod
    def of(cls, start: float, end: float, rows: list[PricedRow], served: float | None = None) -> "Bucket":
        used = [charge for charge, _ in rows if charge.usd or charge.tokens or charge.calls]
        return cls(start, end, used, served, frozenset(notice for _, notices in rows for notice in notices))


def read_series(
    name: str, fetch: Callable[[Range], Iterable[Bucket]], poll: Poll, lag: float, reading: Reading
) -> None:
    """Add to `reading` what is new or may have been revised in one series. On failure, add nothing."""
    known: Mapping[str, Any] = poll.memo.get(name, {})
    recent, *history = _ranges(known, poll, max(HOUR, lag))
    fresh = _fetched(fetch, recent)
    buckets = sorted([*fresh, *(b for part in history for b in _fetched(fetch, part))], key=lambda b: b.start)
    for bucket in buckets:
        reading.charges += _summed(name, bucket)
        last = reading.covers[-1] if reading.covers else None
        if last and last.prefix == f"{name}/" and last.end >= bucket.start:
            reading.covers[-1] = last._replace(end=max(last.end, bucket.end))
        else:
            reading.covers.append(Cover(f"{name}/", bucket.start, bucket.end))
    reading.notices += sorted({notice for bucket in buckets for notice in bucket.notices})
    # How far it has got goes by the provider's clock where it can, since this host's may be wrong.
    newest = max((bucket.end for bucket in fresh), default=0)
    reading.memo[name] = {
        "oldest": min(known.get("oldest", recent.start), *(part.start for part in (recent, *history))),
        "newest": int(min(poll.now, max(newest, poll.now - 2 * HOUR)) // MINUTE * MINUTE),
        "active": any(bucket.charges and bucket.end > poll.now - HOUR for bucket in fresh),
    }
    served = fresh[-1].served if fresh else None
    if served and newest - _CLOCK_TOLERANCE <= served < poll.now - _CLOCK_TOLERANCE:
        reading.clock_ahead = min(poll.now - served, DAY)
        ahead = duration(round((poll.now - served) / MINUTE) * MINUTE)
        reading.notices.append(Notice("clock", f"this host's clock is about {ahead} ahead of the provider's"))


def _ranges(known: Mapping[str, Any], poll: Poll, trailing: float) -> list[Range]:
    """The trailing window and any downtime, then history that no earlier reading has reached."""
    wanted = _hour(min(poll.since, poll.now - trailing))
    oldest = known.get("oldest", _hour(poll.now - trailing))
    start = max(min(known.get("newest", 0), poll.now) - trailing, oldest, poll.now - _LONGEST_GAP)
    ranges = [Range(int(min(start, poll.now - trailing) // MINUTE * MINUTE), None, "1m")]
    oldest = min(oldest, _hour(ranges[0].start + HOUR - 1))
    # Hours will do for history, except in its last day, and in its first hour: a period can begin mid-hour.
    hours_from, hours_until = wanted + HOUR, min(oldest, _hour(poll.now - DAY))
    if hours_from < hours_until:
        ranges += [Range(wanted, hours_from, "1m"), Range(hours_from, hours_until, "1h")]
        wanted = hours_until
    if wanted < oldest:
        ranges.append(Range(wanted, oldest, "1m"))
    return ranges


def _hour(time: float) -> int:
    return int(time // HOUR * HOUR)


def _fetched(fetch: Callable[[Range], Iterable[Bucket]], part: Range) -> list[Bucket]:
    return [b for b in fetch(part) if part.start <= b.start < b.end and (part.end is None or b.start < part.end)]


def _summed(name: str, bucket: Bucket) -> Iterable[Charge]:
    """Rows of one bucket that differ only in something not asked for are one charge."""
    charges: dict[str, Charge] = {}
    for row in bucket.charges:
        if same := charges.get(row.id):
            # A charge is priced again from its usage alone, so that must cover all of its money or none.
            covered = all(each.usage or not each.usd for each in (same, row))
            charges[row.id] = same._replace(
                usd=same.usd + row.usd,
                tokens=same.tokens + row.tokens,
                calls=same.calls + row.calls,
                estimated=same.estimated or row.estimated,
                usage=same.usage + row.usage if covered else (),
            )
        else:
            charges[row.id] = row._replace(id=f"{name}/{bucket.start:.0f}/{row.id}")
    return charges.values()
