"""How things stand: from the daemon if one runs, and otherwise from the stored state."""

import os
import time
from contextlib import closing, suppress

from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import duration
from spend_watchdog.daemon import control, coverage
from spend_watchdog.daemon.offline import opened
from spend_watchdog.daemon.runtime import LiveRuntime
from spend_watchdog.daemon.snapshot import Snapshot, snapshot
from spend_watchdog.engine.engine import Engine
from spend_watchdog.store import folder
from spend_watchdog.store.store import Store

_STALE = 30
_FIRST_PASS_WAIT = 3  # It may have started, or the clock stepped, or the host woken, this very moment.


def status(config: Config) -> Snapshot:
    give_up = time.monotonic() + _FIRST_PASS_WAIT
    # In a folder that has turned read-only, the daemon's last snapshot may be the last that it can write.
    while (running := folder.daemon_pid(config.state_dir) is not None) and os.access(config.state_dir, os.W_OK):
        latest = control.read_status(config.state_dir)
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
    with closing(LiveRuntime()) as runtime, closing(Store.open(None, writable=False)) as store:
        try:
            running = folder.daemon_pid(config.state_dir) is not None
        except Failure:
            running = False
        engine = Engine(config, store, runtime)
        engine.load()
        return snapshot(engine, running=running)


def idle_rules(config: Config) -> list[str]:
    """The rules whose `where` leaves out all the stored spend. With no state that can be read, none."""
    if any(rule.where for rule in config.rules.values()):
        with suppress(Failure, OSError), opened(config) as (engine, _):
            meters = engine.context.totals.meters
            return [name for name, meter in meters.items() if coverage.counts_nothing(engine.context, meter.rule)]
    return []
