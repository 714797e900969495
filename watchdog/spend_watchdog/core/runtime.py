"""The engine's only view of time and concurrency, so that one engine runs in real and in virtual time."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from spend_watchdog.core.errors import Failure

T = TypeVar("T")

log = logging.getLogger(__name__)


class Runtime(Protocol):
    def now(self) -> float:
        """The wall clock, which may step."""

    def monotonic(self) -> float:
        """A clock that never steps, and stands still while the host sleeps."""

    def start(
        self, name: str, work: Callable[[], T], done: Callable[[T | Failure], None], deadline: float, delay: float = 0
    ) -> None:
        """Run `work` off the loop after `delay`. `done` runs on the loop exactly once, by the deadline."""

    def post(self, call: Callable[[], None], wait: float = 0) -> None:
        """From any thread: run `call` on the loop. Wait up to `wait` seconds for what it changed to be saved."""


def attempt(work: Callable[[], T]) -> T | Failure:
    """The result of `work`, or why there is none. A bug in one type must not end the watch."""
    try:
        return work()
    except Failure as failure:
        return failure
    except Exception as error:
        log.exception("unexpected error")
        return Failure(f"unexpected {type(error).__name__}: {error}")
