"""`type: aws-bedrock`: token counts from CloudWatch, priced by model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.clients.aws.instances import batches
from spend_watchdog.clients.aws.regions import RegionScan
from spend_watchdog.clients.aws.settings import RegionalSourceSettings, counted_twice
from spend_watchdog.clients.prices import Pricer
from spend_watchdog.clients.usage.report import unpriced
from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Notice, Poll, Reading, Source
from spend_watchdog.core.text import counted
from spend_watchdog.core.units import DAY, HOUR, MINUTE, dollars, duration
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.buckets import Bucket, PricedRow, Range, read_series

# Each namespace reports the same tokens under several sets of dimensions. Only this one is read.
_DIMENSIONS = {"AWS/Bedrock": "ModelId", "AWS/BedrockMantle": "Model"}
# Where two names mean one thing, the larger figure counts and never their sum.
_MEANINGS = {
    "Invocations": "calls",
    "Inferences": "calls",
    "InputTokenCount": "input",
    "TotalInputTokens": "input",
    "OutputTokenCount": "output",
    "TotalOutputTokens": "output",
    "CacheReadInputTokenCount": "cache read",
    "CacheReadInputTokens": "cache read",
    "CacheWriteInputTokenCount": "cache write",
    "CacheWriteInputTokens": "cache write",
}
_QUERIES_A_CALL = 500
# CloudWatch keeps minutes for 15 days, and five minutes for 63. Asked for finer ones, it answers with nothing.
_MINUTES_KEPT, _FIVE_MINUTES_KEPT = 14 * DAY, 62 * DAY
_METRIC_COST = 10  # Micro-dollars for each one that GetMetricData is asked for.


class BedrockSettings(RegionalSourceSettings):
    labels = ("region", "model")
    measures = ("spend", "tokens", "calls")
    resolution = MINUTE
    vendors = frozenset({"aws"})
    providers = ("bedrock",)
    delay = 5 * MINUTE

    def build(self, config: Config) -> Source:
        return BedrockSource(self, config)


class _Metric(NamedTuple):
    namespace: str
    invoked: str  # A model, or an inference profile.
    name: str


class BedrockSource(Source):
    def __init__(self, settings: BedrockSettings, config: Config) -> None:
        self._settings = settings
        self._config = config
        self._pricer = Pricer(config)
        self._scan: RegionScan[Reading] = RegionScan(settings.regions, settings.every)
        self._metrics: dict[str, int] = {}

    def read(self, poll: Poll) -> Reading:
        scan = self._scan
        parts = scan.visit(
            self._settings.account(),
            partial(self._read_region, poll),
            urgent=lambda region, part: bool(part.charges),
            continued=poll.continued,
        )
        reading = Reading(more=bool(scan.pending), error="; ".join(scan.unread()) or None)
        for part in parts.values():
            reading.charges += part.charges
            reading.notices += part.notices
            reading.memo |= part.memo
        return reading

    def probe(self) -> list[Finding]:
        every, count = self._settings.every, sum(self._metrics.values())
        monthly = dollars(round(30 * DAY / every * count * _METRIC_COST))
        text = f"reading {counted(count, 'CloudWatch metric')} every {duration(every)} costs about {monthly} a month"
        return ([Finding("warning", text)] if count else []) + counted_twice(self._settings, self._config)

    def _read_region(self, poll: Poll, region: str) -> Reading:
        reader = _Region(self._settings.account(), region, self._pricer, poll)
        self._metrics[region] = len(reader.metrics)
        reading = Reading()
        if reader.metrics:
            read_series(region, reader.buckets, poll, self._settings.lag, reading)
            reading.memo[f"profiles {region}"] = reader.profiles or None
        reading.notices += reader.notices
        return reading


class _Region:
    """One poll of one region."""

    def __init__(self, account: AwsAccount, region: str, pricer: Pricer, poll: Poll) -> None:
        self._account = account
        self._region = region
        self._pricer = pricer
        self._now = poll.now
        self._looked_up = False
        self.profiles: dict[str, str] = dict(poll.memo.get(f"profiles {region}", {}))
        self.notices: dict[Notice, None] = {}
        self.metrics = sorted(set(self._list_metrics()))

    def buckets(self, part: Range) -> Iterator[Bucket]:
        if part.end is None:  # It may overlap minutes that are stored, so it cannot be read in wider steps.
            part = part._replace(start=max(part.start, int((self._now - _MINUTES_KEPT) // MINUTE * MINUTE)))
        period = self._period(part)
        usage: defaultdict[tuple[float, str, str], defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        for metric, start, value in self._points(part, period):
            counts, meaning = usage[start, metric.namespace, metric.invoked], _MEANINGS[metric.name]
            counts[meaning] = max(counts[meaning], round(value))
        for (start, namespace, invoked), counts in usage.items():
            if any(counts.values()):
                row = self._charge(f"{namespace}/{invoked}", self._model(invoked), start, start + period, counts)
                yield Bucket.of(start, start + period, [row])

    def _period(self, part: Range) -> int:
        age = self._now - part.start if part.end else 0
        if part.width == "1h" or age > _FIVE_MINUTES_KEPT:
            return HOUR
        return 5 * MINUTE if age > _MINUTES_KEPT else MINUTE

    def _list_metrics(self) -> Iterator[_Metric]:
        for namespace, dimension in _DIMENSIONS.items():
            for metric in self._account.items("cloudwatch:ListMetrics", "Metrics", self._region, Namespace=namespace):
                name, dimensions = metric["MetricName"], metric.get("Dimensions", [])
                if [d["Name"] for d in dimensions] != [dimension]:
                    continue
                if name in _MEANINGS:
                    yield _Metric(namespace, dimensions[0]["Value"], name)
                elif name.endswith(("Count", "Tokens")):  # Such as OutputImageCount. The rest are timings and errors.
                    self.notices |= dict.fromkeys(unpriced([f"{namespace}.{name}"]))

    def _points(self, part: Range, period: int) -> Iterator[tuple[_Metric, float, float]]:
        # The open end reaches past the present, in case this host's clock is behind.
        end = part.end or self._now // MINUTE * MINUTE + 10 * MINUTE
        for batch in batches(self.metrics, _QUERIES_A_CALL):
            metrics = {f"m{index}": metric for index, metric in enumerate(batch)}
            for result in self._account.items(
                "cloudwatch:GetMetricData",
                "MetricDataResults",
                self._region,
                MetricDataQueries=[_query(id, metric, period) for id, metric in metrics.items()],
                StartTime=datetime.fromtimestamp(part.start, UTC),
                EndTime=datetime.fromtimestamp(end, UTC),
            ):
                if (status := result.get("StatusCode")) in ("InternalError", "Forbidden"):
                    raise Failure(f"cloudwatch:GetMetricData could not read {metrics[result['Id']].name} ({status})")
                for time, value in zip(result.get("Timestamps", ()), result.get("Values", ()), strict=True):
                    yield metrics[result["Id"]], time.timestamp(), value

    def _model(self, invoked: str) -> str:
        name = invoked.rpartition("/")[2]
        if "." in name:  # Every model's id starts with its maker and a dot. An application profile's is opaque.
            return name
        if name not in self.profiles and not self._looked_up:
            self._looked_up = True
            self._look_up_profiles()
        return self.profiles.get(name, name)

    def _look_up_profiles(self) -> None:
        try:
            found = self._account.items(
                "bedrock:ListInferenceProfiles", "inferenceProfileSummaries", self._region, typeEquals="APPLICATION"
            )
        except Failure as failure:
            text = f"cannot tell which model an inference profile in {self._region} stands for: {failure}"
            self.notices[Notice(f"profiles {self._region}", text)] = None
            return
        for profile in found:
            if profile.get("models"):
                self.profiles[profile["inferenceProfileId"]] = profile["models"][0]["modelArn"].rpartition("/")[2]

    def _charge(self, id: str, model: str, start: float, end: float, counts: Mapping[str, int]) -> PricedRow:
        # Bedrock's input count leaves out the cached tokens, and the pricer's includes them.
        sent = counts["input"] + counts["cache read"] + counts["cache write"]
        units = {
            "input_tokens": sent,
            "output_tokens": counts["output"],
            "cache_read_tokens": counts["cache read"],
            "cache_write_tokens": counts["cache write"],
        }
        usage = Usage(model, units, "aws", request_size=sent / counts["calls"] if counts["calls"] else 0)
        cost = self._pricer.cost([usage], start)
        tags = labels(region=self._region, model=model)
        charge = Charge(id, start, end, cost.usd, usage.tokens, counts["calls"], tags, bool(cost.guesses), cost.usage)
        return charge, cost.guesses


def _query(id: str, metric: _Metric, period: int) -> dict[str, object]:
    dimensions = [{"Name": _DIMENSIONS[metric.namespace], "Value": metric.invoked}]
    series = {"Namespace": metric.namespace, "MetricName": metric.name, "Dimensions": dimensions}
    return {"Id": id, "MetricStat": {"Metric": series, "Period": period, "Stat": "Sum"}}
