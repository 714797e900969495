"""What an instance costs an hour: the config's own price, else AWS's, else a high guess. Never nothing."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from threading import Semaphore
from typing import NamedTuple

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.clients.aws.fanout import Fanout
from spend_watchdog.clients.aws.instances import Instance
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import DAY, HOUR, MINUTE, micros

# The Pricing API is served from three regions only, whichever region is priced.
_PRICING_REGION = "us-east-1"
_WAIT = 8
_AT_ONCE = 8
_RETRY_AFTER = 5 * MINUTE
_LOWEST_PRICE = 100  # Micro-dollars. Anything less is a placeholder, as the $0.00 of a reserved product is.

# By usage operation: the operating system as the Pricing API names it, and as Spot does.
_SYSTEMS = {
    "RunInstances": ("Linux", "Linux/UNIX"),
    "RunInstances:0002": ("Windows", "Windows"),
    "RunInstances:0010": ("RHEL", "Red Hat Enterprise Linux"),
    "RunInstances:000g": ("SUSE", "SUSE Linux"),
}
# Micro-dollars a vCPU-hour: above nearly every type of the family in us-east-1.
_VCPU_GUESSES = ((r"p\d|trn|dl\d", 750_000), (r"gr?\d|inf|f\d|vt|u|x\d", 430_000), ("", 130_000))
_SMALL_SIZES = {"nano": 0.125, "micro": 0.25, "small": 0.5, "medium": 1, "large": 2}
_UNKNOWN_SIZE = 192


class Hourly(NamedTuple):
    usd: int
    guess: str | None = None  # If it is an estimate, why.


class Product(NamedTuple):
    """What AWS puts one price on. A zone makes it the Spot price."""

    region: str
    type: str
    operation: str
    tenancy: str
    zone: str = ""


class Quote(NamedTuple):
    usd: int
    dated: float


class InstancePrices:
    def __init__(self, account: AwsAccount) -> None:
        self._account = account
        self._turns = Semaphore(_AT_ONCE)
        self._fanout: Fanout[Product, int] = Fanout(_WAIT, first_timeout=_WAIT)
        self._failed: dict[Product, tuple[float, str]] = {}
        self.quotes: dict[Product, Quote] = {}

    def look_up(self, fleet: Iterable[Instance], own: Mapping[str, int], now: float) -> None:
        """Ask for the prices that are missing or old. An old one stays until AWS gives another."""
        products = {product for instance in fleet if instance.type not in own for product in _products(instance)}
        found = self._fanout.ask([product for product in products if self._is_due(product, now)], self._fetch)
        self.quotes.update((product, Quote(usd, now)) for product, usd in found.answers.items())
        for product, failure in found.failures.items():
            # An answer that is only late is picked up by the next poll.
            self._failed[product] = now if product not in self._fanout else 0, str(failure)

    def price(self, instance: Instance, own: Mapping[str, int]) -> Hourly:
        """From what is already known."""
        if instance.type in own:
            return Hourly(own[instance.type])
        exact, *rest = _products(instance)
        if quote := self.quotes.get(exact):
            return Hourly(quote.usd)
        why = self._failed.get(exact, (0, "it has not been looked up"))[1]
        on_demand = self.quotes.get(rest[0]) if rest else None
        return Hourly(on_demand.usd if on_demand else _guess(instance), why)

    def _is_due(self, product: Product, now: float) -> bool:
        if product in self._failed and abs(now - self._failed[product][0]) < _RETRY_AFTER:
            return False
        return product not in self.quotes or abs(now - self.quotes[product].dated) >= (HOUR if product.zone else DAY)

    def _fetch(self, product: Product) -> int:
        if product.zone:
            usd = max(self._spot_prices(product), default=0)
        else:
            with self._turns:
                tenancy = "Shared" if product.tenancy == "default" else "Dedicated"
                usd = max(self._list_prices(product, tenancy), default=0)
                if not usd and "metal" in product.type:
                    usd = max(self._list_prices(product, "Dedicated"), default=0)
        if usd < _LOWEST_PRICE:
            raise Failure(f"AWS lists no {'Spot ' if product.zone else ''}price for it")
        return usd

    def _list_prices(self, product: Product, tenancy: str) -> Iterator[int]:
        wanted = {"regionCode": product.region, "instanceType": product.type, "tenancy": tenancy}
        wanted |= {"capacitystatus": "Used", "marketoption": "OnDemand"}
        if product.operation in _SYSTEMS:
            wanted |= {"operatingSystem": _SYSTEMS[product.operation][0], "preInstalledSw": "NA"}
        else:
            wanted["operation"] = product.operation
        filters = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in wanted.items()]
        # Where several licence models match, the most expensive is the one that includes the licence.
        for text in self._account.items(
            "pricing:GetProducts", "PriceList", _PRICING_REGION, ServiceCode="AmazonEC2", Filters=filters
        ):
            listing = json.loads(text)
            if listing["product"]["attributes"].get("instanceType") == product.type:
                for term in listing["terms"].get("OnDemand", {}).values():
                    for dimension in term["priceDimensions"].values():
                        yield micros(Decimal(dimension["pricePerUnit"].get("USD", 0)))

    def _spot_prices(self, product: Product) -> Iterator[int]:
        system = _SYSTEMS.get(product.operation, _SYSTEMS["RunInstances"])[1]
        reply = self._account.call(
            "ec2:DescribeSpotPriceHistory",
            product.region,
            InstanceTypes=[product.type],
            AvailabilityZone=product.zone,
            ProductDescriptions=[system, f"{system} (Amazon VPC)"],
            StartTime=datetime.now(UTC),
        )
        if history := reply["SpotPriceHistory"]:
            yield micros(Decimal(max(history, key=lambda row: row["Timestamp"])["SpotPrice"]))


# The target ranks instances by what the source has already looked up.
instance_prices = lru_cache(maxsize=64)(InstancePrices)


def _products(instance: Instance) -> list[Product]:
    """The instance's own, and for Spot also the on-demand price, which it never exceeds."""
    on_demand = Product(instance.region, instance.type, instance.operation, instance.tenancy)
    return [on_demand._replace(zone=instance.zone), on_demand] if instance.spot and instance.zone else [on_demand]


def _guess(instance: Instance) -> int:
    family, _, size = instance.type.partition(".")
    if match := re.fullmatch(r"(?:metal-)?(\d*)xl(?:arge)?", size):
        vcpus = 4.0 * int(match[1] or 1)
    else:
        vcpus = _SMALL_SIZES.get(size) or instance.vcpus or _UNKNOWN_SIZE
    return round(vcpus * next(usd for pattern, usd in _VCPU_GUESSES if re.match(pattern, family)))
