"""Saves the state, keeps it bounded, and survives the clock and the disk."""

import logging
import sqlite3

from spend_watchdog.core.state import SourceHealth
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.judge import Judge
from spend_watchdog.store import database, folder, rollup

log = logging.getLogger(__name__)

_SAVE_HEALTH_EVERY = 30  # It changes at every poll, which alone is no reason to write.
_SYNC_WITHIN = 1  # Charges are written at once, which outlives this process. Outliving the host waits this long.
_CLOCK_STEP = MINUTE
_DEAF_FOR = 5 * MINUTE  # A channel may fail to take commands for this long before that is announced.


class Housekeeping:
    def __init__(self, context: Context, judge: Judge) -> None:
        self._context = context
        self._judge = judge
        runtime = context.runtime
        self._offset = runtime.now() - runtime.monotonic()
        self._sync_due = 0.0
        self._tidy_due = runtime.monotonic() + MINUTE
        self._told_trouble = False
        self._pruned_to: int | None = None
        self._warn_at: dict[str, float] = {}  # By channel, while it cannot take commands.

    def follow_clock(self) -> None:
        runtime = self._context.runtime
        before, self._offset = self._offset, runtime.now() - runtime.monotonic()
        if self._offset < before - _CLOCK_STEP:  # Meters have forgotten windows that are now current again.
            self._count_again()
        self._context.totals.advance(runtime.now())

    def watch_listeners(self) -> None:
        now, findings = self._context.runtime.monotonic(), self._context.outbox.listening()
        faults = {name: text for name, (kind, text) in findings.items() if kind == "fault"}
        self._warn_at = {name: self._warn_at.get(name, now + _DEAF_FOR) for name in faults}
        for name in [name for name, due in self._warn_at.items() if now >= due]:
            self._warn_at[name] = float("inf")
            self._warn(f"alert {name}: {faults[name]}", "It keeps trying. Stops and the command line work as ever.")

    def save(self, *, durable: bool) -> None:
        store, now = self._context.store, self._context.runtime.monotonic()
        store.ledger.head.tidied = store.ledger.head.tidied or self._context.runtime.now()
        if store.damage:
            self.recover(store.damage)
        self._tell_losses()
        if durable or now >= self._sync_due:
            store.touch()
        if store.is_touched:
            self._sync_due = now + _SAVE_HEALTH_EVERY
        elif store.ledger.has_unsaved:
            self._sync_due = min(self._sync_due, now + _SYNC_WITHIN)
        store.save()
        trouble, store.untold_trouble = store.untold_trouble, None
        if trouble and not self._told_trouble:
            self._told_trouble = True
            details = "The watch goes on from memory, but a restart would lose what is not saved."
            self._warn(f"cannot write in {store.dir}: {trouble}", details)

    def save_charges(self) -> None:
        """Between two passes, when nothing else has changed. Waiting for the disk is left to a pass."""
        self._sync_due = min(self._sync_due, self._context.runtime.monotonic() + _SYNC_WITHIN)
        self._context.store.save()

    def tidy(self) -> None:
        now = self._context.runtime.monotonic()
        if now >= self._tidy_due and not self._context.store.trouble:
            self._told_trouble, self._tidy_due = False, now + HOUR
            try:
                if self._tidy_batch():
                    self._tidy_due = now
            except sqlite3.Error as error:
                if database.is_corrupt(error):
                    raise

    def recover(self, error: sqlite3.Error) -> None:
        if database.is_corrupt(error):
            self._context.store.recover(error)
            self._count_again()
        else:  # It may pass. If it keeps readings from being filed, their sources go blind.
            log.error("the database failed: %s", error)

    def _count_again(self) -> None:
        self._context.resumes.mend()
        self._context.totals.rebuild(self._context.runtime.now())

    def _tell_losses(self) -> None:
        store, outbox = self._context.store, self._context.outbox
        if not store.writable:  # They stay for `status` to show.
            return
        lost, store.untold_loss = store.untold_loss, False
        if lost and store.state_lost:
            outbox.post(outbox.alert("critical", store.state_lost))
        if store.set_aside:
            details = "Totals start again from what each source can still report."
            self._warn(store.set_aside, details if lost else f"Open stops still hold. {details}")
            store.set_aside = None

    def _warn(self, headline: str, details: str) -> None:
        self._context.outbox.post(self._context.outbox.alert("warning", headline, details))

    def _tidy_batch(self) -> bool:
        """True if there is more to do."""
        context, store = self._context, self._context.store
        now = context.runtime.now()
        # Dropping cannot be undone, so a clock that has leapt ahead is believed only at the next tidying.
        sure = min(now, store.ledger.head.tidied or now)
        needed = (context.totals.needed_since(source, sure) for source in context.config.sources)
        quarters = min(sure - rollup.KEEP_QUARTERS, *needed)
        for key, identity in context.state.known["sources"].items():
            settings = context.config.sources.get(identity.name)
            last_read = store.health.get(identity.name, SourceHealth()).last_read or 0
            # A source that was down reads its last hours again when it is back, so those stay as they are.
            single = (min(now, last_read) - settings.lag if settings else now) - rollup.KEEP_SINGLE
            if rollup.roll_up(store.db, store.ledger, key, single, min(single, quarters), context.resumes.times()):
                return True
        self._pruned_to = rollup.prune(store.db, store.ledger, sure, quarters, self._pruned_to)
        if self._pruned_to is not None:
            return True
        store.ledger.head.tidied = now
        if store.dir and store.writable:
            folder.lay_reserves(store.dir)
        context.notices.forget_old()
        context.offers.tidy()
        context.resumes.forget_before(quarters)
        self._judge.forget_trips_before(quarters)
        return False
