"""`type: aws-ec2`: the instances that run, times their price.

A run is one unbroken stretch of an instance's life. It is cut into charges at fixed places, so the latest one grows
from poll to poll, and charging a run again replaces what it charged before.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from spend_watchdog.clients.aws.hourly import Hourly, InstancePrices, Product, Quote, instance_prices
from spend_watchdog.clients.aws.instances import Instance, instances
from spend_watchdog.clients.aws.regions import RegionScan
from spend_watchdog.clients.aws.settings import (
    RegionalSourceSettings,
    Tags,
    counted_twice,
    fitting,
    has_all,
    wildcard_cautions,
)
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import USUAL_LIMITS, Machine, Suggestion
from spend_watchdog.config.values import Duration, parse_money, typed
from spend_watchdog.core.charges import Charge, Gauge, labels
from spend_watchdog.core.ports import Cover, Finding, Notice, Poll, Reading, Source
from spend_watchdog.core.units import DAY, HOUR, QUARTER_HOUR, dollars

# A region that cannot be read is charged for its last known fleet this long. The rest waits for the facts.
ASSUMED_FOR = HOUR
# The ledger merges charges after a day, and an assumption could then no longer be corrected.
_WITHDRAWN_AFTER = DAY - HOUR


class Run(NamedTuple):
    """Stored in the memo as a list, so add fields at the end, with defaults."""

    id: str
    type: str
    launched: float  # As EC2 gave it. A different one is a new run.
    start: float
    seen: float  # When it was first seen.
    hourly: int
    estimated: bool

    def gauge(self, region: str) -> Gauge:
        return Gauge(labels(region=region, instance=self.id, instance_type=self.type), self.hourly, self.estimated)

    def charges(self, region: str, since: float, until: float) -> Iterator[Charge]:
        """Those that hold `since` and all after it, with the last one ending at `until`."""
        tags = self.gauge(region).labels
        start = self._cut_before(max(since, self.start))
        while start < until:
            end = min(self._cut_after(start), until)
            usd = self._cost_until(end) - self._cost_until(start)
            yield Charge(f"{region}/{self.id}/{start:.3f}", start, end, usd, labels=tags, estimated=self.estimated)
            start = end

    def _cost_until(self, time: float) -> int:
        return round(self.hourly * (time - self.start) / HOUR)

    def _grid(self) -> tuple[float, float]:
        """History is one charge up to the first of these, then hours, and quarter hours from the second."""
        hour = self.seen // HOUR * HOUR
        return hour - DAY, hour

    def _cut_before(self, time: float) -> float:
        hours, quarters = self._grid()
        step = QUARTER_HOUR if time >= quarters else HOUR
        return self.start if time < hours else max(self.start, time // step * step)

    def _cut_after(self, time: float) -> float:
        hours, quarters = self._grid()
        step = QUARTER_HOUR if time >= quarters else HOUR
        return max(hours, time // step * step + step)


@dataclass
class Fleet:
    """What is known of one region."""

    region: str
    read: float | None = None
    runs: dict[str, Run] = field(default_factory=dict)
    ended: dict[str, float] = field(default_factory=dict)  # Up to when an instance that is down was charged.

    @classmethod
    def recall(cls, region: str, memo: Mapping[str, Any]) -> "Fleet":
        runs = {row[0]: Run(*row) for row in memo.get(f"runs {region}", ())}
        return cls(region, memo.get(f"read {region}"), runs, dict(memo.get(f"ended {region}", {})))

    def memo(self) -> dict[str, Any]:
        """Three keys, since only the smallest changes at every poll."""
        return {
            f"read {self.region}": self.read,
            f"runs {self.region}": [list(run) for run in sorted(self.runs.values())] or None,
            f"ended {self.region}": self.ended or None,
        }

    def assumed(self, now: float) -> list[Charge]:
        """The charges if nothing has changed since the last reading."""
        read = self.read or now
        until = read + min(max(0, now - read), ASSUMED_FOR) if now - read < _WITHDRAWN_AFTER else read
        return [charge for run in self.runs.values() for charge in run.charges(self.region, read, until)]

    def owes(self, instance: Instance, now: float, horizon: float) -> bool:
        """Whether an instance has run for any time that is yet to be charged."""
        if instance.state == "running" or instance.id in self.runs:
            return True
        if instance.up or instance.ended is None or instance.ended <= horizon:
            return False
        if instance.launched <= self.ended.get(instance.id, 0):
            return False
        # Termination overwrites the time of an earlier stop, so it dates the end of a run only if that was recent.
        return instance.state in ("stopping", "stopped") or instance.launched >= now - HOUR

    def update(
        self, listed: Iterable[Instance], price: Callable[[Instance], Hourly], now: float, horizon: float
    ) -> list[Charge]:
        """Take in the instances that `owes` picked, and give the charges since the last reading."""
        read = now if self.read is None else min(self.read, now)
        before, self.runs = self.runs, {}
        charges: list[Charge] = []
        for instance in listed:
            usd, guess = price(instance)
            run = before.get(instance.id)
            # After a long absence a run begins anew, so that its past is charged in a few large pieces.
            if run and (run.launched, run.type) == (instance.launched, instance.type) and now - DAY < read >= run.start:
                del before[instance.id]
                # Once the real price is known, charge the whole run again, to replace the estimate.
                since = run.start if run.estimated and run.hourly != usd and now - run.seen < DAY else read
                run = run._replace(hourly=usd, estimated=bool(guess))
            else:
                since = self._start(instance, run, read, now, horizon)
                run = Run(instance.id, instance.type, instance.launched, since, now, usd, bool(guess))
            if instance.state == "running":
                self.runs[run.id], until = run, now
            else:
                ended = read if instance.up or instance.ended is None else instance.ended
                until = self.ended[run.id] = min(now, max(ended, read if run.seen < now else run.start))
            charges += run.charges(self.region, since, until)
        # When these ended nobody knows, so they are charged up to their last sighting.
        for run in before.values():
            charges += run.charges(self.region, read, read)
            self.ended[run.id] = max(read, self.ended.get(run.id, 0))
        self.ended = {id: end for id, end in self.ended.items() if end > horizon and id not in self.runs}
        self.read = now
        return charges

    def _start(self, instance: Instance, earlier: Run | None, read: float, now: float, horizon: float) -> float:
        charged = read if earlier else self.ended.get(instance.id, 0)
        # A launch that was charged for already does not say when the instance came back.
        return min(now, max(horizon, instance.launched if instance.launched > charged else max(read, charged)))


_HISTORY = 35 * DAY  # At least, so that a monthly rule that is added later finds its month.


def _hourly(text: str) -> int:
    text = re.sub(r"\s*(/|per |an )\s*(h|hr|hour)$", "", text, flags=re.I)
    # AWS prints its prices as 1.200, which elsewhere could be meant as a thousand.
    return parse_money(re.sub(r"(\.\d00)(?!\d)", r"\g<1>0", text))


class Ec2SourceSettings(RegionalSourceSettings):
    labels = ("region", "instance", "instance_type")
    measures = ("spend", "rate")
    providers = ("ec2",)

    tags: Tags | None = None
    except_tags: Tags | None = None
    prices: dict[str, Annotated[int, typed(_hourly)]] = Field(default_factory=dict)
    lag: Duration = 0

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        remark, limits = "The list price of what runs, in every region.", USUAL_LIMITS | {"burst": "rate: $20/h"}
        source = Suggestion("ec2", {}, remark, "AWS is configured", group="aws", limits=limits)
        return source if machine.has_aws() else None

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
        self._scan: RegionScan[list[Instance]] = RegionScan(settings.regions, settings.every)
        self._listed: set[str] = set()  # Regions. The memo's fleet of any other may be from another config.

    def read(self, poll: Poll) -> Reading:
        account, scan, now = self._settings.account(), self._scan, poll.now

        def has_grown(region: str, listed: list[Instance]) -> bool:
            known = Fleet.recall(region, poll.memo).runs
            return any(instance.state == "running" and instance.id not in known for instance in listed)

        answers = scan.visit(account, self._list, has_grown, continued=poll.continued)
        fleets = {region: Fleet.recall(region, poll.memo) for region in scan.regions}
        horizon = min(poll.since, now - _HISTORY)
        owing = {r: [i for i in listed if fleets[r].owes(i, now, horizon)] for r, listed in answers.items()}

        prices = instance_prices(account)
        for offer, quote in _recalled(poll.memo).items():
            prices.quotes.setdefault(offer, quote)
        prices.look_up((instance for listed in owing.values() for instance in listed), self._own_prices, now)
        guesses: dict[str, Notice] = {}
        price = partial(self._price, prices, guesses)

        reading = Reading(more=bool(scan.pending), error="; ".join(scan.unread()) or None)
        for region, fleet in fleets.items():
            if fleet.runs and fleet.read and (region in owing or region in scan.failures):
                # All that is dated after the last reading was assumed, and is said again only if it still stands.
                reading.covers.append(Cover(f"{region}/", fleet.read, now + 1))
            if region in owing:
                reading.charges += fleet.update(owing[region], price, now, horizon)
                reading.memo |= fleet.memo()
            elif region in scan.failures:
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

    def _price(self, prices: InstancePrices, guesses: dict[str, Notice], instance: Instance) -> Hourly:
        price = prices.price(instance, self._own_prices)
        if price.guess:
            text = (
                f"no price is known for {instance.type} in {instance.region} ({price.guess}), so it is counted "
                f"at a high estimate of {dollars(price.usd)}/h. Add it under this source's prices"
            )
            guesses.setdefault(instance.type, Notice(f"price {instance.type}", text))
        return price


def _recalled(memo: Mapping[str, Any]) -> dict[Product, Quote]:
    return {Product(*row[:-2]): Quote(*row[-2:]) for row in memo.get("prices", ())}
