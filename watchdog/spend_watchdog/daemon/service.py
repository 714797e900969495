"""`run`: the engine in real time, holding its state folder until it is told to end."""

import gc
import logging
import os
import signal
import socket
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load, modified_at
from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import counted
from spend_watchdog.daemon.control import STATUS, Control
from spend_watchdog.daemon.heartbeat import Heartbeat, announce_return
from spend_watchdog.daemon.runtime import Lease, LiveRuntime
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.daemon.summary import summary
from spend_watchdog.engine.engine import Engine
from spend_watchdog.engine.listeners import Listeners
from spend_watchdog.engine.pricing import PriceUpdater
from spend_watchdog.store import folder
from spend_watchdog.store.store import Store


class Notifier:
    """systemd's notify protocol: one datagram for each message."""

    def __init__(self, address: str) -> None:
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto(message.encode(), self._address)


if TYPE_CHECKING:
    from spend_watchdog.daemon.metrics import Metrics

log = logging.getLogger(__name__)

_TICK = 0.25  # While an incident is open or an alert waits.
_IDLE_TICK = 1
_BUSY_TICK = 0.05  # A flood of gateway calls puts off a pass for at most twice this long.
_PUBLISH_EVERY = 0.1
_LONG_PASS = 0.05  # While passes take longer, the snapshot and systemd's watchdog wait up to `_IDLE_TICK` more.
_CROWD, _PUBLISH_A_CROWD_EVERY = 2000, 0.5  # A snapshot searches all of a rule's groups for the highest.
_LOAD_DEADLINE = 60
_LOOK_EVERY = 1  # At the config file, under `--watch-config`.
_HANDOVER_WAIT = 3  # For jobs under way. After that the next engine does them again.


class Service:
    def __init__(self, config: Config, *, watch_config: bool = False) -> None:
        self._config = config
        self._watch_config = watch_config
        self._file_loaded = self._file_seen = config.modified  # The file's time at the last load, and the last look.
        self._metrics: Metrics | None = None
        self._ending = False
        self._reloads = 0
        self._next: tuple[Config, float] | None = None  # A config that waits to take over, and until when.
        self._refused: str | None = None

    def run(self) -> None:
        # Taken out of the environment, so that no command that a target runs can speak for the daemon.
        self._notifier = Notifier(os.environ.pop("NOTIFY_SOCKET", ""))
        state_dir = self._config.state_dir
        folder.prepare(state_dir)
        if pid := folder.daemon_pid(state_dir):
            raise folder.Busy(f"spend-watchdog is already running on {state_dir}, as pid {pid}")
        with closing(LiveRuntime()) as self._runtime:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: self._runtime.post(self._end))
            signal.signal(signal.SIGHUP, lambda *_: self._runtime.post(self._reload))
            with (
                folder.writing(state_dir, wait=5) as lock,
                closing(Store.open(state_dir, writable=True)) as self._store,
            ):
                with suppress(OSError):
                    folder.discard(state_dir / STATUS)
                self._listeners = Listeners(self._runtime)
                gc.freeze()  # What is loaded by now stays, so no collection need hold up a pass to scan it.
                self._begin()
                if self._watch_config:
                    self._look_at_file()
                with folder.announced(state_dir, lock) as (absence, self._pulse):
                    if absence:
                        announce_return(self._engine.context, absence)
                    try:
                        self._watch()
                        self._notifier.send("STOPPING=1")
                    finally:
                        self._engine.close()
        log.info("ended; open incidents are not swept until it runs again")

    def _end(self) -> None:
        self._ending = True

    def _begin(self, previous: Engine | None = None) -> None:
        config, self._lease = self._config, Lease(self._runtime)
        self._engine = Engine(config, self._store, self._lease, self._listeners)
        self._heartbeat = Heartbeat(self._engine.context)
        self._prices = PriceUpdater(self._engine.context)
        self._engine.start(previous, then=self._prices.start)
        if self._metrics and self._metrics.address != config.metrics:
            self._metrics.close()
            self._metrics = None
        if config.metrics and not self._metrics:
            from spend_watchdog.daemon.metrics import Metrics

            self._metrics = Metrics(config.metrics)
        for caution in config.cautions:
            log.warning("%s", caution)
        mode = "dry-run: nothing will be stopped" if config.dry_run else "enforce"
        log.info("watching %s with %s (%s)", ", ".join(config.sources), counted(len(config.rules), "rule"), mode)

    def _watch(self) -> None:
        runtime, state, inbox = self._runtime, self._store.state, self._listeners.inbox
        control = Control(self._config.state_dir, inbox)
        inbox.take_now = partial(runtime.while_idle, self._admit)
        published, passed, pause, tick = float("-inf"), float("-inf"), 0.0, 0.0
        while not self._ending:
            self._engine.shielded(partial(runtime.turn, tick))
            if inbox and runtime.monotonic() < passed + _BUSY_TICK and self._admit():
                tick = _BUSY_TICK  # Those calls came while the loop was busy. They need no pass of their own either.
                continue
            passed = runtime.monotonic()
            if (
                self._next
                and not self._engine.is_counting
                and (self._lease.idle or runtime.monotonic() >= self._next[1])
            ):
                self._hand_over(self._next[0])
            for step in (control.take_requests, self._engine.step, self._heartbeat.step):
                self._engine.shielded(step)
            tick = _TICK if state.incidents or state.outbox or state.holds or self._next else _IDLE_TICK
            put_off = _IDLE_TICK if runtime.monotonic() > passed + _LONG_PASS else 0
            if control.replies or runtime.monotonic() >= published + pause + put_off:
                self._publish(control)
                groups = sum(len(meter.values) for meter in self._engine.context.totals.meters.values())
                pause = _PUBLISH_A_CROWD_EVERY if groups > _CROWD else _PUBLISH_EVERY
                # Only a finished pass feeds systemd's watchdog, so a hung loop is restarted.
                self._notifier.send("WATCHDOG=1" if published > 0 else "READY=1\nWATCHDOG=1")
                published = runtime.monotonic()
            else:
                tick = min(tick, pause)
            if self._engine.is_behind:
                tick = 0

    def _admit(self) -> bool:
        return bool(self._engine.shielded(self._engine.admit))

    def _publish(self, control: Control) -> None:
        seen = snapshot(self._engine, running=True)
        seen.faults += filter(None, [self._refused, self._heartbeat.error])
        seen.warnings += filter(None, [self._prices.error])
        if self._metrics:
            self._metrics.show(seen)
            seen.faults += filter(None, [self._metrics.error])
        self._listeners.inbox.status = partial(summary, seen, self._config.host, self._runtime.monotonic())
        self._pulse()
        control.publish(seen)

    def _look_at_file(self) -> None:
        assert self._config.path
        look = partial(modified_at, self._config.path)
        self._runtime.start("watch config", look, self._looked, _LOAD_DEADLINE, _LOOK_EVERY)

    def _looked(self, modified: float | Failure | None) -> None:
        """A change counts once two looks agree, so that a file that is still being written is not loaded."""
        if isinstance(modified, float):
            if modified == self._file_seen != self._file_loaded:
                self._file_loaded = modified
                self._reload()
            self._file_seen = modified
        self._look_at_file()

    def _reload(self) -> None:
        """The file is read off the loop, and the old config keeps watch until the new one is known to be good."""
        self._reloads += 1
        done = partial(self._loaded, self._reloads)
        self._runtime.start("reload", partial(_load_again, self._config), done, _LOAD_DEADLINE)

    def _loaded(self, number: int, result: Config | Failure) -> None:
        if number < self._reloads:
            return
        if isinstance(result, Failure):
            self._refused = f"the config was not reloaded: {result}"
            outbox = self._engine.context.outbox
            outbox.post(outbox.alert("warning", self._refused, "The old one is still running."))
        else:
            self._next, self._refused = (result, self._runtime.monotonic() + _HANDOVER_WAIT), None

    def _hand_over(self, config: Config) -> None:
        self._lease.ended = True
        self._engine.enforcer.cancel()
        self._engine.close(successor=config)
        self._config, self._next = config, None
        log.info("reloaded %s", config.path)
        self._begin(previous=self._engine)


def _load_again(running: Config) -> Config:
    assert running.path
    try:
        config = load(running.path)
    except ConfigError as error:
        raise Failure(str(error).replace("\n", " | ")) from None
    if config.state_dir.resolve() != running.state_dir.resolve():
        raise Failure(f"state_dir has changed. Stop the daemon, move {running.state_dir} there, and start it again")
    return config
