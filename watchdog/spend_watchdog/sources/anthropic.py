"""`type: anthropic`: the organization's usage, in one-minute buckets."""

from collections.abc import Iterator
from functools import partial

from pydantic import BaseModel

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.values import SecretText, Url
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.failure import Failure
from spend_watchdog.core.ports import Notice, Poll, Reading, Source
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE, iso
from spend_watchdog.providers.anthropic import BASE_URL, Anthropic
from spend_watchdog.providers.http import HttpFailure
from spend_watchdog.providers.keys import Lender, Moment
from spend_watchdog.providers.paging import every_page
from spend_watchdog.providers.prices import Pricer
from spend_watchdog.providers.usage.anthropic import read_row
from spend_watchdog.sources.buckets import Bucket, PricedRow, Range, read_series
from spend_watchdog.sources.named_keys import NamedKeys

_REPORT = "v1/organizations/usage_report/messages"
_GROUP_BY = ("api_key_id", "workspace_id", "model", "service_tier", "context_window")
_SURCHARGES = ("speed", "inference_geo")  # Also grouped by, for as long as Anthropic accepts that.
_SHOW_SPEED = {"anthropic-beta": "fast-mode-2026-02-01"}
_LONG_CONTEXT = 200_001


class AnthropicSettings(SourceSettings, Lender):
    labels = ("key", "project", "model")
    measures = ("spend", "tokens")
    resolution = MINUTE
    vendors = frozenset({"anthropic"})

    admin_key: SecretText
    base_url: Url = BASE_URL

    def account(self) -> Anthropic:
        root = self.base_url.rstrip("/").removesuffix("/v1")
        return Anthropic(root, self.admin_key, deadline=min(30, max(10, self.every)))

    def build(self, config: Config) -> Source:
        return NamedKeys(AnthropicSource(self, Pricer(config)), self, config)


class _Row(BaseModel, extra="allow"):
    """Its other fields are left to the reader of usage."""

    uncached_input_tokens: int
    api_key_id: str | None = None
    workspace_id: str | None = None
    model: str | None = None
    service_tier: str | None = None
    context_window: str | None = None
    speed: str | None = None


class _Bucket(BaseModel):
    starting_at: Moment
    ending_at: Moment
    results: list[_Row]


class _Page(BaseModel):
    data: list[_Bucket]
    has_more: bool
    next_page: str | None = None


class AnthropicSource(Source):
    deadline = 10 * MINUTE  # Each request has its own, and a first read may be many pages.

    def __init__(self, settings: AnthropicSettings, pricer: Pricer) -> None:
        self._account = settings.account()
        self._lag = settings.lag
        self._pricer = pricer
        self._by_speed = True

    def read(self, poll: Poll) -> Reading:
        reading = Reading()
        try:
            read_series("messages", partial(self._buckets, self._by_speed), poll, self._lag, reading)
        except HttpFailure as failure:
            if failure.status != 400 or not self._by_speed:
                raise
            # Grouping by speed is a beta, and its end must not be the end of the watch.
            read_series("messages", partial(self._buckets, False), poll, self._lag, reading)
            self._by_speed = False
        if not self._by_speed:
            reading.notices.append(Notice("speed", "Anthropic does not report fast mode, so it counts as standard"))
        return reading

    def _buckets(self, by_speed: bool, part: Range) -> Iterator[Bucket]:
        query = {
            "starting_at": iso(part.start),
            "bucket_width": part.width,
            "limit": part.limit,
            "group_by[]": _GROUP_BY + _SURCHARGES if by_speed else _GROUP_BY,
            # It selects the buckets that end before it, so the last one needs a second to spare.
            **({"ending_at": iso(part.end + 1)} if part.end else {}),
        }

        def page(token: str | None) -> tuple[list[Bucket], bool, str | None]:
            params = query | ({"page": token} if token else {})
            answer = self._account.call("GET", _REPORT, params, headers=_SHOW_SPEED if by_speed else None)
            parsed, buckets = answer.parsed(_Page), []
            for bucket in parsed.data:
                start, end = bucket.starting_at.timestamp(), bucket.ending_at.timestamp()
                priced = [self._charge(row, start, end) for row in bucket.results]
                buckets.append(Bucket.of(start, end, priced, answer.date))
            return buckets, parsed.has_more, parsed.next_page

        return every_page("Anthropic", page)

    def _charge(self, row: _Row, start: float, end: float) -> PricedRow:
        try:
            report = read_row(dict(row))
        except ValueError as error:
            raise Failure(f"Anthropic answered in an unexpected form: {error}") from None
        # A row sums many requests, so its own size says nothing about the long-context price.
        size = 0 if row.context_window in (None, "0-200k") else _LONG_CONTEXT
        cost = self._pricer.cost([part._replace(request_size=size) for part in report.parts], start)
        charge = Charge(
            # Stored charges have ids of this form. Rows that differ only in their region are summed.
            id=safe("/".join(str(getattr(row, name)) for name in (*_GROUP_BY, "speed"))),
            start=start,
            end=end,
            usd=cost.usd,
            tokens=report.tokens,
            labels=labels(key=row.api_key_id, project=row.workspace_id or "default", model=row.model),
            estimated=bool(cost.guesses),
            usage=cost.usage,
        )
        return charge, cost.guesses + report.notices
