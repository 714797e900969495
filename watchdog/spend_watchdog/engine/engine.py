"""The engine. `run`, `check`, `status` and `resume` all drive this; they differ in what they start."""

import sqlite3
from collections.abc import Callable

from spend_watchdog.config.settings import Config
from spend_watchdog.engine.admission import Admission
from spend_watchdog.engine.announcer import Announcer
from spend_watchdog.engine.commands import Resumed, ResumeRequest, resume
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer
from spend_watchdog.engine.housekeeping import Upkeep
from spend_watchdog.engine.judge import Judge
from spend_watchdog.engine.outbox import Outbox
from spend_watchdog.engine.polling import Reader
from spend_watchdog.engine.pricing import reprice
from spend_watchdog.engine.rule_totals import Books
from spend_watchdog.engine.runtime import Runtime
from spend_watchdog.store.store import Store


class Engine:
    def __init__(self, config: Config, store: Store, runtime: Runtime) -> None:
        try:
            books = Books(config, store, runtime.now())
        except sqlite3.Error as error:
            store.recover(error)
            books = Books(config, store, runtime.now())
        self.context = context = Context(config, store, runtime, books, Outbox(config, store.state, runtime))
        self.readers = {name: Reader(name, settings, context) for name, settings in config.sources.items()}
        self.judge = Judge(context, self.readers)
        self.admission = Admission(context, self.readers, self.judge)
        self.enforcer = Enforcer(context)
        self._announcer = Announcer(context)
        self._upkeep = Upkeep(context)
        self.shielded(lambda: reprice(context))

    def start(self) -> None:
        self.judge.reconcile()
        self.admission.start()
        for reader in self.readers.values():
            reader.start()

    def step(self) -> None:
        """One pass of the loop. Stops start before anything is written, and alerts leave only after."""
        self._upkeep.follow_clock()
        for reader in self.readers.values():
            reader.age()
        self.judge.step()
        self.admission.decide()
        self.enforcer.sweep()
        self.admission.answer()
        self._announcer.step()
        self._upkeep.save()
        self.enforcer.release()
        self.context.outbox.step()

    def resume(self, request: ResumeRequest) -> Resumed:
        self._announcer.flush()
        resumed = resume(self.context, request)
        self.enforcer.holds.retry_now()
        self.context.store.save()
        return resumed

    def close(self) -> None:
        for reader in self.readers.values():
            reader.source.close()
        self.shielded(self.admission.close)

    def shielded(self, call: Callable[[], None]) -> None:
        """Run part of the loop so that a corrupt database costs its contents, and not the watch."""
        try:
            call()
        except sqlite3.Error as error:
            self._upkeep.recover(error)
