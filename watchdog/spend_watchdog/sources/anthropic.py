"""`type: anthropic`: the organization's usage, in one-minute buckets, and its keys.

The admin API is called over plain HTTP: the SDK would cost 60 MiB, and lacks the usage report.
"""

from collections.abc import Iterator, Mapping
from functools import partial

from pydantic import BaseModel

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.clients.keys import Key, KeyAccount, KeySource, Listing, Moment, segment
from spend_watchdog.clients.paging import every_page
from spend_watchdog.clients.prices import Pricer
from spend_watchdog.clients.usage.anthropic import read_row
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import Machine, Suggestion, suggest_provider
from spend_watchdog.config.values import SecretText, Url
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Notice, Poll, Reading, Source
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE, iso
from spend_watchdog.sources.base.buckets import Bucket, PricedRow, Range, read_series
from spend_watchdog.sources.base.named_keys import NamedKeys

BASE_URL = "https://api.anthropic.com"
_KEYS = "v1/organizations/api_keys"


class _Key(BaseModel):
    id: str
    name: str | None = None
    status: str
    partial_key_hint: str | None = None

    def plain(self) -> Key:
        return Key(
            self.id,
            self.name or "",
            hint=self.partial_key_hint or "",
            setting=self.status,
            disabled=self.status == "inactive",
            dead=self.status in ("archived", "expired"),
        )


class _Page(BaseModel):
    data: list[_Key]
    has_more: bool
    last_id: str | None = None


class Anthropic(KeyAccount):
    peer = "Anthropic"
    id_form = r"apikey_\S+"
    advice = "admin_key must be an organization's admin key, sk-ant-admin..."
    headers: Mapping[str, str] = {"anthropic-version": "2026-10-21"}

    def keys(self) -> Listing:
        def page(after: str | None) -> tuple[list[_Key], bool, str | None]:
            parsed = self.call("GET", _KEYS, {"limit": 1000, **({"after_id": after} if after else {})}).parsed(_Page)
            return parsed.data, parsed.has_more, parsed.last_id

        return Listing([key.plain() for key in every_page(self.peer, page)])

    def key(self, id: str, project: str = "") -> Key | None:
        answer = self.get(f"{_KEYS}/{segment(id)}")
        return answer and answer.parsed(_Key).plain()

    def disable(self, key: Key) -> None:
        self.restore(key, "inactive")

    def restore(self, key: Key, setting: bool | int | str | None) -> None:
        self.call("POST", f"{_KEYS}/{segment(key.id)}", body={"status": setting})

    def delete(self, key: Key) -> None:
        self.restore(key, "archived")  # What the Console calls Delete.


_REPORT = "v1/organizations/usage_report/messages"
_GROUP_BY = ("api_key_id", "workspace_id", "model", "service_tier", "context_window")
_SURCHARGES = ("speed", "inference_geo")  # Also grouped by, for as long as Anthropic accepts that.
_SHOW_SPEED = {"anthropic-beta": "fast-mode-2026-02-01"}
_LONG_CONTEXT = 200_001


class AnthropicSettings(SourceSettings, KeySource):
    labels = ("key", "project", "model")
    measures = ("spend", "tokens")
    resolution = MINUTE
    vendors = frozenset({"anthropic"})
    providers = ("anthropic",)
    delay = 5 * MINUTE

    admin_key: SecretText
    base_url: Url = BASE_URL

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        variables = "ANTHROPIC_ADMIN_KEY", "ANTHROPIC_ADMIN_API_KEY"
        return suggest_provider(machine, "admin_key", *variables, ordinary="ANTHROPIC_API_KEY")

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


class _UsagePage(BaseModel):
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
            # Grouping by speed is a beta, so if Anthropic withdraws it, read the report without it.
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
            parsed, buckets = answer.parsed(_UsagePage), []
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
