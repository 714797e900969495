"""What a call costs: the best figure that there is, down to a guess that says what it assumed."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from spend_watchdog.clients.model_names import Name, spellings
from spend_watchdog.clients.price_list import PriceList, Prices, Tiers, price_list, utc
from spend_watchdog.config.settings import Config, ModelPrice
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.core.usage import Usage, Variant

UNKNOWN_MODEL = ModelPrice.model_construct(input=Decimal(30), output=Decimal(180))
MODEL_NOTICE = "price "  # With a model's name after it, the key of the warning that its price is a guess.

_ZERO = Decimal(0)
_INPUT, _OUTPUT = "input_tokens", "output_tokens"
_READ, _WRITE, _WRITE_1H = "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens"
# The cache ratios of a model that has no family.
_USUAL_RATIOS = {_INPUT: Decimal(1), _READ: Decimal("0.1")}
# A guess from a relative of another generation is raised by this: prices move more between those, and mostly up.
_MARGIN = Decimal("1.33")
# Anthropic's surcharge for inference kept within the US, which the list leaves out.
_US_ONLY = Decimal("1.1")

# Micro-dollars each, where the model lists no price. The first kind costs the same on every model, so is no guess.
_STANDARD_PRICES = {"web_searches": 10_000, "storage_searches": 2_500}
_GUESSED_PRICES = {
    "input_characters": 30,
    "audio_seconds": 100,
    "code_executions": 5_000,
    "social_searches": 5_000,
}
_ANY_OTHER_UNIT = 10_000

_TIER_NAMES = {"standard": "default", "flex_discount": "flex", "priority_on_demand": "priority"}
_PRICE_SLOT = 1800  # Prices change at midnights, and for a few providers on the half hour.
_LONGEST_NAME = 300  # The agent chooses the name, and must not be able to stall the lookup with a huge one.


class Cost(NamedTuple):
    usd: int
    guesses: tuple[Notice, ...] = ()  # What was assumed. With any, the figure is an estimate.
    usage: tuple[Usage, ...] = ()  # What an estimate was worked out from. It goes into the charge, as `usage`.


class _Tariff(NamedTuple):
    """One model's rates. A total includes its parts, so a part's rate is only the difference from the total's.

    At $3 for input and $0.30 for a cache read, `input_tokens` has 3 and `cache_read_tokens` has -2.7.
    """

    tiers: Tiers
    own: bool = False  # The config gives it.
    guess: Notice | None = None  # It stands in for the price of the model's tokens.


class Pricer:
    """Cost is linear in the counts once the tier is known, so each model's rates are worked out once."""

    def __init__(self, config: Config) -> None:
        self._own = {name.strip().lower(): price for name, price in config.prices.items()}
        self._star = self._own.pop("*", UNKNOWN_MODEL)
        self._saved_list = config.price_list
        self._cached_tariff = lru_cache(maxsize=4096)(self._find_tariff)

    def cost(self, usage: Sequence[Usage], at: float, *, stated: int | None = None, logged: int = 0) -> Cost:
        """What a call cost. `stated` is the biller's own figure for all of it, and `logged` the agent's.

        The first of these that exists counts: the config's prices, `stated`, the list, `logged`, a guess.
        """
        if stated is not None and not self._own:
            return Cost(stated)
        listing = price_list(self._saved_list)
        total, own = _ZERO, False
        guesses: list[Notice] = []
        for part in usage:
            tariff = self._tariff(listing, part, at)
            total += _add_up(listing, tariff, part, guesses)
            own = own or (tariff.own and part.tokens > 0)
        if stated is not None and (guesses or not own):
            return Cost(stated)
        if logged and guesses and not own:
            return Cost(logged)
        if guesses:
            return Cost(round(total), tuple(dict.fromkeys(guesses)), tuple(usage))
        return Cost(round(total))

    def knows(self, model: str, at: float, provider: str | None = None) -> bool:
        return self._tariff(price_list(self._saved_list), Usage(model, {}, provider), at).guess is None

    def _tariff(self, listing: PriceList, usage: Usage, at: float) -> _Tariff:
        model = (usage.model or "")[:_LONGEST_NAME]
        return self._cached_tariff(listing, model, usage.provider, usage.variant, at // _PRICE_SLOT * _PRICE_SLOT)

    def _find_tariff(
        self, listing: PriceList, model: str, provider: str | None, variant: Variant, at: float
    ) -> _Tariff:
        listed = listing.find(model, provider)
        like = listed or listing.nearest(model, utc(at))
        tiers = listing.tiers(like, utc(at), _as_listed(variant)) if like else [(-1, _USUAL_RATIOS)]
        if ("inference_geo", "us") in variant:
            tiers = _scaled(tiers, _US_ONLY)
        own = self._own_price(model, listed.id if listed else None)
        guess = None
        if own:
            tiers = _own_tiers(own, tiers)
        elif not like:
            tiers = _own_tiers(self._star, tiers)
            guess = _model_guess(model, 'at the price of "*"', tiers)
        elif not listed:
            if relatives_own := self._own_price(like.id, like.id):
                tiers = _own_tiers(relatives_own, tiers)
            tiers, guess = _from_relative(model, like.id, tiers)
        elif tiers[-1][1] and not tiers[-1][1].keys() & {_INPUT, _OUTPUT}:
            # It is sold by the second or the character. Tokens reported for it must not come out free.
            tiers = _own_tiers(self._star, [(-1, tiers[-1][1] | _USUAL_RATIOS)])
            guess = _model_guess(model, 'at the price of "*"', tiers)
        return _Tariff([(start, _on_top(listing, prices)) for start, prices in tiers], own is not None, guess)

    def _own_price(self, model: str, listed_as: str | None) -> ModelPrice | None:
        names = spellings(model)
        if listed_as == names[0]:  # A snapshot that has an entry of its own is not priced as the bare name.
            names = [listed_as]
        elif listed_as:
            names += spellings(listed_as)
        return next((self._own[name] for name in names if name in self._own), None)


def _add_up(listing: PriceList, tariff: _Tariff, usage: Usage, guesses: list[Notice]) -> Decimal:
    """One model's share of the cost. What had to be assumed is added to `guesses`."""
    counts, size = usage.counts, usage.size
    for unit, count in usage.counts.items():
        if count:
            for whole in listing.totals(unit):  # A report that leaves a part out of its total must not make it free.
                if counts.get(whole, 0) < count:
                    counts = {**counts, whole: count}
    for start, rates in tariff.tiers:  # noqa: B007
        if size > start:
            break
    total = rates["requests"] * counts.get("requests", 1) if "requests" in rates else _ZERO
    for unit, count in counts.items():
        if not count or unit == "requests":
            continue
        if unit in rates:
            total += rates[unit] * count
        elif unit in _STANDARD_PRICES:
            total += _STANDARD_PRICES[unit] * count
        elif unit not in (_INPUT, _OUTPUT) and not listing.totals(unit):
            rate = _guessed_rate(unit, rates)
            total += rate * count
            guesses.append(_unit_guess(usage.model, unit, rate))
    if tariff.guess and (counts.get(_INPUT) or counts.get(_OUTPUT)):
        guesses.append(tariff.guess)
    return total if total > 0 else _ZERO


def _guessed_rate(unit: str, rates: Prices) -> Decimal:
    if unit.endswith("_tokens"):
        return rates.get(_INPUT if unit.startswith(("input", "cache")) else _OUTPUT, UNKNOWN_MODEL.input)
    return Decimal(_GUESSED_PRICES.get(unit, _ANY_OTHER_UNIT))


def _on_top(listing: PriceList, prices: Prices) -> Prices:
    """What one more of each unit costs, while the totals that it is a part of stay as they are."""
    rates: Prices = {}
    for unit in sorted(prices, key=lambda unit: len(listing.totals(unit))):
        rates[unit] = prices[unit] - sum(rates.get(whole, 0) for whole in listing.totals(unit))
    return rates


def _own_tiers(own: ModelPrice, listed: Tiers) -> Tiers:
    """A price from the config. What it leaves out comes from `listed`, the cache prices in proportion."""
    like = listed[-1][1]

    def in_proportion(unit: str, to: str, price: Decimal) -> Decimal:
        return price * like[unit] / like[to] if unit in like and like.get(to) else price

    read = in_proportion(_READ, _INPUT, own.input) if own.cache_read is None else own.cache_read
    write = in_proportion(_WRITE, _INPUT, own.input) if own.cache_write is None else own.cache_write
    write_1h = in_proportion(_WRITE_1H, _WRITE, write) if own.cache_write_1h is None else own.cache_write_1h
    others = {unit: price for unit, price in like.items() if not unit.endswith("_tokens") and unit != "requests"}
    return [(-1, others | {_INPUT: own.input, _OUTPUT: own.output, _READ: read, _WRITE: write, _WRITE_1H: write_1h})]


def _from_relative(model: str, relative: str, tiers: Tiers) -> tuple[Tiers, Notice]:
    near = Name.parse(model).is_next_to(Name.parse(relative)) and not model.startswith("ft:")
    margin = Decimal(1) if near else _MARGIN
    tiers = _scaled(tiers, margin)
    for _, prices in tiers:
        # Where the relative has no cache, this model may have one. Half is the least discount that caches give.
        prices.setdefault(_READ, prices.get(_INPUT, Decimal(0)) / 2)
    how = f"at the price of {relative}" if near else f"at {_MARGIN} times the price of {relative}"
    return tiers, _model_guess(model, how, tiers)


def _scaled(tiers: Tiers, factor: Decimal) -> Tiers:
    return [
        (start, {unit: price * factor if unit.endswith("_tokens") else price for unit, price in prices.items()})
        for start, prices in tiers
    ]


def _as_listed(variant: Variant) -> Variant:
    """The list's words for a service tier. APIs spell one in several ways, such as `flex-tier` for `flex`."""
    context = {key: value.lower() for key, value in variant}
    if tier := re.sub(r"[-_ ]tier$", "", context.get("service_tier", "")):
        context["service_tier"] = _TIER_NAMES.get(tier, tier)
    if tier == "batch" or context.get("processing") == "batch":
        context.pop("service_tier", None)
        context["processing"] = "batch"
    return tuple(context.items())


def _model_guess(model: str, how: str, tiers: Tiers) -> Notice:
    prices = {_INPUT: Decimal(0), _OUTPUT: Decimal(0)} | tiers[-1][1]
    units = (_INPUT, _OUTPUT, _READ, _WRITE, _WRITE_1H)
    figures = ", ".join(f"{unit.removesuffix('_tokens')}: {_plain(prices[unit])}" for unit in units if unit in prices)
    text = f"no price is known for model {_shown(model)}, so as an estimate it is counted {how}. "
    # JSON's quoting is also YAML's, and names have colons in them.
    entry = f"{json.dumps(safe(model, _LONGEST_NAME) if model else '*')}: {{{figures}}}"
    text += f"Put its true dollars per million tokens in the config and reload: prices: {{{entry}}}"
    return Notice(MODEL_NOTICE + _shown(model), text)


def _unit_guess(model: str | None, unit: str, rate: Decimal) -> Notice:
    what = f"the {safe(unit, 60).replace('_', ' ')} of model {_shown(model)}"
    return Notice(
        f"unit {what}", f"no price is known for {what}, so as an estimate each is counted at ${_plain(rate / DOLLAR)}"
    )


def _shown(model: str | None) -> str:
    return safe(model or "(unnamed)", 100)


def _plain(price: Decimal) -> str:
    return f"{round(price, 8).normalize():f}"
