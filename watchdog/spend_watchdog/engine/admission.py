"""Lets a gateway's calls through, makes them wait, or refuses them.

A call in flight is a reservation, which no meter sees: it is kept in its source's memo, and leaves it
in the transaction that files the charge. Whatever is found there at a start was cut off by a crash.
"""

import math
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.meters import ChargeMeter, RepeatMeter
from spend_watchdog.core.ports import Reading
from spend_watchdog.core.rules import Verdict
from spend_watchdog.core.state import Incident
from spend_watchdog.core.units import as_number
from spend_watchdog.core.windows import TURN
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.judge import Judge
from spend_watchdog.engine.polling import Poller
from spend_watchdog.gateway.calls import BudgetQuery, Call, Gate, Settled, Settlement, Ticket, Unwatch, Watch
from spend_watchdog.gateway.estimates import Costs, Estimate
from spend_watchdog.gateway.history import ModelHistory

_IN_FLIGHT, _HISTORY = "call ", "model "  # Keys of the memo start with these.
_RIGHT_OF_WAY = 0.25  # For this long after a trip, calls stand still and leave the processor to the stop.
_LATEST = 10  # Only the latest few incidents can be that new.


class _Budget(NamedTuple):
    """What has a limit to itself: one group of a rule, and under `repeats` one turn."""

    rule: str
    group: str
    turn: str


class _Flight(NamedTuple):
    id: str
    ceiling: Estimate
    claims: dict[_Budget, int]  # Its ceiling, in the measure of each budget.


class Admission:
    def __init__(self, context: Context, pollers: Mapping[str, Poller], judge: Judge) -> None:
        self._context = context
        self._pollers = pollers
        self._judge = judge
        self._costs = Costs(Pricer(context.config), context.config.prices)
        self._waiting: dict[Ticket, list[_Budget]] = {}  # In the order of arrival.
        self._flights: dict[Ticket, _Flight] = {}
        self._reserved: Counter[_Budget] = Counter()
        self._answers: list[tuple[Ticket, str | None]] = []
        self._watches: dict[Watch, float] = {}  # Each with the time since which a trip is news to it.
        self._learned: dict[tuple[str, str], ModelHistory] = {}  # By source and model, since the last pass.
        self._started = False
        self.shut: str | None = None  # While set, the reason for refusing every call.

    def take_over(self, previous: "Admission") -> None:
        """After a reload, the calls that are waiting or in flight count against the new rules."""
        self._answers, self._watches = previous._answers, previous._watches
        for ticket in previous._waiting:
            self.ask(ticket)
        for ticket, flight in previous._flights.items():
            self._reserve(ticket, flight.id, flight.ceiling, self._budgets(ticket.call))

    def close(self, successor: Config | None) -> None:
        """Call once the gateways that `successor` does not keep are closed."""
        sources = self._context.config.sources
        kept = {name for name in sources if successor and successor.sources.get(name) == sources[name]}
        self._waiting = {ticket: each for ticket, each in self._waiting.items() if ticket.call.source in kept}
        self._flights = {ticket: each for ticket, each in self._flights.items() if ticket.call.source in kept}
        self._watches = {watch: since for watch, since in self._watches.items() if watch.call.source in kept}
        self.keep_histories()
        if self._started:
            self.charge_cut_off()

    def receive(self, message: object) -> None:
        match message:
            case Ticket():
                self.ask(message)
            case Settled(ticket, settlement):
                self.settle(ticket, settlement)
            case Watch():
                self._watches[message] = self._context.runtime.now()
            case Unwatch(watch):
                self._watches.pop(watch, None)
            case BudgetQuery(call, answer):
                answer(self.budget(call))

    def ask(self, ticket: Ticket) -> None:
        """The answer comes in a later step."""
        self._waiting[ticket] = budgets = list(self._budgets(ticket.call))
        if ticket.under_way:
            self._try(ticket, budgets)

    def settle(self, ticket: Ticket, settlement: Settlement | None) -> None:
        self._waiting.pop(ticket, None)
        if ticket not in self._flights:
            return
        flight = self._release(ticket)
        call, now = ticket.call, self._context.runtime.now()
        reading = Reading(memo={_IN_FLIGHT + flight.id: None}, all_new=True)
        if settlement is None:
            self._file(call.source, reading)
            return
        cost, tokens, notices, history = self._costs.bill(call, settlement, self._history(call), now)
        id = flight.id + TURN + call.turn if call.turn and settlement.answered else flight.id
        estimated = bool(cost.guesses) or not settlement.reported
        reading.charges = [Charge(id, now, now, cost.usd, tokens, 1, call.labels, estimated, cost.usage)]
        reading.notices = list(notices)
        if history.calls:
            self._learned[call.source, call.model] = history
        self._file(call.source, reading)
        if Estimate(cost.usd, tokens).exceeds(flight.ceiling):
            self._forecast_again(call, now)

    def keep_histories(self) -> None:
        """Once in a pass, since writing a model's history takes longer than writing a charge."""
        for (source, model), history in self._learned.items():
            self._file(source, Reading(memo={_HISTORY + model: history.as_memo()}))
        self._learned.clear()

    def budget(self, call: Call) -> dict[str, Any]:
        """How each rule that would judge this call stands."""
        rules, now = {}, self._context.runtime.now()
        for budget in self._budgets(call):
            meter = self._meter(budget)
            limit, value = meter.limit(budget.group, now), meter.spent(budget.group, now)
            remaining = 0 if self.shut or self._holding([budget]) else max(0, limit - value)
            figures = {"limit": limit, "value": value, "reserved": self._reserved[budget], "remaining": remaining}
            measure = meter.rule.measure
            rules[budget.rule] = {"measure": measure} | {name: as_number(measure, n) for name, n in figures.items()}
        return {"rules": rules}

    def decide(self) -> None:
        queued: set[_Budget] = set()
        for ticket, budgets in list(self._waiting.items()):
            if refusal := self.shut or self._holding(budgets):
                self._answer(ticket, refusal)
            # Nobody overtakes, or small calls would keep a large one waiting for ever.
            elif not queued.isdisjoint(budgets) or not self._try(ticket, budgets):
                queued.update(budgets)

    def answer(self) -> None:
        """Let this pass's calls go. Call it once their reservations are written."""
        incidents, inbox = self._context.state.incidents, self._context.listeners.inbox
        now = self._context.runtime.now()
        inbox.stopping = any(_being_stopped(incident, now) for incident in incidents[-_LATEST:])
        if not inbox.stopping:
            answers, self._answers = self._answers, []
            for ticket, refusal in answers:
                ticket.answer(refusal)
            if incidents:
                self._tell_sockets(incidents[-1].opened)

    def _tell_sockets(self, latest_trip: float) -> None:
        for watch in [watch for watch, since in self._watches.items() if since <= latest_trip]:
            since, self._watches[watch] = self._watches[watch], math.nextafter(latest_trip, math.inf)
            for incident in self._incidents(self._budgets(watch.call)):
                if incident.opened >= since and (incident.cause != "blind" or incident.holds_something):
                    watch.tripped(incident.headline, incident.holds_something)

    def _try(self, ticket: Ticket, budgets: list[_Budget]) -> bool:
        """Admit the call or refuse it. False if it has to wait for others to settle."""
        call, now, history = ticket.call, self._context.runtime.now(), self._history(ticket.call)
        forecast = self._costs.forecast(call, history, now)
        reserve = {"spend": forecast.ceiling.usd, "tokens": forecast.ceiling.tokens}
        refusals, crowded = [], False
        for budget in budgets:
            if (meter := self._meter(budget)).rule.measure == "repeats" and not budget.turn:
                continue
            measure, limit = meter.rule.measure, meter.limit(budget.group, now)
            spent = (
                meter.repeats(budget.group, budget.turn, now)
                if isinstance(meter, RepeatMeter)
                else meter.spent(budget.group, now)
            )
            need = forecast.reservation(measure, limit)
            if need > limit and not spent:
                # The forecast learns only from calls that pass. If it alone exceeds the limit, none ever would.
                need = self._costs.forecast(call, ModelHistory(history.priced_as), now).reservation(measure, limit)
            reserve[measure] = min(need, reserve.get(measure, need))
            enforced = not self._context.config.is_dry_run(budget.rule)
            if spent + need > limit or spent >= limit:
                period = meter.rule.per.start(now) if meter.rule.per else None
                refusal = self._judge.refuse(meter, Verdict(budget.group, spent, limit, period), need)
                refusals += [refusal] if enforced else []
            crowded |= enforced and spent + self._reserved[budget] + need > limit
        if (refusals or crowded) and not ticket.under_way:
            if refusals:
                self._answer(ticket, refusals[0])
            return bool(refusals)
        id = f"{int(now):x}{secrets.token_hex(8)}"  # In the order of time, so that a commit changes few pages.
        kept = [now, reserve["spend"], reserve["tokens"], dict(call.labels)]
        self._file(call.source, Reading(memo={_IN_FLIGHT + id: kept}))
        self._reserve(ticket, id, forecast.ceiling, budgets)
        self._answer(ticket, refusals[0] if refusals else None)
        return True

    def _forecast_again(self, surprise: Call, now: float) -> None:
        """A call has passed its ceiling, so the others in flight to its model may well pass theirs."""
        for ticket, flight in list(self._flights.items()):
            if (ticket.call.source, ticket.call.model) == (surprise.source, surprise.model):
                ceiling = self._costs.forecast(ticket.call, self._history(ticket.call), now).ceiling
                if ceiling.exceeds(flight.ceiling):
                    self._reserve(ticket, flight.id, ceiling, self._release(ticket).claims)

    def _reserve(self, ticket: Ticket, id: str, ceiling: Estimate, budgets: Iterable[_Budget]) -> None:
        claims = {budget: ceiling.amount(self._meter(budget).rule.measure) for budget in budgets}
        self._flights[ticket] = _Flight(id, ceiling, claims)
        for budget, amount in claims.items():
            self._reserved[budget] = self._reserved.get(budget, 0) + amount

    def _release(self, ticket: Ticket) -> _Flight:
        flight = self._flights.pop(ticket)
        for budget, amount in flight.claims.items():
            if left := self._reserved.pop(budget, 0) - amount:
                self._reserved[budget] = left
        return flight

    def _answer(self, ticket: Ticket, refusal: str | None) -> None:
        del self._waiting[ticket]
        self._answers.append((ticket, refusal))

    def _budgets(self, call: Call) -> Iterator[_Budget]:
        for meter, group in self._context.totals.routes(call.source, call.labels):
            yield _Budget(meter.rule.name, group, call.turn if isinstance(meter, RepeatMeter) else "")

    def _meter(self, budget: _Budget) -> ChargeMeter:
        meter = self._context.totals.meters[budget.rule]
        assert isinstance(meter, ChargeMeter)
        return meter

    def _holding(self, budgets: list[_Budget]) -> str | None:
        """The headline of an incident that holds a stop. Until it is resumed, not even a small call passes."""
        if not self._context.state.incidents:
            return None
        return next((incident.headline for incident in self._incidents(budgets) if incident.holds_something), None)

    def _incidents(self, budgets: Iterable[_Budget]) -> Iterator[Incident]:
        """Those that are open on these budgets. In a dry run, none counts."""
        for budget in budgets:
            if not self._context.config.is_dry_run(budget.rule):
                yield from self._context.incidents.over(budget.rule, budget.group)

    def _history(self, call: Call) -> ModelHistory:
        if learned := self._learned.get((call.source, call.model)):
            return learned
        memo = self._context.store.ledger.memo(call.source).get(_HISTORY + call.model)
        return ModelHistory.from_memo(memo) if memo else ModelHistory(call.model)

    def charge_cut_off(self) -> None:
        """A reservation whose call is no longer in flight will never be settled, so it becomes the call's charge."""
        self._started = True
        in_flight = {_IN_FLIGHT + flight.id for flight in self._flights.values()}
        for name in (name for name, poller in self._pollers.items() if isinstance(poller.source, Gate)):
            reading = Reading()
            for key, kept in self._context.store.ledger.memo(name).items():
                if key.startswith(_IN_FLIGHT) and key not in in_flight:
                    time, usd, tokens, tags = kept
                    id = key.removeprefix(_IN_FLIGHT)
                    reading.charges.append(Charge(id, time, time, usd, tokens, 1, labels(**tags), estimated=True))
                    reading.memo[key] = None
            if reading.charges:
                self._file(name, reading)

    def _file(self, source: str, reading: Reading) -> None:
        now = self._context.runtime.now()
        if not reading.charges:
            self._context.store.ledger.record(source, reading, now)
        elif notices := self._context.totals.record(source, reading, now) + reading.notices:
            self._pollers[source].announce(notices)


def _being_stopped(incident: Incident, now: float) -> bool:
    stopping = any(stop.state == "stopping" for stop in incident.stops.values())
    return stopping and not incident.dry_run and 0 <= now - incident.opened < _RIGHT_OF_WAY
