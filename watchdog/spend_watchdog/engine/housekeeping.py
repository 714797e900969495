"""The loop's housekeeping: saving, keeping the state bounded, and surviving the clock and the disk."""

import logging
import sqlite3
from dataclasses import replace

from spend_watchdog.core.state import SourceHealth
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.engine import renames
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.polling import NOTICE_KEPT
from spend_watchdog.store import database, folder, rollup

log = logging.getLogger(__name__)

_SAVE_HEALTH_EVERY = 30
_CLOCK_STEP = MINUTE


class Housekeeping:
    def __init__(self, context: Context) -> None:
        self._context = context
        runtime = context.runtime
        self._offset = runtime.now() - runtime.monotonic()
        self._health_due = 0.0
        self._tidy_due = runtime.monotonic() + MINUTE
        self._told_trouble = self._told_loss = False
        context.store.ledger.tidied = context.store.ledger.tidied or runtime.now()
        if renames.follow(context.config, context.store) | self._mend_resumes():
            try:
                context.totals.rebuild(runtime.now())
            except sqlite3.Error as error:
                self.recover(error)

    def follow_clock(self) -> None:
        context = self._context
        offset = context.runtime.now() - context.runtime.monotonic()
        if offset < self._offset - _CLOCK_STEP:
            # Meters have forgotten windows that are now current again.
            self._mend_resumes()
            context.totals.rebuild(context.runtime.now())
        self._offset = offset

    def save(self) -> None:
        context, store = self._context, self._context.store
        now = context.runtime.monotonic()
        if store.damage:
            self.recover(store.damage)
        if store.state_lost and not self._told_loss:
            context.outbox.post(context.outbox.alert("critical", store.state_lost))
        if store.set_aside:
            details = "Totals start again from what each source can still report."
            if self._told_loss or not store.state_lost:
                details = f"Open stops still hold. {details}"
            context.outbox.post(context.outbox.alert("warning", store.set_aside, details))
            store.set_aside = None
        self._told_loss = True
        all_health = now >= self._health_due
        if all_health:
            self._health_due = now + _SAVE_HEALTH_EVERY
        store.save(health=all_health)
        trouble, store.untold_trouble = store.untold_trouble, None
        if trouble and not self._told_trouble:
            details = "The watch goes on from memory, but a restart would lose what is not saved."
            context.outbox.post(context.outbox.alert("warning", f"cannot write in {store.dir}: {trouble}", details))
            self._told_trouble = True
        if now >= self._tidy_due and not store.trouble:
            self._told_trouble = False
            try:
                self._tidy_due = now if self._tidy() else now + HOUR
            except sqlite3.Error as error:
                if database.is_corrupt(error):
                    raise
                self._tidy_due = now + HOUR

    def recover(self, error: sqlite3.Error) -> None:
        if not database.is_corrupt(error):
            # It may pass. If it keeps readings from being filed, their sources go blind.
            log.error("the database failed: %s", error)
            return
        self._context.store.recover(error)
        self._mend_resumes()
        self._context.totals.rebuild(self._context.runtime.now())

    def _mend_resumes(self) -> bool:
        """A resume from the future, or from a ledger that is gone, would hide new spend. True if there was one."""
        mended = False
        now, serial = self._context.runtime.now(), self._context.store.ledger.serial
        for memory in self._context.state.marks.values():
            for group, resume in memory.resumes.items():
                memory.resumes[group] = replace(resume, at=min(resume.at, now), serial=min(resume.serial, serial))
                mended |= memory.resumes[group] != resume
        return mended

    def _tidy(self) -> bool:
        """Do one batch. True if there is more."""
        context, store, state = self._context, self._context.store, self._context.state
        now = context.runtime.now()
        # Dropping cannot be undone, so it believes a clock that has leapt ahead only at the second time of asking.
        sure = min(now, store.ledger.tidied or now)
        needed = (context.totals.needed_since(source, sure) for source in context.config.sources)
        quarters = min(sure - rollup.KEEP_QUARTERS, *needed)
        cuts = [resume.at for memory in state.marks.values() for resume in memory.resumes.values()]
        for key, known in state.known["sources"].items():
            settings, health = context.config.sources.get(known.name), store.health.get(known.name, SourceHealth())
            # A source that was down reads its last hours again when it is back, so those stay as they are.
            settled = min(now, health.last_read or 0) - settings.lag if settings else now
            single = settled - rollup.KEEP_SINGLE
            if rollup.roll_up(store.db, store.ledger, key, single, min(single, quarters), cuts):
                return True
        store.ledger.tidied = now
        rollup.prune(store.db, store.ledger, sure, quarters)
        if store.dir and store.writable:
            folder.lay_reserves(store.dir)
        state.notices = {key: notice for key, notice in state.notices.items() if now - notice[0] < NOTICE_KEPT}
        for memory in state.marks.values():
            for group in [group for group, resume in memory.resumes.items() if resume.at < quarters]:
                del memory.resumes[group]
            for trips in (memory.tripped, memory.rehearsed):
                for group in [group for group, periods in trips.items() if periods[-1] < quarters]:
                    del trips[group]
        return False
