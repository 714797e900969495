"""Hands the engine what each source would have reported by now, however many polls were skipped."""

from abc import ABC, abstractmethod
from math import ceil, floor

from spend_watchdog.core.charges import Charge, Gauge, Labels, labels
from spend_watchdog.core.ports import Reading
from spend_watchdog.core.usage import Usage
from spend_watchdog.engine.engine import Engine
from spend_watchdog.gateway.calls import Call, Settlement, Ticket
from spend_watchdog.simulate.cases import Case
from spend_watchdog.simulate.spending import Spending

START = 1_704_067_200  # 2024-01-01 at midnight UTC, when a day, a week and a month all begin.

_NEAR = 1e-6  # Closer than this, two times or counts differ only by rounding.


class Feed(ABC):
    def __init__(self, name: str, case: Case, spending: Spending, engine: Engine) -> None:
        self.name = name
        self.source = case.sources[name]
        self.polled = 0.0
        self._case = case
        self._spending = spending
        self._engine = engine
        self._charges = 0

    @property
    @abstractmethod
    def next_call(self) -> float:
        """When it will have one more whole call to tell of."""

    @abstractmethod
    def report(self, now: float) -> None: ...

    @abstractmethod
    def next_report(self, earliest: float) -> float:
        """The first moment at which it could tell the engine of something that happens at `earliest`."""

    def _charge(self, start: float, end: float, before: float, after: float, tags: Labels) -> Charge:
        """The spend from one running total to another. Rounding the totals lets no error add up."""
        scales = self._case.scenario.per_micro("tokens"), self._case.scenario.per_micro("calls")
        tokens, calls = (floor(after * scale + _NEAR) - floor(before * scale + _NEAR) for scale in scales)
        self._charges += 1
        return Charge(str(self._charges), START + start, START + end, round(after) - round(before), tokens, calls, tags)

    def _file(self, reading: Reading) -> None:
        self._engine.pollers[self.name].take(reading, START + self.polled)


class Polled(Feed):
    @property
    def next_call(self) -> float:
        cost, delay = self._case.scenario.call.spend, self.source.delay
        reported = floor(self._spending.spent(self.polled - delay) / cost + _NEAR)
        return self._spending.time_of((reported + 1) * cost - 1) + delay

    def report(self, now: float) -> None:
        every, delay = self.source.every, self.source.delay
        since, self.polled = self.polled - delay, floor(now / every + _NEAR) * every
        until, reading, earlier = self.polled - delay, Reading(), self._spending.spent(since)
        for flow in self._spending.flows:
            start, end = max(flow.start, since), min(flow.end, until)
            if start < end:
                before, earlier = earlier, earlier + flow.until(end) - flow.until(start)
                reading.charges.append(self._charge(start, end, before, earlier, flow.labels))
        if "rate" in self.source.measures:
            running = (flow for flow in self._spending.flows if flow.start < self.polled <= flow.end)
            reading.running = [Gauge(flow.labels, round(flow.hourly)) for flow in running]
        self._file(reading)

    def next_report(self, earliest: float) -> float:
        every = self.source.every
        return max(self.polled + every, ceil(earliest / every - _NEAR) * every)


class Gateway(Feed):
    """Puts the call that is due now to the real admission. Calls that were skipped are filed as one charge."""

    def __init__(self, name: str, case: Case, spending: Spending, engine: Engine) -> None:
        super().__init__(name, case, spending, engine)
        self._size = size = case.scenario.call
        turn = "the same" if case.scenario.repeats else ""
        model, key = case.labels.get("model", ""), case.labels.get("key", "")
        self._call = Call(name, model, size.tokens, max_output=0, key=key, turn=turn)
        self._made = 0

    @property
    def next_call(self) -> float:
        return self._spending.time_of(self._made * self._size.spend)

    def report(self, now: float) -> None:
        self.polled, cost, reading = now, self._size.spend, Reading()
        begun = ceil(self._spending.spent(now) / cost - _NEAR)
        if begun > self._made:
            first, last = self.next_call, self._spending.time_of((begun - 1) * cost)
            # Each is spread over the gap before it, so that no window holds more than it would of single calls.
            start = first - (last - first) / max(1, begun - self._made - 1)
            tags = labels(key=self._call.key, model=self._call.model)
            reading.charges.append(self._charge(start, last, self._made * cost, begun * cost, tags))
            self._made = begun
        self._file(reading)

    def next_report(self, earliest: float) -> float:
        cost = self._size.spend
        return self._spending.time_of(max(self._made, floor(self._spending.spent(earliest) / cost)) * cost)

    def ask(self, now: float) -> tuple[Ticket, list[str | None]] | None:
        """If a call is due, its ticket, and the list in which a step of the engine will put the answer."""
        if self.next_call > now + _NEAR:
            return None
        answers: list[str | None] = []
        ticket = Ticket(self._call, answers.append)
        self._engine.admission.ask(ticket)
        return ticket, answers

    def settle(self, ticket: Ticket) -> None:
        self._made += 1
        self._engine.admission.settle(ticket, Settlement((Usage(None, {"input_tokens": self._size.tokens}),)))
