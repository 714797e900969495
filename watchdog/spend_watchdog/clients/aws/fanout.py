"""Asking many regions at once, so that a slow one holds up no other.

botocore's timeouts start afresh at each byte, so they do not bound a call. A job that is late is
left running on its thread, and a later round takes its answer.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import MINUTE
from spend_watchdog.host.threads import result_of, spawn

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

GRACE = 1.0  # How long an urgent answer waits for the others.
SHORT_WAIT = 5.0
LONG_WAIT = 30.0
_LONGEST_ROUND = MINUTE
_STALE = 2 * MINUTE  # An answer to an older question no longer says what runs now.
_MOST_STUCK = 3  # Threads for one key. They cannot be killed.


@dataclass
class Round(Generic[K, T]):
    answers: dict[K, T] = field(default_factory=dict)
    failures: dict[K, Failure] = field(default_factory=dict)
    pending: list[K] = field(default_factory=list)  # Not waited for, because another's answer was urgent.


@dataclass
class _Job(Generic[T]):
    future: Future[T]
    began: float = field(default_factory=time.monotonic)
    late: bool = False


class Fanout(Generic[K, T]):
    """A round ends when all have answered, soon after an urgent answer, or after `timeout` without any.

    Until the first answer ever, the whole connection may be slow, so it waits for `first_timeout`.
    """

    def __init__(self, timeout: float, first_timeout: float = LONG_WAIT) -> None:
        self._timeout = max(SHORT_WAIT, min(timeout, LONG_WAIT))
        self._first_timeout = first_timeout
        self._jobs: dict[K, _Job[T]] = {}
        self._stuck: defaultdict[K, list[Future[T]]] = defaultdict(list)

    def __contains__(self, key: K) -> bool:
        """Whether an answer is still owed."""
        return key in self._jobs

    def ask(
        self, keys: Iterable[K], work: Callable[[K], T], urgent: Callable[[K, T], bool] = lambda key, answer: False
    ) -> Round[K, T]:
        jobs = {key: self._job(key, work) for key in keys}
        found: Round[K, T] = Round()
        began = time.monotonic()
        give_up, hurry = began + max(self._timeout, self._first_timeout), float("inf")
        while True:
            now = time.monotonic()
            for key in [key for key, job in jobs.items() if job.future.done()]:
                self._jobs.pop(key, None)
                if isinstance(answer := result_of(jobs.pop(key).future), Failure):
                    found.failures[key] = answer
                    continue
                found.answers[key], self._first_timeout = answer, 0
                give_up = min(now + self._timeout, began + _LONGEST_ROUND)
                hurry = min(hurry, now + GRACE) if urgent(key, answer) else hurry
            awaited = [job.future for job in jobs.values() if not job.late]
            if not awaited or now >= min(give_up, hurry):
                break
            wait(awaited, min(give_up, hurry) - now, FIRST_COMPLETED)
        for key, job in jobs.items():
            job.late = job.late or now >= give_up
            if job.late:
                found.failures[key] = Failure("no answer in time")
            else:
                found.pending.append(key)
        return found

    def _job(self, key: K, work: Callable[[K], T]) -> _Job[T]:
        job = self._jobs.get(key)
        if job is None or time.monotonic() - job.began > _STALE:
            stuck = [future for future in (*self._stuck[key], *([job.future] if job else ())) if not future.done()]
            if job and not job.future.done() and len(stuck) >= _MOST_STUCK:
                return job
            self._stuck[key] = stuck
            job = self._jobs[key] = _Job(spawn(partial(work, key)))
        return job
