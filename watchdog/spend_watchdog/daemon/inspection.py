"""What `status`, `resume` and `ack` do with an engine of their own."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from spend_watchdog.config.settings import Config
from spend_watchdog.core.failure import Failure
from spend_watchdog.core.units import duration
from spend_watchdog.daemon import coverage, mailbox
from spend_watchdog.daemon.engine import Engine
from spend_watchdog.daemon.live import LiveRuntime
from spend_watchdog.daemon.resuming import account
from spend_watchdog.daemon.snapshot import Snapshot, snapshot
from spend_watchdog.store import folder
from spend_watchdog.store.store import Store

_STALE = 30
_FIRST_PASS_WAIT = 3  # It may have started, or the clock stepped, or the host woken, this very moment.
_REPLY_WAIT = 75
_PICKUP_WAIT = 10

RunUntil = Callable[[Callable[[], bool]], None]


@contextmanager
def opened(config: Config, *, writable: bool = False) -> Iterator[tuple[Engine, RunUntil]]:
    """An engine that has started nothing, and a way to run what it is given until a condition holds."""
    with closing(LiveRuntime()) as runtime, closing(Store(config.state_dir, writable=writable)) as store:
        engine = Engine(config, store, runtime)

        def run_until(done: Callable[[], bool]) -> None:
            while not done():
                engine.shielded(partial(runtime.turn, 0.25))

        with closing(engine):
            yield engine, run_until


def status(config: Config) -> Snapshot:
    give_up = time.monotonic() + _FIRST_PASS_WAIT
    # In a folder that has turned read-only, the daemon's last snapshot may be the last that it can write.
    while (running := folder.daemon_pid(config.state_dir) is not None) and os.access(config.state_dir, os.W_OK):
        latest = mailbox.read_status(config.state_dir)
        if latest and latest[1] <= _STALE:
            if latest[0].config_modified != config.modified:
                latest[0].warnings.append("the config has changed since the daemon read it. Reload it")
            return latest[0]
        if time.monotonic() > give_up:
            if latest is None:
                break
            latest[0].faults.append(f"the daemon has not finished a pass for {duration(round(latest[1]))}")
            return latest[0]
        time.sleep(0.05)
    with opened(config) as (engine, _):
        found = snapshot(engine, running=running)
    if running:
        why = "Is the disk full? Is state_dir read-only?"
        found.faults.append(f"the daemon has not written its status, so this may be out of date. {why}")
    return found


def unread(config: Config) -> Snapshot:
    """The config alone, with nothing read: not even the state."""
    with closing(LiveRuntime()) as runtime, closing(Store(None, writable=False)) as store:
        try:
            running = folder.daemon_pid(config.state_dir) is not None
        except Failure:
            running = False
        return snapshot(Engine(config, store, runtime), running=running)


def idle_rules(config: Config) -> list[str]:
    """The rules whose `where` leaves out all the stored spend. With no state that can be read, none."""
    if any(rule.where for rule in config.rules.values()):
        with suppress(Failure, OSError), opened(config) as (engine, _):
            meters = engine.context.books.meters
            return [name for name, meter in meters.items() if coverage.counts_nothing(engine.context, meter.rule)]
    return []


def submit(config: Config, request: mailbox.Request) -> mailbox.Reply:
    """Ask the daemon, or with none running do it here."""
    folder.prepare(config.state_dir)
    give_up = time.monotonic() + _REPLY_WAIT
    while True:
        if folder.daemon_pid(config.state_dir) is not None and (reply := _ask(config, request)):
            return reply
        try:
            with folder.writing(config.state_dir), opened(config, writable=True) as (engine, run_until):
                return _do_here(engine, run_until, request)
        except folder.Busy:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.1)


def _ask(config: Config, request: mailbox.Request) -> mailbox.Reply | None:
    """None if the daemon ended without answering."""
    try:
        sent = mailbox.send(config.state_dir, request)
    except OSError as error:
        raise Failure(f"cannot write in state_dir {config.state_dir}: {error.strerror}") from None
    began = time.monotonic()
    try:
        while (reply := mailbox.collect(sent)) is None and folder.daemon_pid(config.state_dir) is not None:
            if time.monotonic() - began > (_PICKUP_WAIT if sent.exists() else _REPLY_WAIT):
                raise Failure("the daemon does not answer. See its log, or end it and try again")
            time.sleep(0.02)
    finally:
        folder.discard(sent)
    return reply


def _do_here(engine: Engine, run_until: RunUntil, request: mailbox.Request) -> mailbox.Reply:
    def settled() -> bool:
        engine.enforcer.release()
        return engine.enforcer.settled

    context = engine.context
    if isinstance(request, mailbox.AckRequest):
        lines, complete = mailbox.acknowledge(context, request).lines, True
    else:
        resumed = engine.resume(request)
        run_until(settled)
        lines, complete = account(context, resumed)
    context.store.save()
    if not context.store.state_is_saved:
        raise Failure(f"cannot write in {context.config.state_dir}: {context.store.trouble}")
    return mailbox.Reply([*lines, "No daemon is running, so nothing is being watched."], 0 if complete else 1)
