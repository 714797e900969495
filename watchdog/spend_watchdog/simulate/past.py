"""What each source has really seen, for `simulate --history` and `init`. Nothing is saved."""

import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import KEY_IDS, Poll
from spend_watchdog.core.runtime import attempt
from spend_watchdog.engine.engine import Engine
from spend_watchdog.simulate.virtual_time import VirtualRuntime
from spend_watchdog.store.store import Store

Progress = Callable[[str, float], None]  # Takes a source's name, and the share of it that has been read.


@dataclass
class Past:
    """One source's. With neither charges nor an error, it is known to have spent nothing."""

    charges: list[Charge] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # A label value, such as a session's id, to its name.
    key_ids: Mapping[str, str] = field(default_factory=dict)  # The key names in the config, each to its id.
    subscription: bool = False
    error: str | None = None  # Why there may be more than `charges`.
    warnings: list[str] = field(default_factory=list)
    unrecorded: bool = False  # Only the daemon could have recorded its past, and has not.


def read_past(config: Config, name: str, since: float, now: float, progress: Progress) -> Past:
    if not _can_be_asked(config.sources[name]):
        return _stored(config, name, since, now)
    with closing(Store.open(None, writable=False)) as store, closing(config.sources[name].build(config)) as source:
        # A ledger in memory, so that a call that is reported twice counts as it does in the daemon.
        past, ledger, notices = Past(), store.ledger, dict[str, str]()
        continued, largest_backlog = False, 1
        progress(name, 0)
        while True:
            reading = attempt(partial(source.read, Poll(now, since, ledger.memo(name), continued)))
            if isinstance(reading, Failure):
                past.error = str(reading)
                break
            ledger.record(name, reading, now)
            past.names |= reading.names
            past.error = reading.error or (None if reading.sound else "its data cannot be read") or past.error
            notices |= dict(reading.notices)
            if reading.subscription is not None:
                past.subscription = reading.subscription
            if not (continued := reading.more):
                break
            if reading.backlog:
                largest_backlog = max(largest_backlog, reading.backlog)
                progress(name, 1 - reading.backlog / largest_backlog)
        progress(name, 1)
        past.charges = [entry.charge for entry in ledger.entries(name, since)]
        past.key_ids, past.warnings = ledger.memo(name).get(KEY_IDS, {}), list(notices.values())
        return past


def _can_be_asked(source: SourceSettings) -> bool:
    """Not if a poll costs money. Nor if it lists what runs now, which leaves out all that has ended."""
    return source.has_history and not source.paid and "rate" not in source.measures


def _stored(config: Config, name: str, since: float, now: float) -> Past:
    """What the daemon has recorded, whether or not it runs now."""
    try:
        with closing(Store.open(config.state_dir, writable=False)) as store:
            with closing(Engine(config, store, VirtualRuntime(now))) as engine:
                engine.load()  # It finds the source's records even if it has been renamed.
            if store.set_aside:
                return Past(error=store.set_aside)
            health = store.health.get(name)
            charges = [entry.charge for entry in store.ledger.entries(name, since)]
            if not health or not (charges or health.last_read):
                return Past(unrecorded=True)
            key_ids = store.ledger.memo(name).get(KEY_IDS, {})
            warning = "only what the daemon has recorded is known"
            return Past(charges, health.names, key_ids, health.subscription, warnings=[warning])
    except (Failure, sqlite3.Error) as error:
        return Past(error=str(error))
