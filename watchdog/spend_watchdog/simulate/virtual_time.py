"""A runtime whose clock moves only when told to.

Work runs inline. As in real time, the loop makes a pass before it hears the result, and a result that is later than
its deadline becomes a failure.
"""

import heapq
from collections.abc import Callable
from itertools import count

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.runtime import T, attempt
from spend_watchdog.core.units import duration


class VirtualRuntime:
    def __init__(self, now: float) -> None:
        self._epoch = now
        self._elapsed = 0.0
        self._jobs: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._step: Callable[[], None] = lambda: None
        self.latency: dict[str, float] = {}  # By a job's name: the seconds until its result arrives.

    def now(self) -> float:
        return self._epoch + self._elapsed

    def monotonic(self) -> float:
        return self._elapsed

    def start(
        self, name: str, work: Callable[[], T], done: Callable[[T | Failure], None], deadline: float, delay: float = 0
    ) -> None:
        def begin() -> None:
            result, latency = attempt(work), self.latency.get(name, 0)
            late = Failure(f"no answer within {duration(deadline)}")
            self._later(min(latency, deadline), lambda: done(result if latency <= deadline else late))

        self._later(delay, begin)

    def post(self, call: Callable[[], None], wait: float = 0) -> None:
        call()
        if wait:
            self._step()

    def step_clock(self, seconds: float) -> None:
        """Move the wall clock alone, as a correction or a night's sleep does."""
        self._epoch += seconds

    def skip_to(self, elapsed: float) -> None:
        """Move both clocks on, with no step on the way."""
        self._elapsed = elapsed

    def run_for(self, seconds: float, step: Callable[[], None], tick: float = 1) -> None:
        """Call `step` after each moment's work, and at least every `tick`."""
        end, self._step = self._elapsed + seconds, step
        while True:
            ready = []
            while self._jobs and self._jobs[0][0] <= self._elapsed:
                ready.append(heapq.heappop(self._jobs)[2])
            for call in ready:
                call()
            step()
            due = self._jobs[0][0] if self._jobs else float("inf")
            if due > self._elapsed:
                if self._elapsed >= end:
                    return
                self._elapsed = min(end, due, self._elapsed + tick)

    def _later(self, delay: float, call: Callable[[], None]) -> None:
        heapq.heappush(self._jobs, (self._elapsed + max(0, delay), next(self._order), call))
