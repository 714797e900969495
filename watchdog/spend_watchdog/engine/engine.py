"""The engine. `run`, `exec`, `check`, `status` and `simulate` all drive this; they differ in what they start."""

import sqlite3
from collections.abc import Callable, Iterator
from functools import partial

from spend_watchdog.config.settings import Config
from spend_watchdog.core.inbox import Command, Push
from spend_watchdog.core.ports import Poll
from spend_watchdog.core.rules import EVERYTHING, Rule
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.engine import renames
from spend_watchdog.engine.admission import Admission
from spend_watchdog.engine.announcer import Announcer
from spend_watchdog.engine.commands.dispatch import Commands
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.enforcer import Enforcer
from spend_watchdog.engine.housekeeping import Housekeeping
from spend_watchdog.engine.judge import Judge
from spend_watchdog.engine.listeners import Listeners
from spend_watchdog.engine.polling import Poller
from spend_watchdog.engine.pricing import reprice
from spend_watchdog.store.store import Store


class Engine:
    def __init__(
        self, config: Config, store: Store, runtime: Runtime, listeners: Listeners | None = None, leeway: float = 0
    ) -> None:
        """`leeway` is how long a used-up budget waits to trip. It is safe where every source is a gateway."""
        self.context = context = Context(config, store, runtime, listeners or Listeners(runtime))
        self.inbox = context.listeners.inbox
        self.pollers = {name: Poller(name, settings, context) for name, settings in config.sources.items()}
        self.judge = Judge(context, self.pollers, leeway)
        self.admission = Admission(context, self.pollers, self.judge)
        self.enforcer = Enforcer(context)
        self._announcer = Announcer(context)
        self._commands = Commands(context, self.judge, self.enforcer, self._announcer)
        self._housekeeping = Housekeeping(context, self.judge)
        self._unconfirmed: list[Callable[[bool], None]] = []  # Listeners that wait to hear that a reading is stored.
        self._counting: Iterator[None] | None = None
        self._once_counted: Callable[[], None] = lambda: None

    @property
    def is_counting(self) -> bool:
        """Whether it has yet to count what is stored. Until it has, it keeps up its stops and does nothing else."""
        return self._counting is not None

    @property
    def is_behind(self) -> bool:
        """Whether the next pass has work waiting."""
        return self.is_counting or self.context.totals.has_unjudged

    def load(self) -> None:
        """Fit the stored state to this config, and count what is stored. That is all it takes to show the status."""
        self._fit_state()
        self._counting = self._count_stored()
        while self._counting:
            self._count_batch()

    def start(self, previous: "Engine | None" = None, then: Callable[[], None] = lambda: None) -> None:
        """Load, poll and listen. At a reload, it takes over the calls and commands that `previous` has open.

        Nothing may change the ledger while it is counted. `then` is called once that is over.
        """
        self._fit_state()
        self.fit_incidents()
        self.inbox.dry_run = self.context.config.dry_run
        self._counting, self._once_counted = self._count_stored(), partial(self._begin, previous, then)
        self._count_batch()

    def fit_incidents(self) -> None:
        """Bring the incidents of an earlier run in line with this config. No sweep may come before it."""
        self.judge.close_outdated()
        self.enforcer.follow_rules()

    def step(self) -> None:
        """One pass of the loop. Stops start before anything is written, and nothing leaves until it is written."""
        if self._counting:
            self.enforcer.sweep()
            self._save()
            self.context.outbox.step()
            self._count_batch()
            return
        self._housekeeping.follow_clock()
        self._receive()
        for poller in self.pollers.values():
            poller.age()
        self.judge.step()
        self.admission.decide()
        self.admission.keep_histories()
        self.enforcer.sweep()
        self.judge.withdraw_warnings()
        self._announcer.step()
        self._housekeeping.watch_listeners()
        self._save()
        self.admission.answer()
        self.enforcer.release()
        self._commands.reply()
        self.context.outbox.step()
        self._housekeeping.tidy()

    def admit(self) -> bool:
        """Answer a gateway's calls between two passes. The gateway asks for the next pass soon after.

        False if it takes a pass now, as when a call has tripped a rule.
        """
        if self._counting:
            return False
        self._housekeeping.follow_clock()  # The host may have slept since the last pass.
        self._receive()
        self.admission.decide()
        if self.context.store.is_touched or self._unconfirmed:
            return False
        self._housekeeping.save_charges()
        self.admission.answer()
        return True

    def step_commands(self, *, sweep: bool) -> None:
        """The part of a pass that a command needs when no daemon runs. It judges nothing and sends nothing."""
        self._receive()
        if sweep:
            self.enforcer.sweep()
        self.judge.withdraw_warnings()
        self._save()
        self.enforcer.release()
        self._commands.reply()

    def trip(self, rule: Rule, headline: str) -> None:
        """Open an incident for a reason that no meter knows of."""
        self.judge.open(rule, EVERYTHING, "limit", headline)

    def refuse_calls(self, reason: str) -> None:
        """From now on, whatever the budgets say. A budget that is used up no longer waits to trip."""
        self.admission.shut, self.judge.leeway = reason, 0

    def close(self, successor: Config | None = None) -> None:
        """Listeners that `successor` has unchanged stay open, and so do their calls."""
        self.context.listeners.close(unless_in=successor)
        for poller in self.pollers.values():
            poller.close()
        self.shielded(self._receive)  # The calls that were cut off have settled.
        self.shielded(lambda: self.admission.close(successor))
        self.judge.flush()
        self.shielded(self._save)

    def shielded(self, call: Callable[[], object]) -> object:
        """Run part of the loop so that a corrupt database costs its contents, and not the watch."""
        try:
            return call()
        except sqlite3.Error as error:
            self._housekeeping.recover(error)
            return None

    def _fit_state(self) -> None:
        renames.follow(self.context.config, self.context.store)
        self.context.incidents.load()
        self.context.resumes.mend()
        self.context.totals.reset()

    def _count_stored(self) -> Iterator[None]:
        while self.context.store.sum_batch():
            yield
        yield from reprice(self.context)
        if self.context.store.ledger.has_unsaved:
            yield  # The pass saves the new prices. Saved in the middle of the count, they would be missed by it.
        yield from self.context.totals.count_stored(self.context.runtime.now())

    def _count_batch(self) -> None:
        assert self._counting
        try:
            next(self._counting)
        except sqlite3.Error as error:
            self.context.store.carry_on_without(error)
            self.context.resumes.mend()
            self._counting = self._count_stored()
        except StopIteration:
            self._counting = None
            self._once_counted()

    def _begin(self, previous: "Engine | None", then: Callable[[], None]) -> None:
        self._once_counted = lambda: None  # Lets go of `previous`.
        if previous:
            self.admission.take_over(previous.admission)
            self._commands.take_over(previous._commands)
        self.shielded(self.admission.charge_cut_off)
        # `exec` has no state folder. If it listened in Slack too, it would take commands that are meant for the daemon.
        self.context.listeners.open(channels=self.context.store.dir is not None)
        for poller in self.pollers.values():
            poller.start()
        then()

    def _receive(self) -> None:
        for message in self.inbox.take():
            match message:
                case Push(source, reading, stored):
                    now = self.context.runtime.now()
                    if callable(reading):
                        reading = reading(Poll(now, now, self.context.store.ledger.memo(source)))
                    self.pollers[source].take(reading, now)
                    if stored:
                        self._unconfirmed.append(stored)
                case Command():
                    self.judge.withdraw_warnings()  # What came just before may have outdated a button.
                    self._commands.carry_out(message)
                case _:
                    self.admission.receive(message)

    def _save(self) -> None:
        """The one point at which the state is saved."""
        self._housekeeping.save(durable=bool(self._unconfirmed))
        while self._unconfirmed:
            self._unconfirmed.pop(0)(not self.context.store.trouble)
