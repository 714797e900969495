"""What a call will cost, going by its length and its model's recent calls, and what it did cost."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from spend_watchdog.clients.prices import Cost, Pricer
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.units import Measure
from spend_watchdog.core.usage import Usage
from spend_watchdog.gateway.calls import Call, Settlement
from spend_watchdog.gateway.history import Expected, ModelHistory, PastCall


class Estimate(NamedTuple):
    usd: int
    tokens: int

    def amount(self, measure: Measure) -> int:
        return self.usd if measure == "spend" else self.tokens if measure == "tokens" else 1

    def exceeds(self, other: "Estimate") -> bool:
        return self.usd > other.usd or self.tokens > other.tokens


class Forecast(NamedTuple):
    likely: Callable[[], Estimate]  # Worked out only if it is needed.
    ceiling: Estimate  # With no help from the cache, and the longest reply that the call allows.
    choices: int

    def reservation(self, measure: Measure, limit: int) -> int:
        """What must be left of `limit` for the call to be let through.

        That is its ceiling, unless a generous `max_tokens` would then waste over a twentieth of the limit.
        A call that asks for several answers is given that twentieth for each, as separate calls would be.
        """
        ceiling, margin = self.ceiling.amount(measure), self.choices * limit // 20
        if ceiling <= margin or measure in ("calls", "repeats"):
            return ceiling
        return min(ceiling, self.likely().amount(measure) + margin)


class Bill(NamedTuple):
    cost: Cost
    tokens: int
    notices: tuple[Notice, ...]
    history: ModelHistory  # From here on.


class Costs:
    def __init__(self, pricer: Pricer, own_prices: Iterable[str]) -> None:
        """`own_prices` names the models that the config gives a price for."""
        self._pricer = pricer
        self._own_prices = {name.lower() for name in own_prices}

    def forecast(self, call: Call, history: ModelHistory, now: float) -> Forecast:
        def estimate(expected: Expected, input_units: tuple[str, ...]) -> Estimate:
            counts = dict.fromkeys(input_units, expected.input)
            counts |= {"cache_read_tokens": expected.cached, "output_tokens": expected.output}
            usd = self._price(call, history.priced_as, counts, now).usd + expected.surcharge
            return Estimate(usd, expected.input + expected.output)

        ceiling = estimate(history.most(call), ("input_tokens", *call.cache_writes))
        return Forecast(lambda: estimate(history.likely(call), ("input_tokens",)), ceiling, call.choices)

    def bill(self, call: Call, settlement: Settlement, history: ModelHistory, now: float) -> Bill:
        """The cost of a call that has ended."""
        seen, *others = settlement.usage or (Usage(None, {}),)
        counts = seen.counts if settlement.reported else _completed(call, settlement, seen.counts, history)
        if not (any(counts.values()) or others or settlement.stated):
            return Bill(Cost(0), 0, (), history)
        model = self._billed_model(call, seen.model or history.priced_as, now)
        usage = [
            part._replace(model=model if part.model in (None, seen.model) else part.model, provider=call.provider)
            for part in (seen._replace(counts=counts, variant=seen.variant or call.variant), *others)
        ]
        cost = self._pricer.cost(usage, now, stated=settlement.stated)
        notices = cost.guesses
        if seen.model and settlement.stated is None and self._is_passed_over(seen.model, model):
            text = f"no price is known for model {seen.model}, which answered, so it is counted as {model}"
            notices += (Notice(f"price {seen.model}", text),)
        if settlement.stated == 0 and not cost.usd and self._is_sold(call, model, now):
            text = f"a reply says that it cost nothing, though {model} has a price. If the upstream always says so, "
            notices += (Notice(f"stated 0 {model}", text + "no spend is counted: put the model under prices"),)
        # Only what was seen is remembered. An estimate that fed the next one would keep an outlier alive for ever.
        if settlement.reported or (settlement.answered and seen.counts):
            priced_as = call.model if self._has_price(call, call.model, now) else model
            past = self._past_call(call, priced_as, seen.counts, cost.usd if settlement.reported else 0, now)
            history = history.after(past, priced_as)
        return Bill(cost, sum(part.tokens for part in usage), notices, history)

    def _past_call(self, call: Call, model: str, counts: Mapping[str, int], usd: int, now: float) -> PastCall:
        """Whatever `usd` holds beyond the tokens that a forecast allows for is remembered as a surcharge."""
        output = counts.get("output_tokens", 0)
        if call.max_output is not None:  # Some providers do not hold reasoning to it.
            output = min(output, call.max_output * call.choices)
        tokens = {unit: count for unit, count in counts.items() if unit.endswith("_tokens")} | {"output_tokens": output}
        return PastCall(
            size=call.size,
            input=counts.get("input_tokens") or call.size,
            output=output // call.choices,
            cached=counts.get("cache_read_tokens", 0),
            surcharge=max(0, usd - self._price(call, model, tokens, now).usd),
            group=call.peer_group,
        )

    def _billed_model(self, call: Call, served: str, now: float) -> str:
        """A router, a deployment or a fallback may answer with another model than the request names."""
        if call.model.lower() not in self._own_prices and self._has_price(call, served, now):
            return served
        return call.model if self._has_price(call, call.model, now) else served

    def _is_passed_over(self, served: str, billed: str) -> bool:
        """Whether a different model answered, and not just a dated version of the one that is billed."""
        return not served.startswith(billed) and billed.lower() not in self._own_prices

    def _is_sold(self, call: Call, model: str, now: float) -> bool:
        price = self._price(call, model, {"input_tokens": 1000}, now)
        return price.usd > 0 and not price.guesses and not model.endswith(":free")

    def _has_price(self, call: Call, model: str, now: float) -> bool:
        return self._pricer.knows(model, now, call.provider)

    def _price(self, call: Call, model: str, counts: Mapping[str, int], now: float) -> Cost:
        if not any(counts.values()):
            return Cost(0)
        return self._pricer.cost([Usage(model, counts, call.provider, call.variant)], now)


def _completed(call: Call, settlement: Settlement, seen: Mapping[str, int], history: ModelHistory) -> dict[str, int]:
    """The counts of a reply that gave none or only some, with the rest estimated."""
    expected = history.likely(call if settlement.still_running else replace(call, background=False))
    input = seen.get("input_tokens") or expected.input
    return {**seen, "input_tokens": input, "output_tokens": max(seen.get("output_tokens", 0), expected.output)}
