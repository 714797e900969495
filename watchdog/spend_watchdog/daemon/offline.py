"""An engine for one command, apart from the daemon's, and the way for a request to reach either."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure, Refusal
from spend_watchdog.core.inbox import Command, Reply, Request, StopRequest
from spend_watchdog.daemon import control
from spend_watchdog.daemon.runtime import LiveRuntime
from spend_watchdog.engine.engine import Engine
from spend_watchdog.store import folder
from spend_watchdog.store.store import Store

_REPLY_WAIT = 75
_PICKUP_WAIT = 10

RunUntil = Callable[[Callable[[], bool]], None]


@contextmanager
def opened(config: Config, *, writable: bool = False) -> Iterator[tuple[Engine, RunUntil]]:
    """An engine that has started nothing, and a way to run what it is given until a condition holds."""
    with closing(LiveRuntime()) as runtime, closing(Store.open(config.state_dir, writable=writable)) as store:
        engine = Engine(config, store, runtime)
        engine.load()

        def run_until(done: Callable[[], bool]) -> None:
            while not done():
                engine.shielded(partial(runtime.turn, 0.25))

        with closing(engine):
            yield engine, run_until


def submit(config: Config, request: Request) -> Reply:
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


def _ask(config: Config, request: Request) -> Reply | None:
    """None if the daemon ended without answering."""
    try:
        sent = control.send(config.state_dir, request)
    except OSError as error:
        raise Failure(f"cannot write in state_dir {config.state_dir}: {error.strerror}") from None
    began = time.monotonic()
    try:
        while (reply := control.collect(sent)) is None and folder.daemon_pid(config.state_dir) is not None:
            if time.monotonic() - began > (_PICKUP_WAIT if sent.exists() else _REPLY_WAIT):
                raise Failure("the daemon does not answer. See its log, or end it and try again")
            time.sleep(0.02)
    finally:
        folder.discard(sent)
    return reply


def _do_here(engine: Engine, run_until: RunUntil, request: Request) -> Reply:
    replies: list[Reply] = []
    if is_stop := isinstance(request, StopRequest):
        engine.fit_incidents()

    def answered() -> bool:
        engine.step_commands(sweep=is_stop)
        return bool(replies)

    engine.inbox.send(Command(request, replies.append))
    run_until(answered)
    (reply,), store = replies, engine.context.store
    if reply.status == 2:
        raise Refusal("\n".join(reply.lines))
    if not store.state_is_saved:
        raise Failure(f"cannot write in {store.dir}: {store.trouble}")
    return Reply([*reply.lines, "No daemon is running, so nothing is being watched."], reply.status)
