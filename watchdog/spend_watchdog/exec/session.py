"""The engine's loop, for as long as one command runs."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Outcome, Sweep, Target
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import Incident
from spend_watchdog.core.text import counted, listed
from spend_watchdog.core.units import dollars, duration
from spend_watchdog.daemon.runtime import LiveRuntime
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.engine import messages
from spend_watchdog.engine.engine import Engine
from spend_watchdog.engine.listeners import Listeners
from spend_watchdog.exec.child import Child
from spend_watchdog.exec.plan import TARGET, pointed_at
from spend_watchdog.sources.gateway import Gateway
from spend_watchdog.store.store import Store

_TICK = 0.1
_TIME_TO_FINISH = 2  # The answer that uses up a limit is paid for, and may be the last that the command needs.
_WAIT_FOR_ALERTS = 20
_CROSSED, _NOT_RUNNABLE, _NOT_FOUND = 3, 126, 127


def run(config: Config, argv: Sequence[str], time_limit: float | None, say: Callable[[str], None]) -> int:
    """Gives the status to end with: negative for a signal."""
    runtime, store, child = LiveRuntime(), Store.open(None, writable=True), Child()
    listeners, target = Listeners(runtime), config.targets[TARGET].build(config)
    with closing(runtime), closing(Engine(config, store, runtime, listeners, leeway=_TIME_TO_FINISH)) as engine:
        # The command starts up while the gateways do, and its first call waits in their backlog.
        gateways = {name: listeners.build(name, settings, config) for name, settings in config.sources.items()}
        ports = {name: each.bind().getsockname()[1] for name, each in gateways.items() if isinstance(each, Gateway)}
        try:
            child.start(argv, pointed_at(ports, config, os.environ), runtime.post)
        except OSError as error:
            say(f"cannot run {argv[0]}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        return _Session(config, engine, store, runtime, child, say).watch(time_limit, target)


@dataclass
class _Session:
    config: Config
    engine: Engine
    store: Store  # Only the engine writes to it.
    runtime: LiveRuntime
    child: Child
    say: Callable[[str], None]
    last_reaped: float = 0

    def watch(self, time_limit: float | None, target: Target) -> int:
        began, incidents = self.runtime.monotonic(), self.store.state.incidents
        deadline = began + (time_limit or float("inf"))
        self.engine.start()
        self._until(lambda: self.child.status is not None or bool(incidents) or self.runtime.monotonic() >= deadline)
        self.engine.refuse_calls("the command has ended")
        self.engine.step()
        if not incidents and self.child.status is None:
            clock = Rule("time", (), "calls", 0, stop=(TARGET,))
            self.engine.trip(clock, f"time tripped: ran for {duration(time_limit or 0)}")
        self.child.follows_stops = False  # The tree is frozen before it is killed.
        if reported := incidents[:1]:
            self._wait_for_stop(incidents[0])
        else:
            self._end_leftovers(target)
        self.engine.close()
        self._turn(0)
        for warning in snapshot(self.engine, running=True).warnings:
            self.say(warning.partition(": ")[2])
        for incident in incidents[len(reported) :]:
            self.say(incident.headline)
        self._sum_up(round(self.runtime.monotonic() - began, 1))
        self._deliver_alerts()
        return _CROSSED if incidents or self.child.status is None else self.child.status

    def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            self._turn(_TICK)

    def _turn(self, timeout: float) -> None:
        self.runtime.turn(timeout)
        self.engine.step()
        if (now := self.runtime.monotonic()) > self.last_reaped + 1:
            self.last_reaped = now
            self.child.reap_orphans()

    def _wait_for_stop(self, incident: Incident) -> None:
        self.engine.refuse_calls(incident.headline)
        self.say(incident.headline)
        self._turn(0)
        self._until(lambda: incident.stops[TARGET].state != "stopping")
        self.child.restore_terminal()
        if (stop := incident.stops[TARGET]).count or stop.problems:
            self.say(messages.stop_line(TARGET, stop).removesuffix(" Retrying."))

    def _end_leftovers(self, target: Target) -> None:
        """Nothing could hold them to the limits once the gateways are gone."""
        results: list[Outcome | Failure] = []
        if not (resources := target.find(Sweep()).resources):
            return
        self.runtime.start("leftovers", lambda: target.stop(resources, Sweep()), results.append, target.deadline)
        self._until(lambda: bool(results))
        outcome = Outcome(survivors=[str(results[0])]) if isinstance(results[0], Failure) else results[0]
        if outcome.stopped:
            count = counted(len(outcome.stopped), *target.nouns)
            self.say(f"ended {count} that the command left running ({listed(outcome.stopped)})")
        for survivor in outcome.survivors:
            self.say(f"NOT STOPPED: {survivor}")

    def _sum_up(self, took: float) -> None:
        charges = [entry.charge for name in self.config.sources for entry in self.store.ledger.entries(name, 0)]
        if not charges and not any(incident.rule in self.config.rules for incident in self.store.state.incidents):
            self.say("no call came through, so nothing was metered. An agent that ignores its base URL is not held")
            return
        spent = dollars(sum(charge.usd for charge in charges))
        if any(charge.estimated for charge in charges):
            spent += " (partly estimated)"
        calls, tokens = sum(charge.calls for charge in charges), sum(charge.tokens for charge in charges)
        self.say(f"spent {spent} on {counted(calls, 'call')} and {counted(tokens, 'token')} in {duration(took)}")

    def _deliver_alerts(self) -> None:
        give_up = self.runtime.monotonic() + _WAIT_FOR_ALERTS

        def done() -> bool:
            waiting = any(channel.waiting for channel in snapshot(self.engine, running=True).alerts.values())
            sent = all(incident.announced for incident in self.store.state.incidents) and not waiting
            return sent or self.child.interrupted or self.runtime.monotonic() > give_up

        self.child.interrupted = False
        self._until(done)
        for name, channel in snapshot(self.engine, running=True).alerts.items():
            if channel.error or channel.waiting:
                self.say(f"alert {name} was not delivered: {channel.error or 'no answer in time'}")
