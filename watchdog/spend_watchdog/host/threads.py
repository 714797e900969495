"""Work on daemon threads. A pool's threads would hold up the program's exit for as long as a call hangs."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from threading import Semaphore, Thread
from typing import TypeVar

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.runtime import attempt

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def spawn(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # Or a waiter could cancel it, and a late result would raise.

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # Or whoever waits for it would wait for ever.
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def result_of(future: Future[T]) -> T | Failure:
    return attempt(future.result) if future.done() else Failure("no answer in time")


def in_parallel(
    keys: Iterable[K], work: Callable[[K], T], timeout: float | None = None, at_once: int = 1000
) -> dict[K, T | Failure]:
    """Each key's result or failure, in order. Work that outlasts `timeout` is a failure, and is left running."""
    futures, turns = {}, Semaphore(at_once)
    for key in keys:
        turns.acquire()
        futures[key] = spawn(partial(work, key))
        futures[key].add_done_callback(lambda _: turns.release())
    wait(futures.values(), timeout)
    return {key: result_of(future) for key, future in futures.items()}
