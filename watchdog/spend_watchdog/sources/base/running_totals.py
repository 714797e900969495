"""Turns each key's running total into charges: its growth, spread over the time between two readings."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, ClassVar

from spend_watchdog.clients.keys import KeySource, KeyTotals, hashed
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.values import Duration, Interval, SecretText
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.ports import Finding, Poll, Reading, Source
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import DAY, MINUTE
from spend_watchdog.sources.base.counters import Counter
from spend_watchdog.sources.base.named_keys import KeyNames

_KEY = "key "
_GONE_KEPT = 35 * DAY


class TotalsSettings(SourceSettings, KeySource):
    labels: ClassVar[tuple[str, ...]] = ("key",)
    has_history = False

    api_key: SecretText
    every: Interval = 15
    lag: Duration = 2 * MINUTE

    def build(self, config: Config) -> Source:
        return RunningTotals(KeyNames(self, config), self.lag)


class RunningTotals(Source):
    def __init__(self, names: KeyNames, lag: float) -> None:
        self._names = names
        self._account = names.account
        self._lag = lag
        self._sees_only_itself = False

    def read(self, poll: Poll) -> Reading:
        listing, now = self._account.keys(), poll.now
        self._sees_only_itself = [key.id for key in listing.keys] == [hashed(self._account.credential.reveal())]
        # Readings are numbered, since a clock that steps back could give two of them one time.
        number, last_read = poll.memo.get("readings", 0) + 1, poll.memo.get("read", now)
        reading = Reading(memo={"readings": number, "read": now}, error=listed(listing.problems, 2) or None)
        gone = dict(_missing(poll, {key.id for key in listing.keys}))
        for id in gone:
            known = {"seen": last_read} | poll.memo[_KEY + id]
            reading.memo[_KEY + id] = known if known["seen"] > now - _GONE_KEPT else None
        new_since = poll.memo.get("new since")
        # A key with no date is new if a whole listing lacked it, unless that was another account's listing.
        account = hashed(self._account.base_url + self._account.credential.reveal())[:6]
        undated = last_read if poll.memo.get("listed whole") == account else None
        reading.memo["listed whole"] = None if listing.problems else account
        for key in listing.keys:
            created = key.tally.created or undated
            memo = {"tally": asdict(key.tally)}
            if known := poll.memo.get(_KEY + key.id):
                start = known.get("seen", last_read)
                memo, usd = _advance(known, key.tally, now)
            elif new_since and created and created >= new_since and not _is_regenerated(key.tally, gone):
                start, usd = created, max(key.tally.lifetime or 0, key.tally.period or 0)
            else:
                start, usd = now, 0
            if usd > 0:
                tags = labels(key=key.id, team=key.team)
                reading.charges.append(Charge(f"{number}/{key.id}", min(start, now), now, usd, labels=tags))
            reading.memo[_KEY + key.id] = memo
        if not new_since:
            reading.memo["new since"] = int(now)  # Providers may round a key's creation down to the second.
        elif not listing.problems:
            # A listing can trail, so a key created just before this reading is still new to the next.
            reading.memo["new since"] = min(int(now), max(new_since, now - self._lag))
        self._names.note(listing, poll, reading)
        return reading

    def probe(self) -> list[Finding]:
        """A credential that was meant to see every key may see only its own, and the provider gives no error."""
        return [Finding("proven", "it watches 1 key: api_key itself, and no other")] if self._sees_only_itself else []


def _missing(poll: Poll, present: set[str]) -> Iterator[tuple[str, KeyTotals]]:
    """Keys that were deleted, or that one listing left out."""
    for name, known in poll.memo.items():
        if name.startswith(_KEY) and (id := name.removeprefix(_KEY)) not in present:
            yield id, KeyTotals(**known["tally"])


def _is_regenerated(tally: KeyTotals, gone: dict[str, KeyTotals]) -> bool:
    """A new secret gives a LiteLLM key a new id, while its creation time and its spend stay."""
    return any(other.created == tally.created for other in gone.values())


def _advance(known: dict[str, Any], new: KeyTotals, now: float) -> tuple[dict[str, Any], int]:
    """A key's next memo, and its new spend. The memo's tally holds how far each total has been counted."""
    old = KeyTotals(**known["tally"])
    if new.period_ends and new.period_ends <= now and new.period_ends < (old.period_ends or 0):
        new = replace(new, period=old.period, period_ends=old.period_ends)  # A stale copy of a period that is over.
    memo: dict[str, Any] = {"tally": asdict(new)}
    growth = []
    for name, before, total in (("lifetime", old.lifetime, new.lifetime), ("period", old.period, new.period)):
        if before is None or total is None:
            continue
        counter = Counter(before, **known.get(name, {}))
        moved = old.period_ends is not None and (new.period_ends or 0) > old.period_ends
        # Editing a budget moves its end too, but before that end has come, and without emptying the total.
        if name == "period" and moved and ((old.period_ends or 0) <= now or counter.is_reset_by(total)):
            counter = Counter(0)
        counter, usd = counter.advance(total, now)
        growth.append(usd)
        memo["tally"][name] = counter.counted
        if counter != Counter(counter.counted):
            memo[name] = {"dipped_at": counter.dipped_at, "fell_from": counter.fell_from, "rose_at": counter.rose_at}
    return memo, growth[0] if growth else 0  # A lifetime total comes first, since no reset can hide spend from it.
