"""Turns each key's running total into charges: its growth, spread over the time between two readings."""

from collections.abc import Iterator
from dataclasses import asdict

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.values import Duration, Interval, SecretText
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.ports import Poll, Reading, Source
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import DAY, MINUTE
from spend_watchdog.providers.keys import Account, Lender, Tally, hashed

_KEY = "key "
_GONE_KEPT = 35 * DAY


class TotalsSettings(SourceSettings, Lender):
    labels = ("key",)
    has_history = False

    api_key: SecretText
    every: Interval = 15
    lag: Duration = 2 * MINUTE

    def build(self, config: Config) -> Source:
        return RunningTotals(self.account(), self.lag)


class RunningTotals(Source):
    def __init__(self, account: Account, lag: float) -> None:
        self._account = account
        self._lag = lag

    def read(self, poll: Poll) -> Reading:
        listing, now = self._account.keys(), poll.now
        # Readings are numbered, since a clock that steps back could give two of them one time.
        number, last_read = poll.memo.get("readings", 0) + 1, poll.memo.get("read", now)
        reading = Reading(memo={"readings": number, "read": now}, error=listed(listing.problems, 2) or None)
        gone = dict(_missing(poll, {key.id for key in listing.keys}))
        for id, tally in gone.items():
            seen = poll.memo[_KEY + id].get("seen", last_read)
            reading.memo[_KEY + id] = {"tally": asdict(tally), "seen": seen} if seen > now - _GONE_KEPT else None
        new_since = poll.memo.get("new since")
        # A key with no date is new if a whole listing lacked it, unless that was another account's listing.
        account = hashed(self._account.base_url + self._account.credential.reveal())[:6]
        undated = last_read if poll.memo.get("listed whole") == account else None
        reading.memo["listed whole"] = None if listing.problems else account
        for key in listing.keys:
            created = key.tally.created or undated
            if known := poll.memo.get(_KEY + key.id):
                start, usd = known.get("seen", last_read), _growth(Tally(**known["tally"]), key.tally, now)
            elif new_since and created and created >= new_since and not _is_regenerated(key.tally, gone):
                start, usd = created, max(key.tally.lifetime or 0, key.tally.period or 0)
            else:
                start, usd = now, 0
            if usd > 0:
                charge = Charge(f"{number}/{key.id}", min(start, now), now, usd, labels=labels(key=key.id))
                reading.charges.append(charge)
                if key.name:
                    reading.names[key.id] = key.name
            reading.memo[_KEY + key.id] = {"tally": asdict(key.tally)}
        if not new_since:
            reading.memo["new since"] = int(now)  # Providers may round a key's creation down to the second.
        elif not listing.problems:
            # A listing can trail, so a key created just before this reading is still new to the next.
            reading.memo["new since"] = min(int(now), max(new_since, now - self._lag))
        return reading


def _missing(poll: Poll, present: set[str]) -> Iterator[tuple[str, Tally]]:
    """Keys that were deleted, or that one listing left out."""
    for name, known in poll.memo.items():
        if name.startswith(_KEY) and (id := name.removeprefix(_KEY)) not in present:
            yield id, Tally(**known["tally"])


def _is_regenerated(tally: Tally, gone: dict[str, Tally]) -> bool:
    """A new secret gives a LiteLLM key a new id, while its creation time and its spend stay."""
    return any(other.created == tally.created for other in gone.values())


def _growth(old: Tally, new: Tally, now: float) -> int:
    """Zero or less if a total fell with no sign of a reset."""
    if old.lifetime is not None and new.lifetime is not None:
        return new.lifetime - old.lifetime
    if old.period is None or new.period is None:
        return 0
    moved = old.period_ends is not None and (new.period_ends or 0) > old.period_ends
    # Editing a budget moves its end too, but before that end has come, and without lowering the total.
    was_reset = moved and (new.period < old.period or (old.period_ends or 0) <= now)
    return new.period if was_reset else new.period - old.period
