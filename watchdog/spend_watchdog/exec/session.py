"""The engine's loop, for as long as one command runs."""

import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from yarl import URL

from spend_watchdog.clients.proxies import proxy_for
from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure, Refusal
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
from spend_watchdog.exec import outside
from spend_watchdog.exec.bypass import BypassWatch
from spend_watchdog.exec.child import Child
from spend_watchdog.exec.environment import base_url, exempt_names, round_users_proxy
from spend_watchdog.exec.intercept import Interceptor
from spend_watchdog.exec.plan import PROXY, TARGET, TARGET_IN_HASTE, Flags, base_url_hosts, metered_hosts
from spend_watchdog.exec.terminal import Terminal
from spend_watchdog.sources.gateway import Gateway, GatewaySettings
from spend_watchdog.store.store import Store

_TICK = 0.1
_LOOK_EVERY = 0.5
_TIME_TO_FINISH = 2  # The answer that uses up a limit is paid for, and may be the last that the command needs.
_WAIT_FOR_ALERTS = 20
_SEVERAL_PROMPTS = 50_000  # Bytes. Downloads and telemetry seldom send one host this much.
_CROSSED, _NOT_RUNNABLE, _NOT_FOUND = 3, 126, 127


def run(config: Config, flags: Flags, argv: Sequence[str]) -> int:
    """Gives the status to end with: negative for a signal."""
    if flags.strict:
        outside.refuse_handoff(argv)
    _check_users_proxy(config)
    runtime, store, child, terminal = LiveRuntime(), Store.open(None, writable=True), Child(), Terminal()
    listeners, target = Listeners(runtime), config.targets[TARGET].build(config)
    engine = Engine(config, store, runtime, listeners, leeway=_TIME_TO_FINISH)
    engine.inbox.take_now = lambda: runtime.while_idle(engine.admit)
    sources = {name: listeners.build(name, settings, config) for name, settings in config.sources.items()}
    gateways = {name: source for name, source in sources.items() if isinstance(source, Gateway)}
    certificates = TemporaryDirectory(prefix="spend-watchdog-") if PROXY in config.sources else nullcontext("")
    with closing(runtime), closing(engine), certificates as folder:
        # The command starts up while the gateways do, and its first call waits in their backlog.
        environment = _environment(config, gateways, Path(folder))
        bypass = BypassWatch(
            metered_hosts(config), base_url_hosts(config), exempt_names(environment), lambda: _pids(target)
        )
        session = _Session(
            config, engine, store, runtime, child, terminal, target, list(gateways.values()), bypass, flags.strict
        )
        session.warn(config.cautions)
        session.note_handoffs(filter(None, [outside.handoff_in(argv)]))
        terminal.save()
        bypass.start()
        try:
            child.start(argv, environment, runtime.post)
        except OSError as error:
            terminal.say(f"cannot run {argv[0]}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        return session.watch(flags.time)


def _check_users_proxy(config: Config) -> None:
    """A gateway that cannot open would leave the command's calls hanging."""
    try:
        for settings in config.sources.values():
            if isinstance(settings, GatewaySettings):
                proxy_for(URL(settings.base_url))
    except Failure as failure:
        raise Refusal(str(failure)) from None


def _pids(target: Target) -> list[int]:
    return [resource.detail.pid for resource in target.find(Sweep()).resources]


def _environment(config: Config, gateways: Mapping[str, Gateway], folder: Path) -> dict[str, str]:
    environment = os.environ | round_users_proxy(os.environ)
    for name, gateway in gateways.items():
        if isinstance(gateway, Interceptor):
            folder.chmod(0o755)  # It holds nothing secret, and the command may switch to another user.
            environment = outside.KEEP_INSIDE | environment | gateway.prepare(os.environ, folder)
        elif isinstance(settings := config.sources[name], GatewaySettings):
            environment[name] = base_url(settings, gateway.bind().getsockname()[1])
    return environment


def _reworded(warning: str) -> str:
    """The engine speaks to a daemon's owner. The user of `exec` has named no source, and has nothing to reload."""
    return re.sub(r"^source \w+: ", "", warning).replace("the config and reload", "a file, and name that with -c")


@dataclass
class _Session:
    config: Config
    engine: Engine
    store: Store  # Only the engine writes to it.
    runtime: LiveRuntime
    child: Child
    terminal: Terminal
    target: Target
    gateways: list[Gateway]
    bypass: BypassWatch
    strict: bool
    _last_look: float = 0
    _warned: set[str] = field(default_factory=set)
    _handoffs: set[outside.Handoff] = field(default_factory=set)

    def watch(self, time_limit: float | None) -> int:
        began, incidents = self.runtime.monotonic(), self.store.state.incidents
        deadline = began + (time_limit or float("inf"))
        self.engine.start()
        self._until(lambda: self.child.status is not None or bool(incidents) or self.runtime.monotonic() >= deadline)
        self.engine.refuse_calls("the command has ended")
        self.note_handoffs(outside.running_handoffs())  # A stop would hide those that began since the last look.
        self.bypass.finish()
        self._heed_bypasses()
        self.engine.step()
        if not incidents and self.child.status is None:
            clock = Rule("time", (), "calls", 0, stop=(TARGET,))
            self.engine.trip(clock, f"time tripped: ran for {duration(time_limit or 0)}")
        self.child.follows_stops = False  # The tree is frozen before it is killed.
        if reported := incidents[:1]:
            self._wait_for_stop(incidents[0])
        else:
            self.terminal.restore(killed=self.child.status == -signal.SIGKILL)
            self._end_leftovers()
        self.engine.close()
        self._turn(0)
        self._look_around()
        for incident in incidents[len(reported) :]:
            self.terminal.say(incident.headline)
        self._sum_up(round(self.runtime.monotonic() - began, 1))
        self._deliver_alerts()
        return _CROSSED if incidents or self.child.status is None else self.child.status

    def warn(self, warnings: Iterable[str]) -> None:
        for text in warnings:
            if text not in self._warned:
                self._warned.add(text)
                self.terminal.say(text)

    def note_handoffs(self, found: Iterable[outside.Handoff]) -> None:
        self._handoffs.update(found)
        self.warn(map(str, self._handoffs))

    def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            self._turn(_TICK)

    def _turn(self, timeout: float) -> None:
        self.runtime.turn(timeout)
        self._heed_bypasses()
        self.engine.step()
        if self.runtime.monotonic() > self._last_look + _LOOK_EVERY:
            self._look_around()

    def _heed_bypasses(self) -> None:
        found = self.bypass.bypasses[:]
        if found and self.strict and not self.store.state.incidents:
            self._warned.add(found[0])
            rule = Rule("bypass", (), "calls", 0, stop=(TARGET_IN_HASTE,))
            self.engine.trip(rule, f"{found[0]}. Have it use HTTPS_PROXY or its base URL, or add --allow-unmetered")
        self.warn([*found, *self.bypass.warnings])

    def _look_around(self) -> None:
        """What is too slow to do for every call."""
        self._last_look = self.runtime.monotonic()
        self.child.reap_orphans()
        self.note_handoffs(outside.running_handoffs())
        self.warn(self._unknown_providers())
        self.warn(map(_reworded, snapshot(self.engine, running=True).warnings))

    def _unknown_providers(self) -> Iterator[str]:
        """An agent that is not held may never end, so the summary would come too late."""
        for proxy in (gateway for gateway in self.gateways if isinstance(gateway, Interceptor)):
            for host, size in dict(proxy.sent_unmetered).items():
                if size > _SEVERAL_PROMPTS and not any(self._charges()):
                    yield (
                        f"no call has been metered, but the command is sending data to {host}. If that is its "
                        "provider, it is not held: name it with --host, or in the agent's base URL variable"
                    )

    def _charges(self) -> Iterator[Charge]:
        return (entry.charge for name in self.config.sources for entry in self.store.ledger.entries(name, 0))

    def _wait_for_stop(self, incident: Incident) -> None:
        self.engine.refuse_calls(incident.headline)
        self.terminal.say(incident.headline)
        self._turn(0)
        [target] = incident.stops
        self._until(lambda: incident.stops[target].state != "stopping")
        self.terminal.restore(killed=True)
        # Killing a client does not stop the work that it has handed over, so that is no stop to report.
        if (stop := incident.stops[target]).problems or (stop.count and not self._handoffs):
            self.terminal.say(messages.stop_line(TARGET, stop).removesuffix(" Retrying."))
        for handoff in sorted(self._handoffs):
            self.terminal.say(f"NOT STOPPED: what `{handoff.command}` started may still be running, and spending")

    def _end_leftovers(self) -> None:
        """Nothing could hold them to the limits once the gateways are gone."""
        target, results = self.target, list[Outcome | Failure]()
        if not (resources := target.find(Sweep()).resources):
            return
        self.runtime.start("leftovers", lambda: target.stop(resources, Sweep()), results.append, target.deadline)
        self._until(lambda: bool(results))
        outcome = Outcome(survivors=[str(results[0])]) if isinstance(results[0], Failure) else results[0]
        if outcome.stopped:
            count = counted(len(outcome.stopped), *target.nouns)
            self.terminal.say(f"ended {count} that the command left running ({listed(outcome.stopped)})")
        for survivor in outcome.survivors:
            self.terminal.say(f"NOT STOPPED: {survivor}")

    def _sum_up(self, took: float) -> None:
        charges = list(self._charges())
        if not charges and not any(incident.rule in self.config.rules for incident in self.store.state.incidents):
            self.terminal.say(f"no call came through, so nothing was metered{self._likely_cause()}")
            return
        spent = dollars(sum(charge.usd for charge in charges))
        if any(gateway.bridge and gateway.bridge.subscription for gateway in self.gateways):
            spent += " at API prices"
        if any(charge.estimated for charge in charges):
            spent += " (partly estimated)"
        calls, tokens = sum(charge.calls for charge in charges), sum(charge.tokens for charge in charges)
        self.terminal.say(
            f"spent {spent} on {counted(calls, 'call')} and {counted(tokens, 'token')} in {duration(took)}"
        )

    def _likely_cause(self) -> str:
        """Of a run with no call, as a sentence to append."""
        if self.bypass.bypasses:
            return ""
        if PROXY not in self.config.sources:
            return ". An agent that ignores OPENAI_BASE_URL and ANTHROPIC_BASE_URL is not held to these limits"
        if any(gateway.sent_unmetered for gateway in self.gateways if isinstance(gateway, Interceptor)):
            return ". If the agent uses a provider that exec does not know, name it with --host"
        return ". Calls that fail are not counted"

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
                self.terminal.say(f"alert {name} was not delivered: {channel.error or 'no answer in time'}")
