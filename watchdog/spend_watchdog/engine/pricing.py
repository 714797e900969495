"""Keeps the price list fresh, and prices estimates again when a better price is known."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from spend_watchdog.clients import price_list
from spend_watchdog.clients.prices import MODEL_NOTICE, UNKNOWN_MODEL, Pricer
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Source
from spend_watchdog.core.text import counted
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.core.usage import Usage
from spend_watchdog.engine.context import Context
from spend_watchdog.store import folder

log = logging.getLogger(__name__)

_UPDATE_EVERY = 6 * HOUR
_RETRY_AFTER = 15 * MINUTE
_UPDATE_DEADLINE = 2 * MINUTE


def reprice(context: Context) -> bool:
    """Bring every estimate up to the prices that are known now, and withdraw the warnings that they answer.

    True if a charge has changed, in which case the totals must be counted again.
    """
    pricer, ledger, now = Pricer(context.config), context.store.ledger, context.runtime.now()
    changed = 0
    for source in context.config.sources:
        for entry in ledger.estimates(source):
            old = entry.charge
            if old.usage:
                usd, guesses, usage = pricer.cost(old.usage, old.start)
                new = old._replace(usd=usd, estimated=bool(guesses), usage=usage)
            else:
                new = old if "*" in context.config.prices else _without_usage(old, pricer)
            if new != old:
                ledger.reprice(source, entry, new)
                changed += 1
    log.debug("priced %s again", counted(changed, "estimate"))
    context.notices.withdraw(
        lambda _, key: key.startswith(MODEL_NOTICE) and pricer.knows(key.removeprefix(MODEL_NOTICE), now)
    )
    return changed > 0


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
            for delay in (5, Source.deadline):
                context.runtime.start("reprice", lambda: None, lambda _: self._reprice(), MINUTE, delay)
            self._reprice()

    def _reprice(self) -> None:
        if reprice(self._context):
            self._context.totals.rebuild(self._context.runtime.now())
