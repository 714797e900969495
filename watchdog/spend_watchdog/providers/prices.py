"""What tokens cost: the config's own prices, else those bundled with genai-prices, else a high guess."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from spend_watchdog.config.settings import Config, ModelPrice
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.core.usage import Usage

if TYPE_CHECKING:
    from genai_prices import types

UNKNOWN_MODEL = ModelPrice.model_construct(input=Decimal(30), output=Decimal(180))

# The units of genai-prices that sources report, each with the totals that it is a part of.
_PART_OF: dict[str, tuple[str, ...]] = {
    "input_tokens": (),
    "cache_read_tokens": ("input_tokens",),
    "cache_write_tokens": ("input_tokens",),
    "cache_write_1h_tokens": ("input_tokens", "cache_write_tokens"),
    "input_audio_tokens": ("input_tokens",),
    "input_image_tokens": ("input_tokens",),
    "cache_audio_read_tokens": ("input_tokens", "cache_read_tokens", "input_audio_tokens"),
    "cache_image_read_tokens": ("input_tokens", "cache_read_tokens", "input_image_tokens"),
    "output_tokens": (),
    "output_audio_tokens": ("output_tokens",),
    "output_image_tokens": ("output_tokens",),
    "web_searches": (),
    "input_characters": (),
    "audio_seconds": (),
    "input_audio_seconds": ("audio_seconds",),
}
# Micro-dollars each, for a model that lists no price for them.
_GUESSES = {"web_searches": Decimal(10_000), "input_characters": Decimal(30), "audio_seconds": Decimal(100)}
_PRICE_SLOT = 1800  # Prices change at midnights, and for a few providers on the half hour.

Rates = dict[str, Decimal]  # Micro-dollars for one more of a unit, its totals staying as they are.


class Priced(NamedTuple):
    usd: int
    guess: Notice | None = None  # Present if the figure is an estimate.


class Cost(NamedTuple):
    usd: int
    guesses: tuple[Notice, ...] = ()  # What was assumed. With any, the figure is an estimate.
    usage: tuple[Usage, ...] = ()  # What an estimate was worked out from. It goes into the charge, as `usage`.


class _Tariff(NamedTuple):
    tiers: tuple[tuple[int, Rates], ...]  # For requests with more input tokens than this; highest first.
    guess: Notice | None


class Pricer:
    """Cost is linear in the counts once the tier is known, so each model's rates are worked out once."""

    def __init__(self, config: Config) -> None:
        self._own = {name.lower(): price for name, price in config.prices.items()}
        self._tariff = lru_cache(maxsize=4096)(self._find_tariff)

    def cost(self, usage: Sequence[Usage], at: float, *, stated: int | None = None, logged: int = 0) -> Cost:
        """What a call cost. `stated` is the biller's own figure for all of it, and `logged` the agent's."""
        if stated is not None:
            return Cost(stated)
        parts = [
            self.price(u.model, u.counts, at, provider=u.provider, request_size=u.request_size, variant=u.variant)
            for u in usage
        ]
        guesses = tuple(part.guess for part in parts if part.guess)
        if guesses and logged:
            return Cost(logged)
        return Cost(sum(part.usd for part in parts), guesses, tuple(usage) if guesses else ())

    def price(
        self,
        model: str | None,
        counts: Mapping[str, int],
        at: float,
        *,
        provider: str | None = None,
        request_size: float | None = None,
        variant: tuple[tuple[str, str], ...] = (),
    ) -> Priced:
        """Price `counts`, whose totals include their parts.

        Long-context prices go by the input tokens of one request. Where `counts` sums several, give
        that as `request_size`. `variant` is genai-prices' context, such as a service tier.
        """
        tiers, guess = self._tariff(model or "", provider, int(at // _PRICE_SLOT), variant)
        size = counts.get("input_tokens", 0) if request_size is None else request_size
        rates = next(rates for start, rates in tiers if size > start)
        total = rates["requests"]
        for unit, count in counts.items():
            if count:
                rate = rates.get(unit, 0)
                if not rate and unit in _GUESSES:
                    rate = _GUESSES[unit]
                    if unit != "web_searches":
                        guess = _guess(model, f"its {unit.replace('_', ' ')} are counted at a high list price")
                total += rate * count
        return Priced(max(0, round(total)), guess if total else None)

    def _find_tariff(
        self, model: str, provider: str | None, slot: int, variant: tuple[tuple[str, str], ...]
    ) -> _Tariff:
        own = self._own.get(model.lower())
        listed = None if own else _look_up(model, provider)
        if listed and not (own := self._own.get(listed.id.lower())):
            when = datetime.fromtimestamp(slot * _PRICE_SLOT, UTC)
            return self._listed_tariff(listed.get_prices(when, dict(variant)))
        if own:
            return _Tariff(((-1, _own_rates(own)),), None)
        star = self._own.get("*", UNKNOWN_MODEL)
        how = f"it is counted at ${star.input:f} in and ${star.output:f} out per million tokens. Add it under prices"
        return _Tariff(((-1, _own_rates(star)),), _guess(model, how))

    def _listed_tariff(self, price: "types.ModelPrice") -> _Tariff:
        from genai_prices.types import TieredPrices

        items = {key: value for key, value in vars(price).items() if value is not None and key[0] != "_"}
        starts = {tier.start for value in items.values() if isinstance(value, TieredPrices) for tier in value.tiers}
        tiers = []
        for start in sorted({-1, *starts}, reverse=True):
            rates = _listed_rates(tuple((key, _in_tier(value, start)) for key, value in items.items()))
            if items and not any(key.endswith("_mtok") for key in items):
                # Priced by the second or the character. Tokens reported for it must not come out free.
                rates = rates | _own_rates(self._own.get("*", UNKNOWN_MODEL))
            tiers.append((start, rates))
        return _Tariff(tuple(tiers), None)


def _guess(model: str | None, how: str) -> Notice:
    name = safe(model or "(unnamed)", 100)
    return Notice(f"price {name}", f"no price is known for model {name}, so as an estimate {how}")


def _look_up(model: str, provider: str | None) -> "types.ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    # To genai-prices, "litellm" means that the name starts with its provider, as in openai/gpt-4o.
    # And it cannot tell OpenAI's embedding and audio models by their names.
    for candidate in [provider] if provider else ["litellm" if "/" in model else None, "openai"]:
        with suppress(LookupError):
            return get_snapshot().find_provider_model(model, None, candidate, None)[1]
    return None


def _in_tier(price: "Decimal | types.TieredPrices", start: int) -> Decimal:
    if isinstance(price, Decimal):
        return price
    return next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)


def _own_rates(price: ModelPrice) -> Rates:
    return {
        "requests": Decimal(0),
        "input_tokens": price.input,
        "output_tokens": price.output,
        "cache_read_tokens": Decimal(0) if price.cache_read is None else price.cache_read - price.input,
        "cache_write_tokens": Decimal(0) if price.cache_write is None else price.cache_write - price.input,
    }


@lru_cache(maxsize=512)
def _listed_rates(flat: tuple[tuple[str, Decimal], ...]) -> Rates:
    """Ask the library what one of each unit costs, so that its rules for parts and totals stay its own."""
    from genai_prices import Usage, types

    price = types.ModelPrice(**dict(flat))

    def cost(*units: str) -> Decimal:
        return price.calc_price(Usage(**{unit: int(unit in units) for unit in _PART_OF}))["total_price"] * DOLLAR

    rates = {"requests": cost()}
    for unit, totals in _PART_OF.items():
        rates[unit] = cost(unit, *totals) - sum(rates[total] for total in ("requests", *totals))
    return rates
