"""Keeps the price list fresh, prices estimates again when a better price is known, and lends a source's price."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path

from spend_watchdog.clients import price_list
from spend_watchdog.clients.prices import MODEL_NOTICE, UNKNOWN_MODEL, Pricer
from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Reading, Source
from spend_watchdog.core.units import DAY, HOUR, MINUTE
from spend_watchdog.core.usage import Usage
from spend_watchdog.engine.context import Context
from spend_watchdog.store import folder

log = logging.getLogger(__name__)

_BATCH = 1000
_UPDATE_EVERY = 6 * HOUR
_RETRY_AFTER = 15 * MINUTE
_UPDATE_DEADLINE = 2 * MINUTE
_DAYS_READ = 7  # Of a source that lends its price, to find its last day with spend.
_DAYS_SEARCHED = 35  # Of what is stored already.
_MOST_UNPRICED = 3600
_PRICE_LASTS = MINUTE


def reprice(context: Context, *, counted: bool = False) -> Iterator[None]:
    """Bring the estimates up to the prices that are known now, a batch at a time, and withdraw answered warnings.

    With `counted`, the meters have them already, and are told of each change.
    """
    pricer, ledger, now = Pricer(context.config), context.store.ledger, context.runtime.now()
    stamp = _prices_stamp(context.config)
    for source in context.config.sources:
        if not counted and ledger.head.priced_with.get(ledger.key_of(source)) == stamp:
            continue
        after: str | None = ""
        while after is not None:
            entries, after = ledger.estimates(source, after, _BATCH)
            for entry in entries:
                if (charge := _priced_again(entry.charge, pricer, context.config)) != entry.charge:
                    new = ledger.reprice(source, entry, charge)
                    if counted:
                        context.totals.replace(source, entry, new)
            if after is not None:
                yield
        ledger.head.priced_with[ledger.key_of(source)] = stamp
    context.notices.withdraw(
        lambda _, key: key.startswith(MODEL_NOTICE) and pricer.knows(key.removeprefix(MODEL_NOTICE), now)
    )


def _prices_stamp(config: Config) -> str:
    """Changes whenever a price may have: with the config's prices, a downloaded list, or an upgrade."""
    library = find_spec("genai_prices")
    files = (config.price_list, __file__, library and library.origin)
    times = [os.stat(file).st_mtime for file in files if file and os.path.exists(file)]
    return blake2b(repr((sorted(config.prices.items()), times)).encode(), digest_size=8).hexdigest()


def _priced_again(charge: Charge, pricer: Pricer, config: Config) -> Charge:
    if charge.usage:
        usd, guesses, usage = pricer.cost(charge.usage, charge.start)
        return charge._replace(usd=usd, estimated=bool(guesses), usage=usage)
    return charge if "*" in config.prices or not charge.estimated else _without_usage(charge, pricer)


def _without_usage(charge: Charge, pricer: Pricer) -> Charge:
    """Lower a guess that version 0.1 stored, once its model's price is known.

    That version kept no usage, but it had one price for all input and one for output, so the dollars and the tokens
    together give both counts. How much was cached is lost, so the result is a ceiling and stays an estimate.
    """
    model = dict(charge.labels).get("model")
    output, rest = divmod(charge.usd - charge.tokens * UNKNOWN_MODEL.input, UNKNOWN_MODEL.output - UNKNOWN_MODEL.input)
    if not model or rest or not 0 <= output <= charge.tokens:
        return charge
    counts = {"input_tokens": charge.tokens - int(output), "output_tokens": int(output)}
    cost = pricer.cost([Usage(model, counts, request_size=0)], charge.start)
    return charge if cost.guesses else charge._replace(usd=min(charge.usd, cost.usd))


def read_since(context: Context, source: str, now: float) -> float:
    """How far back a source must be read: for its rules, and further if another takes its price from it."""
    since = context.totals.needed_since(source, now)
    lends = any(other.price_source() == source for other in context.config.sources.values())
    return min(since, now - _DAYS_READ * DAY) if lends else since


class BorrowedPrice:
    """`priced_like`: another source's dollars for a token, over its last day with spend."""

    def __init__(self, name: str, context: Context) -> None:
        self._context = context
        self._lender = context.config.sources[name].price_source()
        self._needed = any(name in rule.sources and rule.measure == "spend" for rule in context.config.rules.values())
        self._price = 0.0  # Micro-dollars for a token.
        self._expires = float("-inf")
        self._unpriced: deque[Charge] = deque(maxlen=_MOST_UNPRICED)  # They are filed again once there is a price.

    def apply(self, reading: Reading) -> Failure | None:
        """Price the reading's charges. Gives a failure if a rule needs dollars and there is no price."""
        if self._lender is None:
            return None
        if (now := self._context.runtime.monotonic()) >= self._expires and (price := self._latest(self._lender)):
            self._price, self._expires = price, now + _PRICE_LASTS
        if self._price:
            charges, self._unpriced = [*self._unpriced, *reading.charges], deque(maxlen=_MOST_UNPRICED)
            reading.charges = [charge._replace(usd=round(charge.tokens * self._price)) for charge in charges]
            return None
        self._unpriced += reading.charges
        if not self._needed:
            return None
        health = self._context.store.health.get(self._lender)
        if health is None or health.state == "starting":
            return Failure(f"it has no price yet, and waits for {self._lender} to be read")
        why = "cannot be read" if health.state == "blind" else f"shows no spend in the last {_DAYS_READ} days"
        return Failure(f"it has no price, since {self._lender} {why}. Set price, or limit tokens", permanent=True)

    def _latest(self, lender: str) -> float:
        ledger, now = self._context.store.ledger, self._context.runtime.now()

        def over(days: int) -> float:
            charges = [entry.charge for entry in ledger.summary(lender, now - days * DAY, by_labels=False)]
            usd, tokens = sum(charge.usd for charge in charges), sum(charge.tokens for charge in charges)
            return usd / tokens if usd > 0 and tokens > 0 else 0

        return over(_DAYS_SEARCHED) and next(filter(None, map(over, range(1, _DAYS_SEARCHED + 1))))


class PriceUpdater:
    """`update_prices`. Whatever goes wrong here, the last good list stays in use."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._told = False
        self.error: str | None = None

    def start(self, delay: float = 0) -> None:
        config, runtime = self._context.config, self._context.runtime
        if config.update_prices and config.price_list:
            work = partial(self._update, config.update_prices, config.price_list)
            runtime.start("prices", work, self._updated, _UPDATE_DEADLINE, delay)

    def _update(self, url: str, saved: Path) -> bool:
        """Runs off the loop. True if the list has changed."""
        from spend_watchdog.clients import price_updates

        text = price_updates.download(url)
        with suppress(OSError):
            if text == saved.read_bytes():
                return False
        newer = price_updates.vetted(text, price_list.price_list(saved), price_list.utc(self._context.runtime.now()))
        try:
            folder.replace(saved, text)
        except OSError as error:
            raise Failure(f"cannot write {saved}: {error.strerror}") from None
        price_list.use(saved, newer)
        return True

    def _updated(self, result: bool | Failure) -> None:
        context = self._context
        if isinstance(result, Failure):
            self.start(_RETRY_AFTER)
            self.error = f"the price list was not updated: {result}"
            if not self._told:  # A laptop is often offline, and `status` goes on saying it.
                self._told = True
                context.outbox.post(context.outbox.alert("warning", self.error, "The last good list stays in use."))
            return
        self.start(_UPDATE_EVERY)
        self.error = None
        if result:
            log.info("updated the price list")
            # A poll that is under way may still bring guesses made with the old list, so do it again after those.
            for delay in (0, 5, Source.deadline):
                self._go_on(reprice(context, counted=True), delay)

    def _go_on(self, batches: Iterator[None], delay: float = 0) -> None:
        """Do one batch on the loop, with a pass before the next."""

        def one_batch(_: object) -> None:
            if next(batches, True) is None:
                self._go_on(batches)

        self._context.runtime.start("reprice", lambda: None, one_batch, MINUTE, delay)
