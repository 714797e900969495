"""The engine. `run`, `check`, `status` and `resume` all drive this; they differ in what they start."""

import sqlite3
from collections.abc import Callable

from spend_watchdog.config.settings import Config
from spend_watchdog.engine.admission import Admission
from spend_watchdog.engine.announcer import Announcer
from spend_watchdog.engine.commands import Resumed, ResumeRequest, resume
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer
from spend_watchdog.engine.housekeeping import Housekeeping
from spend_watchdog.engine.judge import Judge
from spend_watchdog.engine.outbox import Outbox
from spend_watchdog.engine.polling import Poller
from spend_watchdog.engine.pricing import reprice
from spend_watchdog.engine.rule_totals import RuleTotals
from spend_watchdog.engine.runtime import Runtime
from spend_watchdog.store.store import Store


class Engine:
    def __init__(self, config: Config, store: Store, runtime: Runtime) -> None:
        try:
            totals = RuleTotals(config, store, runtime.now())
        except sqlite3.Error as error:
            store.recover(error)
            totals = RuleTotals(config, store, runtime.now())
        self.context = context = Context(config, store, runtime, totals, Outbox(config, store.state, runtime))
        self.pollers = {name: Poller(name, settings, context) for name, settings in config.sources.items()}
        self.judge = Judge(context, self.pollers)
        self.admission = Admission(context, self.pollers, self.judge)
        self.enforcer = Enforcer(context)
        self._announcer = Announcer(context)
        self._housekeeping = Housekeeping(context)
        self.shielded(lambda: reprice(context))

    def start(self) -> None:
        self.judge.reconcile()
        self.admission.start()
        for poller in self.pollers.values():
            poller.start()

    def step(self) -> None:
        """One pass of the loop. Stops start before anything is written, and alerts leave only after."""
        self._housekeeping.follow_clock()
        for poller in self.pollers.values():
            poller.age()
        self.judge.step()
        self.admission.decide()
        self.enforcer.sweep()
        self.admission.answer()
        self._announcer.step()
        self._housekeeping.save()
        self.enforcer.release()
        self.context.outbox.step()

    def resume(self, request: ResumeRequest) -> Resumed:
        self._announcer.flush()
        resumed = resume(self.context, request)
        self.enforcer.holds.retry_now()
        self.context.store.save()
        return resumed

    def close(self) -> None:
        for poller in self.pollers.values():
            poller.source.close()
        self.shielded(self.admission.close)

    def shielded(self, call: Callable[[], None]) -> None:
        """Run part of the loop so that a corrupt database costs its contents, and not the watch."""
        try:
            call()
        except sqlite3.Error as error:
            self._housekeeping.recover(error)
