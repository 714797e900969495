"""The price list of genai-prices: the one bundled with it, and a newer one if that has been downloaded."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spend_watchdog.clients.model_names import BEDROCK_PREFIX, Name, spellings
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.core.usage import Variant

if TYPE_CHECKING:  # Importing it takes a quarter of a second, which a command that prices nothing is spared.
    from genai_prices.types import ModelInfo, Provider, TieredPrices

log = logging.getLogger(__name__)

Prices = dict[str, Decimal]  # Micro-dollars for one of each unit. For tokens, that is also dollars per million.
Tiers = list[tuple[int, Prices]]  # Each for requests with more input tokens than this; highest first, down to -1.

# An ordinary step of a coding agent. Its cost says in one figure how dear a model is.
_STEP = {"input_tokens": 3_000, "cache_read_tokens": 60_000, "output_tokens": 1_000}

_in_use: dict[Path | None, "PriceList"] = {}


class PriceList:
    def __init__(self, providers: "list[Provider]", units: Mapping[str, Any], older: "PriceList | None" = None) -> None:
        """A model that is not here is looked for in `older`."""
        from genai_prices.units import UnitRegistry

        self.providers = providers
        self.units = UnitRegistry(units)
        self._older = older
        self.totals = lru_cache(maxsize=256)(self._totals)

    @classmethod
    def bundled(cls) -> "PriceList":
        from genai_prices.data import providers
        from genai_prices.data_units import unit_data

        return cls(providers, unit_data)

    @classmethod
    def parse(cls, text: bytes) -> "PriceList":
        """From the JSON that genai-prices publishes: its providers, with or without their units."""
        from genai_prices import types
        from genai_prices.data_units import unit_data
        from genai_prices.units import UnitRegistry

        try:
            raw = json.loads(text)
            providers, units = (raw, {}) if isinstance(raw, list) else (raw["providers"], raw["units"])
            units = {**unit_data, **units}
            # The library's public way in downloads by itself, and keeps no copy that could be saved.
            return cls(types._providers_from_raw(providers, UnitRegistry(units)), units, price_list(None))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Failure(f"it is not a price list of genai-prices ({safe(str(error), 100)})") from None

    def find(self, model: str, provider: str | None = None) -> "ModelInfo | None":
        """The model under any of its names: at `provider` if that lists it, else wherever its name points."""
        for seller, name in self._places(spellings(model), provider):
            if found := seller.find_model(name, all_providers=self.providers):
                return found
        return self._older.find(model, provider) if self._older else None

    def nearest(self, model: str, when: datetime) -> "ModelInfo | None":
        """The listed model of the same family whose name is most alike. Of several, the dearest."""
        name = Name.parse(model)
        family = [(other, info, self.step_cost(info, when)) for other, info in self._families.get(name.family, ())]
        family = [member for member in family if member[2]]
        if not family:
            return None
        if not name.version:
            name = name._replace(version=max(other.version for other, _, _ in family))
        return min(family, key=lambda member: (name.distance(member[0]), -member[2]))[1]

    def tiers(self, model: "ModelInfo", when: datetime, variant: Variant = ()) -> Tiers:
        listed = vars(model.get_prices(when, dict(variant)))
        units = self.units.units.values()
        prices = [(unit, listed[unit.price_key]) for unit in units if listed.get(unit.price_key) is not None]
        starts = {tier.start for _, price in prices for tier in getattr(price, "tiers", ())}
        return [
            (start, {unit.usage_key: _in_tier(price, start) * DOLLAR / unit.per for unit, price in prices})
            for start in sorted({-1, *starts}, reverse=True)
        ]

    def step_cost(self, model: "ModelInfo", when: datetime) -> Decimal:
        prices = self.tiers(model, when)[-1][1]
        prices.setdefault("cache_read_tokens", prices.get("input_tokens", Decimal(0)))
        return sum((prices.get(unit, Decimal(0)) * count for unit, count in _STEP.items()), Decimal(0))

    def _totals(self, unit: str) -> frozenset[str]:
        """The units that this one is a part of, as `cache_read_tokens` is of `input_tokens`."""
        return self.units.ancestor_usage_keys(unit) if unit in self.units.units else frozenset()

    def _places(self, names: list[str], provider: str | None) -> Iterator[tuple["Provider", str]]:
        """Where to look, and under which name, the likeliest first."""
        from genai_prices.data_snapshot import find_provider_by_id

        sellers = [(provider, name) for name in names]
        for name in names:
            vendor, _, rest = name.partition("/")
            if rest:
                sellers += [(vendor, bare) for bare in spellings(rest)]
            elif BEDROCK_PREFIX.match(name):
                sellers.append(("aws", name))
            else:
                sellers += [(maker.id, name) for maker in self.providers if _makes(maker, name)]
        # OpenAI's embedding and audio models cannot be told by their names. OpenRouter lists nearly every vendor.
        sellers += [(id, name) for id in ("openai", "openrouter") for name in names if id == "openai" or "/" in name]
        for id, name in sellers:
            if id and (seller := find_provider_by_id(self.providers, id)):
                yield seller, name

    @cached_property
    def _families(self) -> dict[str, list[tuple[Name, "ModelInfo"]]]:
        """Each family as its maker sells it. For open models, whose maker sells none, as OpenRouter does."""
        made: dict[str, list[tuple[Name, ModelInfo]]] = {}
        resold: dict[str, list[tuple[Name, ModelInfo]]] = {}
        for provider in self.providers:
            for model in provider.models:
                if ":" in model.id:  # A fine-tuned, free or batch edition.
                    continue
                name = Name.parse(model.id)
                if _makes(provider, model.id) and "/" not in model.id:
                    made.setdefault(name.family, []).append((name, model))
                    if "codex" in name.words:  # Codex also has models whose names start with its own.
                        made.setdefault("codex", []).append((name, model))
                elif provider.id == "openrouter" and name.version and len(name.family) > 2:
                    resold.setdefault(name.family, []).append((name, model))
        return resold | made


def price_list(saved: Path | None) -> PriceList:
    """The list that is saved in this file, or else the bundled one. It is read once."""
    if saved not in _in_use:
        _in_use.setdefault(saved, _read(saved) if saved else PriceList.bundled())
    return _in_use[saved]


def use(saved: Path, newer: PriceList) -> None:
    """From now on, every pricer of this process goes by `newer`."""
    _in_use[saved] = newer


def utc(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def _read(saved: Path) -> PriceList:
    try:
        with suppress(FileNotFoundError):
            return PriceList.parse(saved.read_bytes())
    except (OSError, Failure) as error:
        log.warning("the bundled prices are used, since %s cannot be read: %s", saved, error)
    return price_list(None)


def _makes(provider: "Provider", model: str) -> bool:
    return provider.model_match is not None and provider.model_match.is_match(model)


def _in_tier(price: "Decimal | TieredPrices", start: int) -> Decimal:
    if isinstance(price, Decimal):
        return price
    return next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
