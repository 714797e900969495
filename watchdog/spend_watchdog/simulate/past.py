"""What each source has really seen, for `simulate --history` and `init`. Nothing is saved."""

import multiprocessing
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import KEY_IDS, Poll, Reading
from spend_watchdog.core.runtime import attempt
from spend_watchdog.engine.engine import Engine
from spend_watchdog.simulate.virtual_time import VirtualRuntime
from spend_watchdog.store.store import Store

_MOST_READERS = min(4, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1  # On macOS, a fork can crash.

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
    past, notices, largest_backlog = Past(), dict[str, str](), 1
    progress(name, 0)
    with closing(Store.open(None, writable=False)) as store:
        ledger = store.ledger  # In memory. A call that is reported twice then counts as it does in the daemon.
        for reading in _side_by_side(config, name, Poll(now, since, {})):
            ledger.record(name, reading, now)
            past.names |= reading.names
            past.error = reading.error or (None if reading.sound else "its data cannot be read") or past.error
            notices |= dict(reading.notices)
            if reading.subscription is not None:
                past.subscription = reading.subscription
            if reading.backlog:
                largest_backlog = max(largest_backlog, reading.backlog)
                progress(name, 1 - reading.backlog / largest_backlog)
        past.charges = [entry.charge for entry in ledger.entries(name, since)]
        past.key_ids, past.warnings = ledger.memo(name).get(KEY_IDS, {}), list(notices.values())
    progress(name, 1)
    return past


def _side_by_side(config: Config, name: str, poll: Poll) -> Iterator[Reading]:
    """This process reads the first part of a long past, and a child each of the others. Its progress stands for all."""
    with closing(config.sources[name].build(config)) as source:
        parts = source.split(poll, _MOST_READERS)
    first, *others = [replace(poll, part=part) for part in parts] or [poll]
    context, pipes = multiprocessing.get_context("fork"), []
    for other in others:
        receiver, sender = context.Pipe(duplex=False)
        with sender:
            context.Process(target=_send_readings, args=(config, name, other, sender), daemon=True).start()
        pipes.append(receiver)
    yield from _readings(config, name, first)
    for receiver in pipes:
        with receiver:
            try:
                yield from receiver.recv()
            except (EOFError, OSError):
                yield Reading(error="a process that read a part of it has died")


def _send_readings(config: Config, name: str, poll: Poll, pipe: Connection) -> None:
    with suppress(KeyboardInterrupt, BrokenPipeError):
        pipe.send([replace(reading, memo={}, backlog=0) for reading in _readings(config, name, poll)])


def _readings(config: Config, name: str, poll: Poll) -> Iterator[Reading]:
    """Until the source has no more. A failure is a last reading with an error."""
    with closing(config.sources[name].build(config)) as source:
        while True:
            result = attempt(partial(source.read, poll))
            reading = Reading(error=str(result)) if isinstance(result, Failure) else result
            yield reading
            if not reading.more:
                return
            memo = {key: value for key, value in {**poll.memo, **reading.memo}.items() if value is not None}
            poll = replace(poll, memo=memo, continued=True)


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
