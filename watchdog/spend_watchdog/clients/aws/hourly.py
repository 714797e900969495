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


class Offer(NamedTuple):
    """What AWS puts one price on. A zone makes it the Spot price."""

    region: str
    type: str
    operation: str
    tenancy: str
    zone: str = ""


class Quote(NamedTuple):
    usd: int
    dated: float


class PriceList:
    def __init__(self, account: AwsAccount) -> None:
        self._account = account
        self._turns = Semaphore(_AT_ONCE)
        self._fanout: Fanout[Offer, int] = Fanout(_WAIT, first_timeout=_WAIT)
        self._failed: dict[Offer, tuple[float, str]] = {}
        self.quotes: dict[Offer, Quote] = {}

    def look_up(self, fleet: Iterable[Instance], own: Mapping[str, int], now: float) -> None:
        """Ask for the prices that are missing or old. An old one stays until AWS gives another."""
        offers = {offer for instance in fleet if instance.type not in own for offer in _offers(instance)}
        found = self._fanout.ask([offer for offer in offers if self._is_due(offer, now)], self._fetch)
        self.quotes.update((offer, Quote(usd, now)) for offer, usd in found.answers.items())
        for offer, failure in found.failures.items():
            # An answer that is only late is picked up by the next poll.
            self._failed[offer] = now if offer not in self._fanout else 0, str(failure)

    def price(self, instance: Instance, own: Mapping[str, int]) -> Hourly:
        """From what is already known."""
        if instance.type in own:
            return Hourly(own[instance.type])
        exact, *rest = _offers(instance)
        if quote := self.quotes.get(exact):
            return Hourly(quote.usd)
        why = self._failed.get(exact, (0, "it has not been looked up"))[1]
        on_demand = self.quotes.get(rest[0]) if rest else None
        return Hourly(on_demand.usd if on_demand else _guess(instance), why)

    def _is_due(self, offer: Offer, now: float) -> bool:
        if offer in self._failed and abs(now - self._failed[offer][0]) < _RETRY_AFTER:
            return False
        return offer not in self.quotes or abs(now - self.quotes[offer].dated) >= (HOUR if offer.zone else DAY)

    def _fetch(self, offer: Offer) -> int:
        if offer.zone:
            usd = max(self._spot_prices(offer), default=0)
        else:
            with self._turns:
                usd = max(self._list_prices(offer, "Shared" if offer.tenancy == "default" else "Dedicated"), default=0)
                if not usd and "metal" in offer.type:
                    usd = max(self._list_prices(offer, "Dedicated"), default=0)
        if usd < _LOWEST_PRICE:
            raise Failure(f"AWS lists no {'Spot ' if offer.zone else ''}price for it")
        return usd

    def _list_prices(self, offer: Offer, tenancy: str) -> Iterator[int]:
        wanted = {"regionCode": offer.region, "instanceType": offer.type, "tenancy": tenancy}
        wanted |= {"capacitystatus": "Used", "marketoption": "OnDemand"}
        if offer.operation in _SYSTEMS:
            wanted |= {"operatingSystem": _SYSTEMS[offer.operation][0], "preInstalledSw": "NA"}
        else:
            wanted["operation"] = offer.operation
        filters = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in wanted.items()]
        # Where several licence models match, the most expensive is the one that includes the licence.
        for text in self._account.items(
            "pricing:GetProducts", "PriceList", _PRICING_REGION, ServiceCode="AmazonEC2", Filters=filters
        ):
            listing = json.loads(text)
            if listing["product"]["attributes"].get("instanceType") == offer.type:
                for term in listing["terms"].get("OnDemand", {}).values():
                    for dimension in term["priceDimensions"].values():
                        yield micros(Decimal(dimension["pricePerUnit"].get("USD", 0)))

    def _spot_prices(self, offer: Offer) -> Iterator[int]:
        system = _SYSTEMS.get(offer.operation, _SYSTEMS["RunInstances"])[1]
        reply = self._account.call(
            "ec2:DescribeSpotPriceHistory",
            offer.region,
            InstanceTypes=[offer.type],
            AvailabilityZone=offer.zone,
            ProductDescriptions=[system, f"{system} (Amazon VPC)"],
            StartTime=datetime.now(UTC),
        )
        if history := reply["SpotPriceHistory"]:
            yield micros(Decimal(max(history, key=lambda row: row["Timestamp"])["SpotPrice"]))


# The target ranks instances by what the source has already looked up.
price_list = lru_cache(maxsize=64)(PriceList)


def _offers(instance: Instance) -> list[Offer]:
    """The instance's own, and for Spot also the on-demand price, which it never exceeds."""
    on_demand = Offer(instance.region, instance.type, instance.operation, instance.tenancy)
    return [on_demand._replace(zone=instance.zone), on_demand] if instance.spot and instance.zone else [on_demand]


def _guess(instance: Instance) -> int:
    family, _, size = instance.type.partition(".")
    if match := re.fullmatch(r"(?:metal-)?(\d*)xl(?:arge)?", size):
        vcpus = 4.0 * int(match[1] or 1)
    else:
        vcpus = _SMALL_SIZES.get(size) or instance.vcpus or _UNKNOWN_SIZE
    return round(vcpus * next(usd for pattern, usd in _VCPU_GUESSES if re.match(pattern, family)))
