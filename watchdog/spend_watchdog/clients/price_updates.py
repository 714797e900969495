"""Downloads a newer price list, and refuses one that would make the figures worse."""

import re
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from spend_watchdog.clients import http
from spend_watchdog.clients.price_list import PriceList
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import listed, safe

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

DEADLINE = 30

_MAIN_PROVIDERS = ("anthropic", "openai", "google")
_MOST_LOST = 0.1  # Of all models, or of a main provider's. A sound list does retire a few.
_WILD = 10  # Times dearer or cheaper. Real cuts have reached five.
_MOST_WILD = 0.02  # Of all models, since a sound list corrects a reseller's price now and then.

_Figures = dict[tuple[str, str], tuple[Decimal, ...]]  # By provider and model.


def download(url: str) -> bytes:
    return http.request("its server", "GET", url, deadline=DEADLINE).body


def vetted(text: bytes, current: PriceList, when: datetime) -> PriceList:
    """The list in `text`, if it is fit to replace `current`."""
    newer = PriceList.parse(text)
    try:
        after = _figures(newer, when)
    except (ValueError, LookupError, TypeError, ArithmeticError, re.error) as error:
        raise Failure(f"the new list has an entry that cannot be used ({safe(str(error), 100)})") from None
    before = _figures(current, when)
    for provider in (None, *_MAIN_PROVIDERS):
        models = [key for key in before if provider in (None, key[0])]
        lost = [key[1] for key in models if key not in after]
        if len(lost) > len(models) * _MOST_LOST:
            raise Failure(f"the new list loses models: {listed(lost, 3)}")
    wild = [key for key in before if key in after and any(map(_moved_wildly, before[key], after[key]))]
    if len(wild) > len(before) * _MOST_WILD or any(provider in _MAIN_PROVIDERS for provider, _ in wild):
        raise Failure(f"the new list moves prices {_WILD} times or more: {listed([key[1] for key in wild], 3)}")
    return newer


def _figures(listing: PriceList, when: datetime) -> _Figures:
    return {(p.id, model.id): _model_figures(listing, model, when) for p in listing.providers for model in p.models}


def _model_figures(listing: PriceList, model: "ModelInfo", when: datetime) -> tuple[Decimal, ...]:
    model.is_match("")  # A broken pattern fails here, and not later in the middle of a reading.
    tiers = listing.tiers(model, when)
    if not all(price.is_finite() and price >= 0 for _, prices in tiers for price in prices.values()):
        raise ValueError(f"a price of {model.id} is not an amount")
    # Of the shortest requests, and of the longest.
    ends = [tiers[end][1].get(unit, Decimal(0)) for end in (-1, 0) for unit in ("input_tokens", "output_tokens")]
    return listing.step_cost(model, when), *ends


def _moved_wildly(before: Decimal, after: Decimal) -> bool:
    """False for a model that was free, which may fairly come to cost something."""
    return before > 0 and not before / _WILD < after < before * _WILD
