"""Polls each source, files what it reads, and knows when it has gone blind."""

import logging
from collections.abc import Iterable

from spend_watchdog.config.settings import SourceSettings
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.inbox import Listener
from spend_watchdog.core.ports import Notice, Poll, Reading
from spend_watchdog.core.state import SourceHealth
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DAY, HOUR, MINUTE, duration
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.pricing import BorrowedPrice, read_since

log = logging.getLogger(__name__)

_FIRST_READ_WITHIN = 5 * MINUTE
_LONGEST_BACKOFF = 2 * MINUTE
_LARGEST_AMOUNT = 10**15


class Poller:
    def __init__(self, name: str, settings: SourceSettings, context: Context) -> None:
        self.name = name
        self.settings = settings
        self.source = context.listeners.build(name, settings, context.config)
        self._context = context
        self._price = BorrowedPrice(name, context)
        self._failures = 0
        self._began = self._aged = context.runtime.monotonic()
        self._waiting_since: float | None = None  # When the poll that is under way began, or the next one will.
        self._incomplete_since: float | None = None
        self._repeat = True
        self.finished = False
        self.has_read = False  # This run has read the source to its end.

    @property
    def health(self) -> SourceHealth:
        if self.name not in self._context.store.health:
            self._context.store.health[self.name] = SourceHealth()
        return self._context.store.health[self.name]

    @property
    def failing(self) -> bool:
        """Whether this run has tried in vain. An earlier run's failure, or a long wait between polls, is not that."""
        since, now = self._waiting_since, self._context.runtime.monotonic()
        return self._failures > 0 or (since is not None and now - since >= self._patience)

    @property
    def _patience(self) -> float:
        """A source that is polled rarely may miss a few polls, but one that has never worked is news in minutes."""
        if self.health.last_read is None and not self.settings.blind_after:
            return _FIRST_READ_WITHIN
        return self.settings.patience

    def start(self) -> None:
        health, every = self.health, self.settings.every
        wait = 0.0
        if self.settings.paid and health.last_attempt is not None:
            wait = min(every, health.last_attempt + every - self._context.runtime.now())
        if wait <= 0 and health.state == "ok":
            health.state = "starting"
        self._forget_fleet()
        self._poll(wait)

    def read_once(self) -> None:
        """For `check`: one poll, whose failure is blindness at once."""
        self._repeat, self.finished = False, False
        self.health.state = "starting"
        self._forget_fleet()
        self._poll(0)

    def close(self) -> None:
        if not isinstance(self.source, Listener):  # Those may outlive this engine.
            self.source.close()

    def age(self) -> None:
        """Count the time without a good reading. Time asleep or shut down does not pass on this clock."""
        now, health = self._context.runtime.monotonic(), self.health
        health.unseen += now - self._aged
        self._aged = now
        if health.state != "blind" and health.unseen >= self._patience and self.failing:
            self._go_blind()

    def take(self, reading: Reading, asked: float) -> None:
        """File a good reading that was asked for at `asked`."""
        context, health = self._context, self.health
        self._file(reading, asked)
        if health.state == "blind":
            context.outbox.post(context.outbox.alert("info", f"source {self.name} reads again"), self._channels())
        if health.last_read is None:
            health.first_read = asked
            context.store.touch()
        self.has_read |= not reading.more
        health.state, health.last_read, health.unseen = "ok", context.runtime.now(), 0
        self._aged = context.runtime.monotonic()
        context.resumes.end_excuses(self.name)
        if not reading.more or reading.error:
            self._note_incomplete(reading.error and safe(reading.error))
        self.announce(reading.notices)

    def _forget_fleet(self) -> None:
        """What an earlier run saw running may be down by now, or left out by this config."""
        self.health.running = []
        self._context.totals.show_running(self.name)

    def _file(self, reading: Reading, asked: float) -> None:
        health = self.health
        if reading.faults is not None:
            known, health.faults = health.faults, [safe(fault) for fault in reading.faults]
            self._warn([f"source {self.name}: {fault}" for fault in health.faults if fault not in known])
        if reading.subscription is not None:
            health.subscription = reading.subscription
        if reading.running is not None:
            health.running, health.running_seen = reading.running, asked
        self._context.names().learn(self.name, reading.names)
        self.announce(self._context.totals.record(self.name, reading, self._context.runtime.now()))

    def _poll(self, delay: float, continued: bool = False) -> None:
        context, runtime = self._context, self._context.runtime
        ledger = context.store.ledger
        memo = dict(ledger.memo(self.name))
        since = read_since(context, self.name, runtime.now() + max(0, delay))
        self._waiting_since = runtime.monotonic() + max(0, delay)
        if not continued:
            self._began = self._waiting_since

        def read() -> tuple[Reading, float]:
            asked = runtime.now()
            if self.settings.paid and not continued:
                runtime.post(self._note_attempt, wait=1)
            reading = self.source.read(Poll(asked, since, memo, continued))
            for charge in reading.charges:
                _check(charge, asked)
            return reading, asked

        def done(result: tuple[Reading, float] | Failure) -> None:
            self._waiting_since = None
            if context.store.ledger is not ledger:
                self._poll(0)  # The database was replaced, and this reading builds on what was lost with it.
            elif isinstance(result, Failure):
                self._failed(result)
            elif unpriced := self._price.apply(result[0]):
                self._salvage(*result, unpriced)
            elif result[0].sound:
                self._succeeded(*result)
            else:
                self._salvage(*result, Failure(result[0].error or "its data cannot be read"))

        runtime.start(f"source {self.name}", read, done, self.source.deadline, delay)

    def _note_attempt(self) -> None:
        """Saved before the request is made, or a crash loop would buy one at every start."""
        self.health.last_attempt = self._context.runtime.now()
        self._context.store.touch()

    def _succeeded(self, reading: Reading, asked: float) -> None:
        self._failures = 0
        try:
            self.take(reading, asked)
        finally:
            if reading.more:
                self._poll(0, continued=True)
            else:
                self._again(self._began + self.settings.every - self._context.runtime.monotonic())

    def _salvage(self, reading: Reading, asked: float, failure: Failure) -> None:
        try:
            self._file(reading, asked)
            self.announce(reading.notices)
        finally:
            self._failed(failure, more=reading.more)

    def _failed(self, failure: Failure, *, more: bool = False) -> None:
        health, settings = self.health, self.settings
        if health.error != str(failure) and self._repeat:
            log.warning("source %s: %s", self.name, failure)
        health.error = str(failure)
        if health.state != "blind" and (failure.permanent or not (self._repeat or more)):
            self._go_blind()
        self._failures += 1
        if more:
            self._poll(0, continued=True)
            return
        pause = settings.every
        if settings.paid and failure.unsent:
            health.last_attempt, pause = None, min(pause, MINUTE)
            self._context.store.touch()
        elif not (settings.local or settings.paid):
            pause = max(pause, min(pause * 2 ** min(self._failures - 1, 3), _LONGEST_BACKOFF))
        self._again(max(pause, min(failure.retry_after, HOUR)))

    def _again(self, delay: float) -> None:
        if self._repeat:
            self._poll(delay)
        else:
            self.finished = True

    def _go_blind(self) -> None:
        health, outbox = self.health, self._context.outbox
        health.state = "blind"
        health.error = health.error or f"no good reading for {duration(health.unseen)}"
        rules = ", ".join(rule.name for rule in self._context.config.rules.values() if self.name in rule.sources)
        unguarded = [f"New spend there goes unseen by: {rules}."] if rules else []
        outbox.post(
            outbox.alert("warning", f"source {self.name} is blind: {health.error}", *unguarded), self._channels()
        )
        self._context.store.touch()

    def _note_incomplete(self, error: str | None) -> None:
        earlier, self.health.error = self.health.error, error
        now = self._context.runtime.monotonic()
        if error is None:
            self._incomplete_since = None
            if earlier:
                self._context.notices.withdraw(lambda source, key: source == self.name and not key)
        elif self._incomplete_since is None:
            self._incomplete_since = now
            log.warning("source %s: %s", self.name, error)
        elif now - self._incomplete_since >= self.settings.patience:
            self.announce([Notice("", f"partly blind: {error}")])

    def announce(self, notices: Iterable[Notice]) -> None:
        self._warn(self._context.notices.add(self.name, notices))

    def _warn(self, lines: list[str]) -> None:
        if lines:
            self._context.outbox.post(self._context.outbox.alert("warning", *lines), self._channels())

    def _channels(self) -> list[str]:
        """Those of the rules that depend on this source."""
        rules = [rule for rule in self._context.config.rules.values() if self.name in rule.sources]
        alerts = self._context.config.alerts
        return [name for name in alerts if not rules or any(name in rule.alert for rule in rules)]


def _check(charge: Charge, now: float) -> None:
    """One absurd charge would stall the loop that spreads it over its span, and then be stored."""
    if not (0 <= charge.start <= min(charge.end, now + DAY) and charge.end <= now + 366 * DAY):
        raise Failure(f"it reported spend at an impossible time ({charge.start:.0f} to {charge.end:.0f})")
    if not all(0 <= amount <= _LARGEST_AMOUNT for amount in (charge.usd, charge.tokens, charge.calls)):
        raise Failure("it reported an amount that is negative or impossibly large")
