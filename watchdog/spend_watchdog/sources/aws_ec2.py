"""`type: aws-ec2`: the instances that run, times their price."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.values import Duration, parse_money, typed
from spend_watchdog.core.ports import Cover, Finding, Notice, Poll, Reading, Source
from spend_watchdog.core.units import DAY, dollars
from spend_watchdog.providers.aws.hourly import Hourly, Offer, PriceList, Quote, price_list
from spend_watchdog.providers.aws.instances import Instance, instances
from spend_watchdog.providers.aws.regions import Tour
from spend_watchdog.providers.aws.settings import RegionalSourceSettings, Tags, fitting, has_all, wildcard_cautions
from spend_watchdog.sources.aws_runs import Fleet
from spend_watchdog.sources.aws_twins import counted_twice

_HISTORY = 35 * DAY  # At least, so that a monthly rule that is added later finds its month.


def _hourly(text: str) -> int:
    text = re.sub(r"\s*(/|per |an )\s*(h|hr|hour)$", "", text, flags=re.I)
    # AWS prints its prices as 1.200, which elsewhere could be meant as a thousand.
    return parse_money(re.sub(r"(\.\d00)(?!\d)", r"\g<1>0", text))


class Ec2SourceSettings(RegionalSourceSettings):
    labels = ("region", "instance", "instance_type")
    measures = ("spend", "rate")

    tags: Tags | None = None
    except_tags: Tags | None = None
    prices: dict[str, Annotated[int, typed(_hourly)]] = Field(default_factory=dict)
    lag: Duration = 0

    def build(self, config: Config) -> Source:
        return Ec2Source(self, config)

    def own_prices(self) -> dict[str, int]:
        return {name.strip().lower(): usd for name, usd in self.prices.items()}

    def counts(self, instance: Instance) -> bool:
        return has_all(self.tags, instance.tags) and not fitting(self.except_tags, instance.tags)

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        for kind in self.own_prices():
            if not re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", kind):
                yield "prices", f'"{kind}" is not an instance type such as m8g.12xlarge'

    def cautions(self, name: str, config: Config) -> Iterator[str]:
        yield from wildcard_cautions(f"source {name}", self.tags, self.except_tags)

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        verdict = super().overlap(other)
        if not verdict or not isinstance(other, Ec2SourceSettings):
            return verdict
        if (self.tags, self.except_tags) == (other.tags, other.except_tags):
            return verdict
        return None if self._excludes(other) or other._excludes(self) else "maybe"

    def _excludes(self, other: "Ec2SourceSettings") -> bool:
        """Whether some tag that `other` requires keeps an instance out of this one."""
        return any(
            all(
                fitting(self.except_tags, {key: value})
                or (value != "*" and key in (self.tags or ()) and not fitting(self.tags, {key: value}))
                for value in values
            )
            for key, values in (other.tags or {}).items()
        )


class Ec2Source(Source):
    def __init__(self, settings: Ec2SourceSettings, config: Config) -> None:
        self._settings = settings
        self._config = config
        self._own_prices = settings.own_prices()
        self._tour: Tour[list[Instance]] = Tour(settings.regions, settings.every)
        self._listed: set[str] = set()  # Regions. The memo's fleet of any other may be from another config.

    def read(self, poll: Poll) -> Reading:
        account, tour, now = self._settings.account(), self._tour, poll.now

        def has_grown(region: str, listed: list[Instance]) -> bool:
            known = Fleet.recall(region, poll.memo).runs
            return any(instance.state == "running" and instance.id not in known for instance in listed)

        answers = tour.visit(account, self._list, has_grown, continued=poll.continued)
        fleets = {region: Fleet.recall(region, poll.memo) for region in tour.regions}
        horizon = min(poll.since, now - _HISTORY)
        owing = {r: [i for i in listed if fleets[r].owes(i, now, horizon)] for r, listed in answers.items()}

        prices = price_list(account)
        for offer, quote in _recalled(poll.memo).items():
            prices.quotes.setdefault(offer, quote)
        prices.look_up((instance for listed in owing.values() for instance in listed), self._own_prices, now)
        guesses: dict[str, Notice] = {}
        price = partial(self._price, prices, guesses)

        reading = Reading(more=bool(tour.pending), error="; ".join(tour.unread()) or None)
        for region, fleet in fleets.items():
            if fleet.runs and fleet.read and (region in owing or region in tour.failures):
                # All that is dated after the last reading was assumed, and is said again only if it still stands.
                reading.covers.append(Cover(f"{region}/", fleet.read, now + 1))
            if region in owing:
                reading.charges += fleet.update(owing[region], price, now, horizon)
                reading.memo |= fleet.memo()
            elif region in tour.failures:
                reading.charges += fleet.assumed(now)
        self._listed.update(answers)
        reading.running = [run.gauge(r) for r in fleets if r in self._listed for run in fleets[r].runs.values()]
        reading.memo["prices"] = [[*offer, *quote] for offer, quote in sorted(prices.quotes.items())]
        reading.notices = list(guesses.values())
        return reading

    def probe(self) -> list[Finding]:
        return counted_twice(self._settings, self._config)

    def _list(self, region: str) -> list[Instance]:
        return [instance for instance in instances(self._settings.account(), region) if self._settings.counts(instance)]

    def _price(self, prices: PriceList, guesses: dict[str, Notice], instance: Instance) -> Hourly:
        price = prices.price(instance, self._own_prices)
        if price.guess:
            text = (
                f"no price is known for {instance.type} in {instance.region} ({price.guess}), so it is counted "
                f"at a high estimate of {dollars(price.usd)}/h. Add it under this source's prices"
            )
            guesses.setdefault(instance.type, Notice(f"price {instance.type}", text))
        return price


def _recalled(memo: Mapping[str, Any]) -> dict[Offer, Quote]:
    return {Offer(*row[:-2]): Quote(*row[-2:]) for row in memo.get("prices", ())}
