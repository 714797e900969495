"""`type: aws-cost-explorer`: the bill itself, by day. It sees everything, hours late, for a cent a request."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from spend_watchdog.clients.aws.account import Reply
from spend_watchdog.clients.aws.errors import AwsFailure
from spend_watchdog.clients.aws.settings import AwsSourceSettings
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.values import Duration, Interval
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Cover, Finding, Poll, Reading, Source
from spend_watchdog.core.text import counted
from spend_watchdog.core.units import DAY, DOLLAR, HOUR, dollars, duration, iso, micros

_REQUEST = DOLLAR // 100
_METRIC = "UnblendedCost"
_SWITCH_ON = "Open Cost Explorer once in the Billing console; its first data comes about a day later"


class CostExplorerSettings(AwsSourceSettings):
    labels = ("service", "account")
    resolution = DAY
    vendors = frozenset({"aws"})
    providers = ("bedrock", "ec2")
    delay = 12 * HOUR
    paid = True

    every: Interval = 4 * HOUR
    lag: Duration = 2 * DAY

    def build(self, config: Config) -> Source:
        return CostExplorerSource(self)

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        if isinstance(other, CostExplorerSettings):
            return "sure" if self.same_credentials(other) else "maybe"  # A management account sees its members.
        return "sure" if isinstance(other, AwsSourceSettings) else super().overlap(other)

    def cautions(self, name: str, config: Config) -> Iterator[str]:
        if self.every < HOUR:
            yield f"source {name}: {self.cost(1)}, and the data changes at most three times a day. Use every: 4h"

    def cost(self, requests: int) -> str:
        monthly = dollars(round(30 * DAY / self.every * requests * _REQUEST))
        each = f"{counted(requests, 'request')} a poll at {dollars(_REQUEST)}"
        return f"polling Cost Explorer every {duration(self.every)} costs about {monthly} a month ({each})"


class CostExplorerSource(Source):
    def __init__(self, settings: CostExplorerSettings) -> None:
        self._settings = settings
        self._requests = 1

    def read(self, poll: Poll) -> Reading:
        totals: Counter[tuple[float, str, str]] = Counter()
        days = set()
        for result in self._results(min(poll.since, poll.now - self._settings.lag - DAY), poll.now):
            day = datetime.fromisoformat(result["TimePeriod"]["Start"][:10]).replace(tzinfo=UTC).timestamp()
            days.add(day)
            for group in result.get("Groups") or [{"Keys": [], "Metrics": result.get("Total", {})}]:
                service, account = [*group["Keys"], "", ""][:2]
                totals[day, service, account] += _amount(group["Metrics"])
        # A line below zero is a discount or a correction, and must not cancel another's spend.
        charges = [
            Charge(
                f"{iso(day)[:10]}/{account}/{name}", day, day + DAY, usd, 0, 0, labels(service=name, account=account)
            )
            for (day, name, account), usd in totals.items()
            if usd > 0
        ]
        return Reading(charges, covers=[Cover("", day, day + DAY) for day in days])

    def probe(self) -> list[Finding]:
        warned = self._settings.every < HOUR and self._requests == 1
        return [] if warned else [Finding("warning", self._settings.cost(self._requests))]

    def _results(self, since: float, now: float) -> list[Reply]:
        query = self._settings.account().pages(
            "ce:GetCostAndUsage",
            "ResultsByTime",
            # The end is exclusive. Tomorrow includes today, and differs from the start on the first of a month.
            TimePeriod={"Start": iso(since)[:10], "End": iso(now + DAY)[:10]},
            Granularity="DAILY",
            Metrics=[_METRIC],
            GroupBy=[{"Type": "DIMENSION", "Key": key} for key in ("SERVICE", "LINKED_ACCOUNT")],
            # Left in, credits would net the spend off until the day they run out.
            Filter={"Not": {"Dimensions": {"Key": "RECORD_TYPE", "Values": ["Credit", "Refund"]}}},
        )
        pages: list[list[Reply]] = []
        try:
            pages.extend(query)
        except AwsFailure as failure:
            if "not enabled" in failure.said.lower():
                reason = f"Cost Explorer is not enabled, so ce:GetCostAndUsage is refused. {_SWITCH_ON}"
                raise Failure(reason, permanent=True) from None
            if failure.code == "DataUnavailableException":
                raise Failure(f"Cost Explorer has no data yet ({failure.code}). {_SWITCH_ON}") from None
            raise
        except Failure as failure:
            failure.unsent &= not pages
            raise
        self._requests = len(pages)
        return [result for page in pages for result in page]


def _amount(metrics: Reply) -> int:
    if not metrics:
        return 0
    cost = metrics[_METRIC]
    usd = micros(Decimal(cost["Amount"]))
    if usd and cost.get("Unit", "USD") != "USD":
        raise Failure(f"Cost Explorer reports in {cost['Unit']}, and limits are in US dollars", permanent=True)
    return usd
