"""The engine's loop, for as long as one command runs."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing

from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Outcome, Sweep
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.text import counted, listed
from spend_watchdog.core.units import dollars, duration
from spend_watchdog.daemon.runtime import LiveRuntime
from spend_watchdog.engine import messages
from spend_watchdog.engine.engine import Engine
from spend_watchdog.exec.child import Child
from spend_watchdog.exec.plan import TARGET, pointed_at
from spend_watchdog.sources.gateway import Gateway
from spend_watchdog.store.store import Store

_TICK = 0.1
_TIME_TO_FINISH = 2  # The answer that uses up a limit is paid for, and may be the last that the command needs.
_WAIT_FOR_ALERTS = 20
_CROSSED, _NOT_RUNNABLE, _NOT_FOUND = 3, 126, 127


class Session:
    def __init__(self, config: Config, time_limit: float | None, say: Callable[[str], None]) -> None:
        self._config = config
        self._time_limit = time_limit
        self._say = say
        self._runtime = LiveRuntime()
        self._engine = Engine(config, Store.open(None, writable=True), self._runtime, leeway=_TIME_TO_FINISH)
        self._state = self._engine.context.state
        self._gateways = {n: r.source for n, r in self._engine.pollers.items() if isinstance(r.source, Gateway)}
        self._told: int | None = None  # The incident that was told as it happened.
        self._began = self._reaped = self._runtime.monotonic()

    def run(self, argv: Sequence[str]) -> int:
        """The status to end with: negative for a signal."""
        with closing(self._runtime), closing(self._engine):
            # The command starts up while the gateways do, and its first call waits in their backlog.
            ports = {name: gateway.bind().getsockname()[1] for name, gateway in self._gateways.items()}
            try:
                self._child = child = Child(argv, pointed_at(ports, self._config, os.environ), self._runtime.post)
            except OSError as error:
                self._say(f"cannot run {argv[0]}: {error.strerror}")
                return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
            self._engine.start()
            self._until(lambda: child.status is not None or bool(self._state.incidents) or self._is_overdue())
            self._engine.refuse_calls("the command has ended")
            self._engine.step()
            self._end_the_tree()
            self._engine.close()
            self._turn(0)
            self._sum_up()
            self._deliver_alerts()
        return _CROSSED if self._state.incidents or child.status is None else child.status

    def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            self._turn(_TICK)

    def _turn(self, timeout: float) -> None:
        self._runtime.turn(timeout)
        self._engine.step()
        if (now := self._runtime.monotonic()) > self._reaped + 1:
            self._reaped = now
            self._child.reap_orphans()

    def _is_overdue(self) -> bool:
        return self._time_limit is not None and self._runtime.monotonic() >= self._began + self._time_limit

    def _end_the_tree(self) -> None:
        engine, incidents = self._engine, self._state.incidents
        self._child.follows_stops = False  # The tree is frozen before it is killed.
        if not incidents and self._child.status is None:
            clock = Rule("time", (), "calls", 0, stop=(TARGET,))
            engine.trip(clock, f"time tripped: ran for {duration(self._time_limit or 0)}")
        if not incidents:
            self._end_leftovers()
            return
        first = incidents[0]
        engine.refuse_calls(first.headline)
        self._told = first.id
        self._say(first.headline)
        self._turn(0)
        self._until(lambda: first.stops[TARGET].state != "stopping")
        self._child.restore_terminal()
        if first.stops[TARGET].count or first.stops[TARGET].problems:
            self._say(messages.stop_line(TARGET, first.stops[TARGET]).removesuffix(" Retrying."))

    def _end_leftovers(self) -> None:
        """Nothing could hold them to the limits once the gateways are gone."""
        target, results = self._engine.enforcer.targets[TARGET], list[Outcome | Failure]()
        if not (resources := target.find(Sweep()).resources):
            return
        self._runtime.start("leftovers", lambda: target.stop(resources, Sweep()), results.append, target.deadline)
        self._until(lambda: bool(results))
        outcome = Outcome(survivors=[str(results[0])]) if isinstance(results[0], Failure) else results[0]
        if outcome.stopped:
            count = counted(len(outcome.stopped), *target.nouns)
            self._say(f"ended {count} that the command left running ({listed(outcome.stopped)})")
        for survivor in outcome.survivors:
            self._say(f"NOT STOPPED: {survivor}")

    def _sum_up(self) -> None:
        for _, notice in self._state.notices.values():
            self._say(notice.partition(": ")[2])
        for incident in self._state.incidents:
            if incident.id != self._told:
                self._say(incident.headline)
        if not self._engine.admission.asked:
            self._say(
                "no call came through, so nothing was metered. "
                "An agent that ignores OPENAI_BASE_URL and ANTHROPIC_BASE_URL is not held to these limits"
            )
            return
        usd = tokens = calls = estimated = 0
        for name in self._gateways:
            for charge, _, _ in self._engine.context.store.ledger.entries(name, 0):
                usd, tokens, calls = usd + charge.usd, tokens + charge.tokens, calls + charge.calls
                estimated |= charge.estimated
        spent = dollars(usd) + (" (partly estimated)" if estimated else "")
        took = duration(round(self._runtime.monotonic() - self._began, 1))
        self._say(f"spent {spent} on {counted(calls, 'call')} and {counted(tokens, 'token')} in {took}")

    def _deliver_alerts(self) -> None:
        state, give_up = self._state, self._runtime.monotonic() + _WAIT_FOR_ALERTS

        def unsent() -> set[str]:
            return {delivery.channel for delivery in state.outbox if delivery.ring == 1 and not delivery.receipt}

        def done() -> bool:
            sent = all(incident.announced for incident in state.incidents) and not unsent()
            return sent or self._child.interrupted or self._runtime.monotonic() > give_up

        self._child.interrupted = False
        self._until(done)
        for channel in sorted({*unsent(), *state.channel_errors}):
            self._say(f"alert {channel} was not delivered: {state.channel_errors.get(channel, 'no answer in time')}")
