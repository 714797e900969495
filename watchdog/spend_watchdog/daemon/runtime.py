"""Real time: APScheduler starts the polls, daemon threads do the work, and the loop supervises both."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.runtime import Runtime, T, attempt
from spend_watchdog.core.units import duration

_OVERDUE = 0.1
# A thread cannot be killed. Past this many stuck on one job, no more are sent after them.
_MOST_STUCK = 3


@dataclass(eq=False)
class _Job:
    name: str
    work: Callable[[], Any]
    done: Callable[[Any], None]
    due: float
    deadline: float
    claim: Lock = field(default_factory=Lock)  # Taken by whichever starts it: the scheduler or the loop.
    started: float | None = None
    scheduled: Any = None


class LiveRuntime:
    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._jobs: set[_Job] = set()
        self._stuck: Counter[str] = Counter()
        self._waiting: list[Event] = []  # Workers whose posts have run, and who wait for the pass to end.
        self._scheduler: Any = None
        self._idle = False  # The loop is waiting for something to arrive.
        self._at_work = Lock()  # The loop holds it at all other times.
        self._at_work.acquire()

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def start(
        self, name: str, work: Callable[[], T], done: Callable[[T | Failure], None], deadline: float, delay: float = 0
    ) -> None:
        job = _Job(name, work, done, time.monotonic() + delay, deadline)
        self._jobs.add(job)
        if delay <= 0:
            self._launch(job)
        else:
            when = datetime.now(UTC) + timedelta(seconds=delay)
            job.scheduled = self._scheduled(job, when)

    def post(self, call: Callable[[], None], wait: float = 0) -> None:
        if not wait:
            self._calls.put(call)  # Safe in a signal handler, too.
            return
        saved = Event()

        def call_and_wait() -> None:
            self._waiting.append(saved)
            call()

        self._calls.put(call_and_wait)
        saved.wait(wait)

    def turn(self, timeout: float) -> None:
        """Wait up to `timeout` for something to arrive, and run all that has. Make a pass between two turns."""
        while self._waiting:
            self._waiting.pop().set()
        if first := self._wait(timeout):
            first()
            for _ in range(self._calls.qsize()):
                self._calls.get()()
        self._supervise()

    def while_idle(self, work: Callable[[], bool]) -> bool:
        """From another thread: do some of the loop's work in its place, if it is idle. Gives the work's result.

        The loop does not go on until that is done, so the two never touch the engine at once.
        """
        if not (self._idle and self._calls.empty() and self._at_work.acquire(blocking=False)):
            return False
        try:
            return work()
        except Exception as error:
            self._calls.put(partial(_raise, error))  # It ends the loop, as it would have there.
            return False
        finally:
            self._at_work.release()

    def close(self) -> None:
        if self._scheduler:
            self._scheduler.shutdown(wait=False)

    def _wait(self, timeout: float) -> Callable[[], None] | None:
        self._idle = True
        self._at_work.release()
        try:
            return self._calls.get(timeout=timeout)
        except Empty:
            return None
        finally:
            self._idle = False
            self._at_work.acquire()

    def _scheduled(self, job: _Job, when: datetime) -> Any:
        if self._scheduler is None:  # Only now, since most commands never wait for anything.
            from apscheduler.executors.debug import DebugExecutor
            from apscheduler.schedulers.background import BackgroundScheduler

            # Jobs only start a thread, so they run inline. A pool's threads would block the exit.
            self._scheduler = BackgroundScheduler(
                timezone=UTC, executors={"default": DebugExecutor()}, job_defaults={"misfire_grace_time": None}
            )
            self._scheduler.start()
        return self._scheduler.add_job(self._launch_if_due, "date", run_date=when, args=[job])

    def _supervise(self) -> None:
        now = time.monotonic()
        for job in list(self._jobs):
            if job.started is None:
                if now > job.due + _OVERDUE:
                    self._take_over(job)
            elif now > job.started + job.deadline:
                self._stuck[job.name] += 1
                self._jobs.remove(job)
                job.done(Failure(f"no answer within {duration(job.deadline)}"))

    def _take_over(self, job: _Job) -> None:
        """The scheduler follows the wall clock: when that steps back, it falls silent without a word."""
        self._launch(job)
        with suppress(KeyError):  # The scheduler has got to it after all.
            job.scheduled.remove()

    def _launch_if_due(self, job: _Job) -> None:
        if time.monotonic() > job.due - _OVERDUE:  # Otherwise the wall clock has stepped forward.
            self._launch(job)

    def _launch(self, job: _Job) -> None:
        if not job.claim.acquire(blocking=False):
            return
        job.started = time.monotonic()
        try:
            if self._stuck[job.name] >= _MOST_STUCK:
                raise RuntimeError("earlier attempts still hang")
            Thread(target=self._work, args=[job], name=job.name, daemon=True).start()
        except RuntimeError as error:
            failure = Failure(str(error))
            self._calls.put(lambda: self._finish(job, failure))

    def _work(self, job: _Job) -> None:
        result = attempt(job.work)
        self._calls.put(lambda: self._finish(job, result))

    def _finish(self, job: _Job, result: object) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            job.done(result)
        else:
            self._stuck[job.name] -= 1


def _raise(error: Exception) -> None:
    raise error


class Lease:
    """One engine's use of the runtime, so that a reload can end it with jobs still out.

    Once ended, jobs that are scheduled never start, and those under way are not heard from.

    What they post still runs: a sweep that has begun must be able to write down what it changes.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._due: dict[object, float] = {}  # By job, until it is done.
        self.ended = False

    @property
    def idle(self) -> bool:
        return all(due > self.monotonic() for due in self._due.values())

    def now(self) -> float:
        return self._runtime.now()

    def monotonic(self) -> float:
        return self._runtime.monotonic()

    def start(
        self, name: str, work: Callable[[], T], done: Callable[[T | Failure], None], deadline: float, delay: float = 0
    ) -> None:
        def work_unless_ended() -> T:
            if self.ended:
                raise Failure("the config was reloaded")
            return work()

        def done_unless_ended(result: T | Failure) -> None:
            del self._due[done_unless_ended]
            if not self.ended:
                done(result)

        self._due[done_unless_ended] = self.monotonic() + delay
        self._runtime.start(name, work_unless_ended, done_unless_ended, deadline, delay)

    def post(self, call: Callable[[], None], wait: float = 0) -> None:
        self._runtime.post(call, wait)
