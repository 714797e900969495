"""What a source that counts bytes needs from the ledger: a price for its tokens, and who has been sending them."""

from collections import Counter

from spend_watchdog.core.charges import Labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Reading
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import DAY, MINUTE
from spend_watchdog.engine.context import Context

_DAYS_SEARCHED = 7  # For the last day with spend.
_PRICE_LASTS = MINUTE


def read_since(context: Context, source: str, now: float) -> float:
    """How far back a source must be read: for its rules, and further if another takes its price from it."""
    since = context.totals.needed_since(source, now)
    lends = any(other.price_source() == source for other in context.config.sources.values())
    return min(since, now - _DAYS_SEARCHED * DAY) if lends else since


class BorrowedPrice:
    """`priced_like`: another source's dollars for a token, over its last day with spend."""

    def __init__(self, name: str, context: Context) -> None:
        self._context = context
        self._lender = context.config.sources[name].price_source()
        self._needed = any(name in rule.sources and rule.measure == "spend" for rule in context.config.rules.values())
        self._price = 0.0  # Micro-dollars for a token.
        self._expires = float("-inf")

    def apply(self, reading: Reading) -> Failure | None:
        """Price the reading's charges. Gives a failure if a rule needs dollars and there is no price."""
        if self._lender is None:
            return None
        if (now := self._context.runtime.monotonic()) >= self._expires and (price := self._latest(self._lender)):
            self._price, self._expires = price, now + _PRICE_LASTS
        reading.charges = [charge._replace(usd=round(charge.tokens * self._price)) for charge in reading.charges]
        if self._price or not self._needed:
            return None
        health = self._context.store.health.get(self._lender)
        return Failure(
            f"it has no price, since {self._lender} shows no spend in the last {_DAYS_SEARCHED} days. "
            "Set price, or limit tokens",
            permanent=health is not None and health.state != "starting",
        )

    def _latest(self, lender: str) -> float:
        ledger, now = self._context.store.ledger, self._context.runtime.now()
        for days in range(1, _DAYS_SEARCHED + 1):
            charges = [entry.charge for entry in ledger.summary(lender, now - days * DAY, by_labels=False)]
            usd, tokens = sum(charge.usd for charge in charges), sum(charge.tokens for charge in charges)
            if usd > 0 and tokens > 0:
                return usd / tokens
        return 0


def senders(context: Context) -> list[str]:
    """A line for an alert that names who is sending to a provider, the busiest first. None if no source knows."""
    tokens: Counter[Labels] = Counter()
    for name, source in context.config.sources.items():
        if "process" in source.labels:
            for entry in context.store.ledger.entries(name, context.runtime.now() - MINUTE):
                tokens[entry.charge.labels] += entry.charge.tokens
    named = [_sender(dict(labels)) for labels, _ in tokens.most_common()]
    return [f"Sending to a provider in the last minute: {listed(named, 3)}."] if named else []


def _sender(labels: dict[str, str]) -> str:
    user = f" of user {labels['user']}" if "user" in labels else ""
    return f"{labels.get('process', 'an unknown process')}{user} to {labels.get('host', 'it')}"
